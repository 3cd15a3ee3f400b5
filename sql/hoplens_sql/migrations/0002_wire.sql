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
    `requests` UInt32 CODEC(T64, ZSTD(1)),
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

CREATE TABLE IF NOT EXISTS hoplens.roce_flows_data
(
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `start` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `tap` LowCardinality(String) CODEC(ZSTD(1)),
    `source_ip` LowCardinality(String) CODEC(ZSTD(1)),
    `destination_ip` LowCardinality(String) CODEC(ZSTD(1)),
    `queue_pair` UInt32 CODEC(T64, ZSTD(1)),
    `packets` UInt64 CODEC(T64, ZSTD(1)),
    `bytes` UInt64 CODEC(T64, ZSTD(1)),
    `sends` UInt32 CODEC(T64, ZSTD(1)),
    `writes` UInt32 CODEC(T64, ZSTD(1)),
    `reads` UInt32 CODEC(T64, ZSTD(1)),
    `atomics` UInt32 CODEC(T64, ZSTD(1)),
    `acks` UInt32 CODEC(T64, ZSTD(1)),
    `retransmits` UInt32 CODEC(T64, ZSTD(1)),
    `naks` UInt32 CODEC(T64, ZSTD(1)),
    `rnr_naks` UInt32 CODEC(T64, ZSTD(1)),
    `access_errors` UInt32 CODEC(T64, ZSTD(1)),
    `cnps` UInt32 CODEC(T64, ZSTD(1)),
    `ecn_marked` UInt32 CODEC(T64, ZSTD(1)),
    `rtt_us` Nullable(Float32) CODEC(ZSTD(1)),
    `rtt_max_us` Nullable(Float32) CODEC(ZSTD(1)),
    `answered` Bool CODEC(ZSTD(1)),
    `foreign_packets` UInt32 CODEC(T64, ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`time`)
ORDER BY (`time`, `tap`, `source_ip`, `destination_ip`, `queue_pair`, `start`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;

CREATE TABLE IF NOT EXISTS hoplens.pfc_pauses_data
(
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `start` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `tap` LowCardinality(String) CODEC(ZSTD(1)),
    `source_mac` LowCardinality(String) CODEC(ZSTD(1)),
    `priority` UInt8 CODEC(ZSTD(1)),
    `pauses` UInt32 CODEC(T64, ZSTD(1)),
    `resumes` UInt32 CODEC(T64, ZSTD(1)),
    `quanta` UInt64 CODEC(T64, ZSTD(1)),
    `requested_us` Nullable(Float32) CODEC(ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`time`)
ORDER BY (`time`, `tap`, `source_mac`, `priority`, `start`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;
