-- Requests, connections and storage operations, what each tap saw, and rows that came late.
CREATE TABLE IF NOT EXISTS hoplens.requests_data
(
    `id` UInt64 CODEC(LZ4),
    `start` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `end` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `client_id` String CODEC(ZSTD(1)),
    `service` LowCardinality(String) CODEC(ZSTD(1)),
    `node` LowCardinality(String) CODEC(ZSTD(1)),
    `client_ip` String CODEC(ZSTD(1)),
    `client_port` UInt16 CODEC(ZSTD(1)),
    `server_ip` LowCardinality(String) CODEC(ZSTD(1)),
    `server_port` UInt16 CODEC(ZSTD(1)),
    `taps` Array(LowCardinality(String)) CODEC(ZSTD(1)),
    `protocol` LowCardinality(String) CODEC(ZSTD(1)),
    `kind` LowCardinality(String) CODEC(ZSTD(1)),
    `ending` LowCardinality(String) CODEC(ZSTD(1)),
    `method` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `route` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `user_agent` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `status` Nullable(UInt16) CODEC(ZSTD(1)),
    `grpc_status` Nullable(UInt8) CODEC(ZSTD(1)),
    `request_bytes` UInt64 CODEC(T64, ZSTD(1)),
    `response_bytes` UInt64 CODEC(T64, ZSTD(1)),
    `prompt_tokens` Nullable(UInt32) CODEC(T64, ZSTD(1)),
    `output_tokens` Nullable(UInt32) CODEC(T64, ZSTD(1)),
    `chunks` Nullable(UInt32) CODEC(T64, ZSTD(1)),
    `inter_chunk_mean_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `inter_chunk_stddev_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `inter_chunk_max_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `tpot_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `retransmits` UInt32 CODEC(T64, ZSTD(1)),
    `microburst` Nullable(DateTime64(9, 'UTC')) CODEC(Delta(8), ZSTD(1)),
    `client_network_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `upload_ms` Float32 CODEC(ZSTD(1)),
    `switch_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `gateway_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `storage_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `cluster_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `wait_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `ttft_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `duration_ms` Float32 CODEC(ZSTD(1)),
    `one_way_in_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `one_way_out_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `clock_offset_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `estimated` Array(LowCardinality(String)) CODEC(ZSTD(1)),
    `storage_bytes` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `gpu_utilization` Nullable(Float32) CODEC(ZSTD(1)),
    `tensor_active` Nullable(Float32) CODEC(ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`start`)
ORDER BY (`start`, `id`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;

CREATE TABLE IF NOT EXISTS hoplens.connections_data
(
    `start` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `end` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `tap` LowCardinality(String) CODEC(ZSTD(1)),
    `role` LowCardinality(String) CODEC(ZSTD(1)),
    `transport` LowCardinality(String) CODEC(ZSTD(1)),
    `client_ip` String CODEC(ZSTD(1)),
    `client_port` UInt16 CODEC(ZSTD(1)),
    `server_ip` LowCardinality(String) CODEC(ZSTD(1)),
    `server_port` UInt16 CODEC(ZSTD(1)),
    `vlan` Nullable(UInt16) CODEC(ZSTD(1)),
    `network` UInt32 CODEC(T64, ZSTD(1)),
    `initial_seq` Nullable(UInt32) CODEC(T64, ZSTD(1)),
    `purpose` LowCardinality(String) CODEC(ZSTD(1)),
    `protocol` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `state` LowCardinality(String) CODEC(ZSTD(1)),
    `packets` UInt64 CODEC(T64, ZSTD(1)),
    `payload_bytes` UInt64 CODEC(T64, ZSTD(1)),
    `retransmits` UInt32 CODEC(T64, ZSTD(1)),
    `client_bytes` UInt64 CODEC(T64, ZSTD(1)),
    `client_repeats` UInt32 CODEC(T64, ZSTD(1)),
    `client_refills` UInt32 CODEC(T64, ZSTD(1)),
    `client_needless` UInt32 CODEC(T64, ZSTD(1)),
    `server_bytes` UInt64 CODEC(T64, ZSTD(1)),
    `server_repeats` UInt32 CODEC(T64, ZSTD(1)),
    `server_refills` UInt32 CODEC(T64, ZSTD(1)),
    `server_needless` UInt32 CODEC(T64, ZSTD(1)),
    `reordered` UInt32 CODEC(T64, ZSTD(1)),
    `duplicates` UInt32 CODEC(T64, ZSTD(1)),
    `zero_windows` UInt32 CODEC(T64, ZSTD(1)),
    `ecn_marked` UInt32 CODEC(T64, ZSTD(1)),
    `ecn_echoes` UInt32 CODEC(T64, ZSTD(1)),
    `missed_bytes` UInt64 CODEC(T64, ZSTD(1)),
    `client_rtt_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `server_rtt_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `rtt_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree(`time`)
PARTITION BY toYYYYMMDD(`start`)
ORDER BY (`start`, `tap`, `client_ip`, `client_port`, `server_ip`, `server_port`, `transport`, `network`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;

CREATE TABLE IF NOT EXISTS hoplens.storage_ops_data
(
    `id` UInt64 CODEC(LZ4),
    `node` LowCardinality(String) CODEC(ZSTD(1)),
    `store` LowCardinality(String) CODEC(ZSTD(1)),
    `start` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `end` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `tap` LowCardinality(String) CODEC(ZSTD(1)),
    `client_ip` String CODEC(ZSTD(1)),
    `client_port` UInt16 CODEC(ZSTD(1)),
    `server_ip` LowCardinality(String) CODEC(ZSTD(1)),
    `server_port` UInt16 CODEC(ZSTD(1)),
    `protocol` LowCardinality(String) CODEC(ZSTD(1)),
    `operation` LowCardinality(String) CODEC(ZSTD(1)),
    `bytes` UInt64 CODEC(T64, ZSTD(1)),
    `latency_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `outstanding` UInt32 CODEC(T64, ZSTD(1)),
    `failed` Nullable(Bool) CODEC(ZSTD(1)),
    `inferred` Bool CODEC(ZSTD(1)),
    `kv_cache` Bool CODEC(ZSTD(1)),
    `far_tap` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `server_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `clock_offset_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`start`)
ORDER BY (`start`, `id`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;

CREATE TABLE IF NOT EXISTS hoplens.captures_data
(
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `tap` LowCardinality(String) CODEC(ZSTD(1)),
    `start` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `frames` UInt64 CODEC(T64, ZSTD(1)),
    `wire_bytes` UInt64 CODEC(T64, ZSTD(1)),
    `captured_bytes` UInt64 CODEC(T64, ZSTD(1)),
    `dropped` UInt64 CODEC(T64, ZSTD(1)),
    `reported_drops` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `missed_segments` UInt64 CODEC(T64, ZSTD(1)),
    `missed_bytes` UInt64 CODEC(T64, ZSTD(1)),
    `undecoded` UInt64 CODEC(T64, ZSTD(1)),
    `duplicates` UInt64 CODEC(T64, ZSTD(1)),
    `bad_times` UInt64 CODEC(T64, ZSTD(1)),
    `evicted` UInt64 CODEC(T64, ZSTD(1)),
    `overflows` UInt64 CODEC(T64, ZSTD(1)),
    `desyncs` UInt64 CODEC(T64, ZSTD(1)),
    `unpaired_bytes` UInt64 CODEC(T64, ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`time`)
ORDER BY (`time`, `tap`, `start`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;

CREATE TABLE IF NOT EXISTS hoplens.late_records_data
(
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `id` UInt64 CODEC(LZ4),
    `stage` LowCardinality(String) CODEC(ZSTD(1)),
    `record` LowCardinality(String) CODEC(ZSTD(1)),
    `late_ms` Float64 CODEC(ZSTD(1)),
    `row` String CODEC(ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`time`)
ORDER BY (`time`, `id`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;
