# The engine of the oldest ClickHouse that is supported. It hides the newest only in the test that asks for it.
oldest=${XDG_CACHE_HOME:-$HOME/.cache}/hoplens/clickhouse-26.1
[ -d "$oldest/chdb" ] || python3 -m pip install -q --no-deps --target "$oldest" chdb-core==26.1.0
