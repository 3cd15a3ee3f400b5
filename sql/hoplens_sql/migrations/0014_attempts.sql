ALTER TABLE hoplens.attempts_data
    ADD COLUMN IF NOT EXISTS `amends` Nullable(Bool) CODEC(ZSTD(1));
