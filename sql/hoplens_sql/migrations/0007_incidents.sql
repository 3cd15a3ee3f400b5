-- Incidents. Each change is a row, and the highest revision counts.
CREATE TABLE IF NOT EXISTS hoplens.incidents_data
(
    `id` UInt64 CODEC(LZ4),
    `start` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `end` Nullable(DateTime64(9, 'UTC')) CODEC(Delta(8), ZSTD(1)),
    `opened` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `revision` UInt64 CODEC(T64, ZSTD(1)),
    `state` LowCardinality(String) CODEC(ZSTD(1)),
    `resolution` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `scope` LowCardinality(String) CODEC(ZSTD(1)),
    `hop` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `cause` LowCardinality(String) CODEC(ZSTD(1)),
    `causes` Array(LowCardinality(String)) CODEC(ZSTD(1)),
    `confidence` Float32 CODEC(ZSTD(1)),
    `service` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `node` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `nodes` Array(LowCardinality(String)) CODEC(ZSTD(1)),
    `fleet_nodes` UInt32 CODEC(T64, ZSTD(1)),
    `summary` String CODEC(ZSTD(1)),
    `evidence` Array(String) CODEC(ZSTD(1)),
    `affected_requests` UInt64 CODEC(T64, ZSTD(1)),
    `affected_clients` UInt32 CODEC(T64, ZSTD(1)),
    `clients` Array(String) CODEC(ZSTD(1)),
    `next_step` String CODEC(ZSTD(1)),
    `observed_wait_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `baseline_wait_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree(`revision`)
PARTITION BY toYYYYMMDD(`start`)
ORDER BY (`start`, `id`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;

CREATE TABLE IF NOT EXISTS hoplens.baselines_data
(
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `signal` LowCardinality(String) CODEC(ZSTD(1)),
    `node` LowCardinality(String) CODEC(ZSTD(1)),
    `subject` LowCardinality(String) CODEC(ZSTD(1)),
    `workload` LowCardinality(String) CODEC(ZSTD(1)),
    `hop` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `unit` LowCardinality(String) CODEC(ZSTD(1)),
    `median` Float64 CODEC(ZSTD(1)),
    `tail` Float64 CODEC(ZSTD(1)),
    `jitter` Float64 CODEC(ZSTD(1)),
    `ms_per_kb` Float64 CODEC(ZSTD(1)),
    `samples` UInt32 CODEC(T64, ZSTD(1)),
    `hours_known` UInt8 CODEC(ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`time`)
ORDER BY (`time`, `signal`, `node`, `subject`, `workload`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;

CREATE TABLE IF NOT EXISTS hoplens.burn_rates_data
(
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `service` LowCardinality(String) CODEC(ZSTD(1)),
    `objective` LowCardinality(String) CODEC(ZSTD(1)),
    `requests` UInt64 CODEC(T64, ZSTD(1)),
    `missed` UInt64 CODEC(T64, ZSTD(1)),
    `burn_5m` Float32 CODEC(ZSTD(1)),
    `burn_1h` Float32 CODEC(ZSTD(1)),
    `breaks_in_s` Nullable(Float32) CODEC(ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`time`)
ORDER BY (`time`, `service`, `objective`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;
