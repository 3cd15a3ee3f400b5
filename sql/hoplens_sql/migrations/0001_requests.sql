-- Requests, and rows that came late.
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
    `client_network_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `upload_ms` Float32 CODEC(ZSTD(1)),
    `switch_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `gateway_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `storage_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `cluster_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `wait_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `ttft_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `duration_ms` Float32 CODEC(ZSTD(1)),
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
