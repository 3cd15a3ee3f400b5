-- The workers' checkpoints and gaps, and requests by the minute.
CREATE TABLE IF NOT EXISTS hoplens.gaps_data
(
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `cause` LowCardinality(String) CODEC(ZSTD(1)),
    `place` String CODEC(ZSTD(1)),
    `first` UInt64 CODEC(T64, ZSTD(1)),
    `messages` UInt64 CODEC(T64, ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`time`)
ORDER BY (`time`, `place`, `first`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;

CREATE TABLE IF NOT EXISTS hoplens.checkpoints
(
    `pipeline` String,
    `name` String,
    `version` UInt64,
    `state` String CODEC(ZSTD(1)),
    `saved` DateTime('UTC') DEFAULT now()
)
ENGINE = ReplacingMergeTree(version)
ORDER BY (`pipeline`, `name`)
SETTINGS index_granularity = 1, old_parts_lifetime = 30;

CREATE TABLE IF NOT EXISTS hoplens.request_minutes_data
(
    `minute` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `service` LowCardinality(String),
    `node` LowCardinality(String),
    `kind` LowCardinality(String),
    `version` UInt64 CODEC(Delta(8), ZSTD(1)),
    `requests` UInt64,
    `errors` UInt64,
    `request_bytes` UInt64,
    `response_bytes` UInt64,
    `ttft_p50_ms` Nullable(Float32),
    `ttft_p95_ms` Nullable(Float32),
    `ttft_p99_ms` Nullable(Float32),
    `client_network_mean_ms` Nullable(Float32),
    `upload_mean_ms` Nullable(Float32),
    `switch_mean_ms` Nullable(Float32),
    `gateway_mean_ms` Nullable(Float32),
    `storage_mean_ms` Nullable(Float32),
    `cluster_mean_ms` Nullable(Float32),
    `wait_mean_ms` Nullable(Float32),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree(version)
PARTITION BY toYYYYMM(`minute`)
ORDER BY (`minute`, `service`, `node`, `kind`)
TTL ingested + toIntervalDay(30);
