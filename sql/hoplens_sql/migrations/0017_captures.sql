-- Taps that see one direction, the files that `analyze` has read, and the packets of incidents.
ALTER TABLE hoplens.captures_data
    ADD COLUMN IF NOT EXISTS `one_way_frames` Nullable(UInt64) CODEC(T64, ZSTD(1)) AFTER `unpaired_bytes`;
