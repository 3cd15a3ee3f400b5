-- What the mitigator did.
CREATE TABLE IF NOT EXISTS hoplens.actions_data
(
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `id` UInt64 CODEC(LZ4),
    `step` UInt32 CODEC(T64, ZSTD(1)),
    `policy` LowCardinality(String) CODEC(ZSTD(1)),
    `dry_run` Bool CODEC(ZSTD(1)),
    `action` LowCardinality(String) CODEC(ZSTD(1)),
    `rule` LowCardinality(String) CODEC(ZSTD(1)),
    `incident_id` Nullable(UInt64) CODEC(LZ4),
    `cause` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `service` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `node` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `state` LowCardinality(String) CODEC(ZSTD(1)),
    `guard` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `attempt` UInt8 CODEC(ZSTD(1)),
    `detail` String CODEC(ZSTD(1)),
    `takes_node_out` Bool CODEC(ZSTD(1)),
    `in_doubt` Bool CODEC(ZSTD(1)),
    `started` Nullable(DateTime64(9, 'UTC')) CODEC(Delta(8), ZSTD(1)),
    `checked` Nullable(DateTime64(9, 'UTC')) CODEC(Delta(8), ZSTD(1)),
    `helped` Nullable(Bool) CODEC(ZSTD(1)),
    `wait_before_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `wait_after_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `incident` Nullable(String) CODEC(ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`time`)
ORDER BY (`time`, `id`, `step`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;
