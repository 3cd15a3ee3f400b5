ALTER TABLE hoplens.engine_samples_data
    ADD COLUMN IF NOT EXISTS `replica` LowCardinality(Nullable(String)) CODEC(ZSTD(1)) AFTER `port`;

ALTER TABLE hoplens.rnic_samples_data
    ADD COLUMN IF NOT EXISTS `rx_discards` Nullable(UInt64) CODEC(T64, ZSTD(1)) AFTER `tx_discards`;
