-- Taps that see one direction, the files that `analyze` has read, and the packets of incidents.
ALTER TABLE hoplens.captures_data
    ADD COLUMN IF NOT EXISTS `one_way_frames` Nullable(UInt64) CODEC(T64, ZSTD(1)) AFTER `unpaired_bytes`;

CREATE TABLE IF NOT EXISTS hoplens.analyzed_files_data
(
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `analysis` UInt64 CODEC(LZ4),
    `fingerprint` UInt64 CODEC(LZ4),
    `tap` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `path` String CODEC(ZSTD(1)),
    `start` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `end` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `telemetry` Nullable(UInt64) CODEC(LZ4),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`time`)
ORDER BY (`time`, `analysis`, `fingerprint`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;

CREATE TABLE IF NOT EXISTS hoplens.packet_slices_data
(
    `start` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `end` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `id` UInt64 CODEC(LZ4),
    `tap` LowCardinality(String) CODEC(ZSTD(1)),
    `part` UInt64 CODEC(LZ4),
    `packets` UInt32 CODEC(T64, ZSTD(1)),
    `cut_short` Nullable(String) CODEC(ZSTD(1)),
    `headers` String CODEC(ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`start`)
ORDER BY (`start`, `id`, `tap`, `part`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;
