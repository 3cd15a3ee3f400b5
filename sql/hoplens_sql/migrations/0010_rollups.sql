-- What it takes to merge minutes, and requests by the hour. `answered` is NULL in minutes from before this.
ALTER TABLE hoplens.request_minutes_data
    ADD COLUMN IF NOT EXISTS `answered` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `abandoned` UInt64 CODEC(T64, ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `retransmits` UInt64 CODEC(T64, ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `wait_max_ms` Nullable(Float32) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `client_network_sum_ms` Nullable(Float32) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `upload_sum_ms` Nullable(Float32) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `switch_sum_ms` Nullable(Float32) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `gateway_sum_ms` Nullable(Float32) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `storage_sum_ms` Nullable(Float32) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `cluster_sum_ms` Nullable(Float32) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `wait_sketch` AggregateFunction(quantileBFloat16, Float32) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `inter_chunk_sketch` AggregateFunction(quantileBFloat16, Float32) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `client_network_sketch` AggregateFunction(quantileBFloat16, Float32) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `switch_sketch` AggregateFunction(quantileBFloat16, Float32) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `gateway_sketch` AggregateFunction(quantileBFloat16, Float32) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `storage_sketch` AggregateFunction(quantileBFloat16, Float32) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `cluster_sketch` AggregateFunction(quantileBFloat16, Float32) CODEC(ZSTD(1));

CREATE TABLE IF NOT EXISTS hoplens.request_hours_data
(
    `hour` DateTime64(9, 'UTC'),
    `service` LowCardinality(String),
    `node` LowCardinality(String),
    `kind` LowCardinality(String),
    `requests` UInt64,
    `errors` UInt64,
    `request_bytes` UInt64,
    `response_bytes` UInt64,
    `answered` UInt64,
    `abandoned` UInt64,
    `retransmits` UInt64,
    `wait_max_ms` Nullable(Float32),
    `client_network_sum_ms` Nullable(Float32),
    `upload_sum_ms` Nullable(Float32),
    `switch_sum_ms` Nullable(Float32),
    `gateway_sum_ms` Nullable(Float32),
    `storage_sum_ms` Nullable(Float32),
    `cluster_sum_ms` Nullable(Float32),
    `wait_sketch` AggregateFunction(quantileBFloat16, Float32) CODEC(ZSTD(1)),
    `inter_chunk_sketch` AggregateFunction(quantileBFloat16, Float32) CODEC(ZSTD(1)),
    `client_network_sketch` AggregateFunction(quantileBFloat16, Float32) CODEC(ZSTD(1)),
    `switch_sketch` AggregateFunction(quantileBFloat16, Float32) CODEC(ZSTD(1)),
    `gateway_sketch` AggregateFunction(quantileBFloat16, Float32) CODEC(ZSTD(1)),
    `storage_sketch` AggregateFunction(quantileBFloat16, Float32) CODEC(ZSTD(1)),
    `cluster_sketch` AggregateFunction(quantileBFloat16, Float32) CODEC(ZSTD(1)),
    `version` UInt64,
    `stamp` UInt64,
    `ingested` DateTime('UTC') DEFAULT now()
)
ENGINE = ReplacingMergeTree(version)
PARTITION BY toYYYYMM(`hour`)
ORDER BY (`hour`, `service`, `node`, `kind`)
TTL ingested + toIntervalDay(30);
