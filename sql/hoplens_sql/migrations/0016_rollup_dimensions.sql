-- Rollups by replica, model and tenant, which are empty where unknown. Rows from before this have all three
-- empty, and `unknown` NULL.
ALTER TABLE hoplens.request_minutes_data
    ADD COLUMN IF NOT EXISTS `replica` LowCardinality(String),
    ADD COLUMN IF NOT EXISTS `model` LowCardinality(String),
    ADD COLUMN IF NOT EXISTS `tenant` LowCardinality(String),
    ADD COLUMN IF NOT EXISTS `unknown` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    MODIFY ORDER BY (`minute`, `service`, `node`, `kind`, `replica`, `model`, `tenant`);

ALTER TABLE hoplens.request_hours_data
    ADD COLUMN IF NOT EXISTS `replica` LowCardinality(String),
    ADD COLUMN IF NOT EXISTS `model` LowCardinality(String),
    ADD COLUMN IF NOT EXISTS `tenant` LowCardinality(String),
    ADD COLUMN IF NOT EXISTS `unknown` Nullable(UInt64),
    MODIFY ORDER BY (`hour`, `service`, `node`, `kind`, `replica`, `model`, `tenant`);
