import pytest

from hoplens_sql.store import Store
from tests.support.incidents import SECRET, Bench, Receiver


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    with Store(tmp_path_factory.mktemp("actions")) as opened:
        yield opened


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    with Receiver() as server:
        yield server


@pytest.fixture
def script(tmp_path):
    """Writes its arguments to `calls`, and fails if there is a file named `fail-` and its first one."""
    path = tmp_path / "script"
    path.write_text(
        f'#!/bin/sh\ncd "{tmp_path}"\necho "$*" >> calls\ncat > input\nenv > environment\n'
        'if [ -e "fail-$1" ]; then echo "no luck"; exit 3; fi\n'
    )
    path.chmod(0o755)
    (tmp_path / "calls").touch()
    return path


@pytest.fixture
def calls(script):
    return lambda: script.with_name("calls").read_text().splitlines()


@pytest.fixture
def bench(database, script):
    """Makes a bench whose one rule takes a node out with `script`."""

    def make(guards=None, settings=None, **changes):
        rule = {"run": [str(script), "out", "{node}"], "undo": [str(script), "in", "{node}"]}
        rule |= {"causes": ["xid", "dead_collector"]} | changes
        return Bench(database, command={"pool": rule}, guards=guards or {}, **(settings or {}))

    return make
