-- Values that recur a few rows apart (one node's sample, two taps' views of a connection) are hidden by T64
-- and missed by ZSTD(1). Ends are out of order, so their deltas are no smaller. Old parts change as they merge.
ALTER TABLE hoplens.requests_data
    MODIFY COLUMN `end` CODEC(T64, ZSTD(3)),
    MODIFY COLUMN `client_id` CODEC(ZSTD(6)),
    MODIFY COLUMN `client_ip` CODEC(ZSTD(6)),
    MODIFY COLUMN `taps` CODEC(ZSTD(6)),
    MODIFY COLUMN `jobs` CODEC(ZSTD(6)),
    MODIFY COLUMN `upload_ms` CODEC(ZSTD(6)),
    MODIFY COLUMN `client_network_ms` CODEC(ZSTD(6)),
    MODIFY COLUMN `one_way_in_ms` CODEC(ZSTD(6)),
    MODIFY COLUMN `one_way_out_ms` CODEC(ZSTD(6)),
    MODIFY COLUMN `gpu_utilization` CODEC(ZSTD(6)),
    MODIFY COLUMN `tensor_active` CODEC(ZSTD(6)),
    MODIFY COLUMN `storage_queue_depth` CODEC(ZSTD(6)),
    MODIFY COLUMN `cpu_busy` CODEC(ZSTD(6)),
    MODIFY COLUMN `cpu_pressure` CODEC(ZSTD(6)),
    MODIFY COLUMN `kv_cache_usage` CODEC(ZSTD(6));

ALTER TABLE hoplens.connections_data
    MODIFY COLUMN `packets` CODEC(ZSTD(1)),
    MODIFY COLUMN `payload_bytes` CODEC(ZSTD(1)),
    MODIFY COLUMN `client_bytes` CODEC(ZSTD(1)),
    MODIFY COLUMN `server_bytes` CODEC(ZSTD(1)),
    MODIFY COLUMN `initial_seq` CODEC(ZSTD(6)),
    MODIFY COLUMN `client_ip` CODEC(ZSTD(6)),
    MODIFY COLUMN `client_port` CODEC(ZSTD(6)),
    MODIFY COLUMN `rtt_ms` CODEC(ZSTD(6));

ALTER TABLE hoplens.storage_ops_data
    MODIFY COLUMN `end` CODEC(T64, ZSTD(3)),
    MODIFY COLUMN `time` CODEC(T64, ZSTD(3));
