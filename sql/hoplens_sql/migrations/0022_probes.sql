CREATE TABLE IF NOT EXISTS hoplens.probes_data
(
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `kind` LowCardinality(String) CODEC(ZSTD(1)),
    `node` LowCardinality(String) CODEC(ZSTD(1)),
    `test` LowCardinality(String) CODEC(ZSTD(1)),
    `source` LowCardinality(String) CODEC(ZSTD(1)),
    `target` LowCardinality(String) CODEC(ZSTD(1)),
    `verdict` LowCardinality(String) CODEC(ZSTD(1)),
    `detail` String CODEC(ZSTD(1)),
    `sent` Nullable(UInt32) CODEC(T64, ZSTD(1)),
    `lost` Nullable(UInt32) CODEC(T64, ZSTD(1)),
    `connect_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `latency_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `own_delay_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `target_delay_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `bytes_per_s` Nullable(Float64) CODEC(ZSTD(1)),
    `rated_bytes_per_s` Nullable(Float64) CODEC(ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`time`)
ORDER BY (`time`, `node`, `test`, `source`, `target`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;

CREATE TABLE IF NOT EXISTS hoplens.probe_findings_data
(
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `kind` LowCardinality(String) CODEC(ZSTD(1)),
    `subject` LowCardinality(String) CODEC(ZSTD(1)),
    `text` String CODEC(ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`time`)
ORDER BY (`time`, `subject`, `text`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;
