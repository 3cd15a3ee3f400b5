-- Who had which address when, and what happened to pods.

CREATE TABLE IF NOT EXISTS hoplens.endpoints_data
(
    `start` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `end` Nullable(DateTime64(9, 'UTC')) CODEC(Delta(8), ZSTD(1)),
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `expires` Nullable(DateTime64(9, 'UTC')) CODEC(Delta(8), ZSTD(1)),
    `address` String CODEC(ZSTD(1)),
    `port` UInt16 CODEC(ZSTD(1)),
    `name` String CODEC(ZSTD(1)),
    `role` LowCardinality(String) CODEC(ZSTD(1)),
    `state` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `node` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `namespace` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `workload` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `service` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `version` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `model` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `gpu_kind` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `gpus` Nullable(UInt16) CODEC(ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree(`time`)
PARTITION BY toYYYYMMDD(`start`)
ORDER BY (`start`, `address`, `port`, `name`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;

CREATE TABLE IF NOT EXISTS hoplens.pod_events_data
(
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `replica` LowCardinality(String) CODEC(ZSTD(1)),
    `event` LowCardinality(String) CODEC(ZSTD(1)),
    `role` LowCardinality(String) CODEC(ZSTD(1)),
    `node` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `workload` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `service` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `version` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `previous_version` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `model` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `detail` String CODEC(ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`time`)
ORDER BY (`time`, `replica`, `event`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;
