-- Objectives of models and tenants, with the budget that remains.
ALTER TABLE hoplens.burn_rates_data
    ADD COLUMN IF NOT EXISTS `model` LowCardinality(String) CODEC(ZSTD(1)) AFTER `breaks_in_s`,
    ADD COLUMN IF NOT EXISTS `tenant` LowCardinality(String) CODEC(ZSTD(1)) AFTER `model`,
    MODIFY ORDER BY (`time`, `service`, `objective`, `model`, `tenant`);

ALTER TABLE hoplens.burn_rates_data
    ADD COLUMN IF NOT EXISTS `unknown` UInt64 CODEC(T64, ZSTD(1)) AFTER `tenant`,
    ADD COLUMN IF NOT EXISTS `allowed` Nullable(Float32) CODEC(ZSTD(1)) AFTER `unknown`,
    ADD COLUMN IF NOT EXISTS `limit_ms` Nullable(Float32) CODEC(ZSTD(1)) AFTER `allowed`,
    ADD COLUMN IF NOT EXISTS `budget_left` Nullable(Float32) CODEC(ZSTD(1)) AFTER `limit_ms`,
    ADD COLUMN IF NOT EXISTS `unwatched_s` Nullable(Float32) CODEC(ZSTD(1)) AFTER `budget_left`,
    ADD COLUMN IF NOT EXISTS `verdict` LowCardinality(Nullable(String)) CODEC(ZSTD(1)) AFTER `unwatched_s`;

ALTER TABLE hoplens.burn_rates_data
    MODIFY COLUMN `burn_5m` Nullable(Float32) CODEC(ZSTD(1)),
    MODIFY COLUMN `burn_1h` Nullable(Float32) CODEC(ZSTD(1));

ALTER TABLE hoplens.incidents_data
    ADD COLUMN IF NOT EXISTS `estimated` Array(LowCardinality(String)) CODEC(ZSTD(1)) AFTER `silenced_until`;
