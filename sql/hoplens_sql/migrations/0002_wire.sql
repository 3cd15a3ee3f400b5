-- What only the wire shows.
CREATE TABLE IF NOT EXISTS hoplens.microbursts_data
(
    `start` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `tap` LowCardinality(String) CODEC(ZSTD(1)),
    `port` LowCardinality(String) CODEC(ZSTD(1)),
    `rate_bps` Float64 CODEC(ZSTD(1)),
    `duration_us` Float64 CODEC(ZSTD(1)),
    `packets` UInt64 CODEC(T64, ZSTD(1)),
    `bytes` UInt64 CODEC(T64, ZSTD(1)),
    `peak_rate_bps` Float64 CODEC(ZSTD(1)),
    `peak_queue_bytes` UInt64 CODEC(T64, ZSTD(1)),
    `senders` UInt32 CODEC(T64, ZSTD(1)),
    `incast` Bool CODEC(ZSTD(1)),
    `top_flows` Array(String) CODEC(ZSTD(1)),
    `retransmits` UInt32 CODEC(T64, ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`start`)
ORDER BY (`start`, `tap`, `port`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;

CREATE TABLE IF NOT EXISTS hoplens.port_rates_data
(
    `start` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `tap` LowCardinality(String) CODEC(ZSTD(1)),
    `port` LowCardinality(String) CODEC(ZSTD(1)),
    `rate_bps` Nullable(Float64) CODEC(ZSTD(1)),
    `mean_bps` Float64 CODEC(ZSTD(1)),
    `peak_bps` Float64 CODEC(ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`start`)
ORDER BY (`start`, `tap`, `port`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;
