-- Requests that were stored before get the outcome that their status and ending show.
ALTER TABLE hoplens.requests_data
    ADD COLUMN IF NOT EXISTS `outcome` LowCardinality(Nullable(String)) DEFAULT multiIf(
        ifNull(status IN (408, 504) OR grpc_status = 4, false), 'timeout',
        ifNull(status = 429 OR grpc_status = 8, false), 'rejected',
        ifNull(status >= 500 OR grpc_status IN (2, 10, 13, 14, 15), false), 'server_error',
        ifNull(status >= 400 OR grpc_status > 1, false), 'client_error',
        ending = 'unanswered', 'timeout',
        ending IN ('stalled', 'server_closed'), 'cut_off',
        ending = 'client_left' OR ifNull(grpc_status = 1, false), 'client_left',
        ending IN ('complete', 'quiet') AND status IS NOT NULL, 'ok',
        'unknown') CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `failed` Nullable(Bool) DEFAULT if(outcome = 'unknown', NULL, outcome NOT IN ('ok', 'client_error', 'client_left')) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `attempts` Nullable(UInt8) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `replica` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `model` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `version` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `tenant` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `trace_id` Nullable(String) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `parent_span_id` Nullable(UInt64) CODEC(LZ4),
    ADD COLUMN IF NOT EXISTS `trace_sampled` Nullable(Bool) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `x_request_id_hash` Nullable(UInt64) CODEC(LZ4),
    ADD COLUMN IF NOT EXISTS `queue_ms` Nullable(Float32) CODEC(ZSTD(1));

ALTER TABLE hoplens.incidents_data
    ADD COLUMN IF NOT EXISTS `replicas` Array(LowCardinality(String)) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `model` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `tenant` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `peers` Array(LowCardinality(String)) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `peers_load` Nullable(Float32) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `acknowledged_by` Nullable(String) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `silenced_until` Nullable(DateTime64(9, 'UTC')) CODEC(Delta(8), ZSTD(1));

ALTER TABLE hoplens.gaps_data
    ADD COLUMN IF NOT EXISTS `tap` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `start` Nullable(DateTime64(9, 'UTC')) CODEC(Delta(8), ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `end` Nullable(DateTime64(9, 'UTC')) CODEC(Delta(8), ZSTD(1));

CREATE TABLE IF NOT EXISTS hoplens.attempts_data
(
    `start` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `id` UInt64 CODEC(LZ4),
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `request_id` Nullable(UInt64) CODEC(LZ4),
    `service` LowCardinality(String) CODEC(ZSTD(1)),
    `node` LowCardinality(String) CODEC(ZSTD(1)),
    `replica` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `model` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `version` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `tenant` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `outcome` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `failed` Nullable(Bool) CODEC(ZSTD(1)),
    `upload_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `wait_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `duration_ms` Float32 CODEC(ZSTD(1)),
    `kind` LowCardinality(String) CODEC(ZSTD(1)),
    `status` Nullable(UInt16) CODEC(ZSTD(1)),
    `request_bytes` UInt64 CODEC(T64, ZSTD(1)),
    `response_bytes` UInt64 CODEC(T64, ZSTD(1)),
    `prompt_tokens` Nullable(UInt32) CODEC(T64, ZSTD(1)),
    `output_tokens` Nullable(UInt32) CODEC(T64, ZSTD(1)),
    `chunks` Nullable(UInt32) CODEC(T64, ZSTD(1)),
    `inter_chunk_mean_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `inter_chunk_max_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `estimated` Array(LowCardinality(String)) CODEC(ZSTD(1)),
    `queue_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`start`)
ORDER BY (`start`, `id`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;

CREATE TABLE IF NOT EXISTS hoplens.incident_controls_data
(
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `id` UInt64 CODEC(LZ4),
    `action` LowCardinality(String) CODEC(ZSTD(1)),
    `incident_id` Nullable(UInt64) CODEC(LZ4),
    `replica` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `node` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `model` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `service` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `until` Nullable(DateTime64(9, 'UTC')) CODEC(Delta(8), ZSTD(1)),
    `who` String CODEC(ZSTD(1)),
    `why` String CODEC(ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`time`)
ORDER BY (`time`, `id`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;
