ALTER TABLE hoplens.actions_data
    ADD COLUMN IF NOT EXISTS `replica` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS `ejection` Nullable(UInt32) CODEC(T64, ZSTD(1));
