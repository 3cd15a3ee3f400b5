-- Sessions. An open one is written many times, and its highest revision counts.
CREATE TABLE IF NOT EXISTS hoplens.sessions_data
(
    `id` UInt64 CODEC(LZ4),
    `start` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `end` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `opened` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `revision` UInt64 CODEC(T64, ZSTD(1)),
    `state` LowCardinality(String) CODEC(ZSTD(1)),
    `client_id` String CODEC(ZSTD(1)),
    `service` LowCardinality(String) CODEC(ZSTD(1)),
    `client_ip` String CODEC(ZSTD(1)),
    `route` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `user_agent` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `jobs` Array(LowCardinality(String)) CODEC(ZSTD(1)),
    `actor` LowCardinality(String) CODEC(ZSTD(1)),
    `workload` LowCardinality(String) CODEC(ZSTD(1)),
    `shared` Bool CODEC(ZSTD(1)),
    `confidence` Float32 CODEC(ZSTD(1)),
    `reasons` Array(String) CODEC(ZSTD(1)),
    `requests` UInt64 CODEC(T64, ZSTD(1)),
    `duration_s` Float64 CODEC(ZSTD(1)),
    `ingress_bytes` UInt64 CODEC(T64, ZSTD(1)),
    `egress_bytes` UInt64 CODEC(T64, ZSTD(1)),
    `ingress_ratio` Nullable(Float32) CODEC(ZSTD(1)),
    `mean_request_bytes` Float32 CODEC(ZSTD(1)),
    `mean_response_bytes` Float32 CODEC(ZSTD(1)),
    `size_spread` Nullable(Float32) CODEC(ZSTD(1)),
    `growing_share` Nullable(Float32) CODEC(ZSTD(1)),
    `streamed_share` Nullable(Float32) CODEC(ZSTD(1)),
    `think_mean_s` Nullable(Float32) CODEC(ZSTD(1)),
    `think_median_s` Nullable(Float32) CODEC(ZSTD(1)),
    `think_p90_s` Nullable(Float32) CODEC(ZSTD(1)),
    `concurrency` Float32 CODEC(ZSTD(1)),
    `period_s` Nullable(Float32) CODEC(ZSTD(1)),
    `period_jitter` Nullable(Float32) CODEC(ZSTD(1)),
    `start_hour` UInt8 CODEC(ZSTD(1)),
    `active_hours` UInt8 CODEC(ZSTD(1)),
    `off_hours_share` Nullable(Float32) CODEC(ZSTD(1)),
    `mean_wait_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `storage_bytes` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `storage_ms` Nullable(Float64) CODEC(ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree(`revision`)
PARTITION BY toYYYYMMDD(`opened`)
ORDER BY (`opened`, `id`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;
