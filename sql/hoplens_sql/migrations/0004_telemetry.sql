-- Telemetry of nodes and switches, and its columns in requests.
CREATE TABLE IF NOT EXISTS hoplens.gpu_samples_data
(
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `node` LowCardinality(String) CODEC(ZSTD(1)),
    `uuid` LowCardinality(String) CODEC(ZSTD(1)),
    `mig_instance` LowCardinality(String) CODEC(ZSTD(1)),
    `mig_profile` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `gpu_index` Nullable(UInt16) CODEC(ZSTD(1)),
    `model` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `pci_address` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `source` LowCardinality(String) CODEC(ZSTD(1)),
    `interval_s` Nullable(Float32) CODEC(ZSTD(1)),
    `utilization` Nullable(Float32) CODEC(ZSTD(1)),
    `graphics_active` Nullable(Float32) CODEC(ZSTD(1)),
    `sm_active` Nullable(Float32) CODEC(ZSTD(1)),
    `sm_occupancy` Nullable(Float32) CODEC(ZSTD(1)),
    `tensor_active` Nullable(Float32) CODEC(ZSTD(1)),
    `memory_busy` Nullable(Float32) CODEC(ZSTD(1)),
    `dram_active` Nullable(Float32) CODEC(ZSTD(1)),
    `memory_used_bytes` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `memory_total_bytes` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `power_watts` Nullable(Float32) CODEC(ZSTD(1)),
    `power_limit_watts` Nullable(Float32) CODEC(ZSTD(1)),
    `temperature_c` Nullable(Float32) CODEC(ZSTD(1)),
    `memory_temperature_c` Nullable(Float32) CODEC(ZSTD(1)),
    `sm_clock_mhz` Nullable(Float32) CODEC(ZSTD(1)),
    `memory_clock_mhz` Nullable(Float32) CODEC(ZSTD(1)),
    `throttled` Nullable(Bool) CODEC(ZSTD(1)),
    `throttle_reasons` Array(LowCardinality(String)) CODEC(ZSTD(1)),
    `pcie_generation` Nullable(UInt8) CODEC(ZSTD(1)),
    `pcie_max_generation` Nullable(UInt8) CODEC(ZSTD(1)),
    `pcie_width` Nullable(UInt8) CODEC(ZSTD(1)),
    `pcie_max_width` Nullable(UInt8) CODEC(ZSTD(1)),
    `pcie_rx_bytes_per_s` Nullable(Float32) CODEC(ZSTD(1)),
    `pcie_tx_bytes_per_s` Nullable(Float32) CODEC(ZSTD(1)),
    `pcie_replays` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `nvlink_rx_bytes_per_s` Nullable(Float32) CODEC(ZSTD(1)),
    `nvlink_tx_bytes_per_s` Nullable(Float32) CODEC(ZSTD(1)),
    `nvlink_errors` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `ecc_corrected_total` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `ecc_uncorrected_total` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `jobs` Array(LowCardinality(String)) CODEC(ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`time`)
ORDER BY (`time`, `node`, `uuid`, `mig_instance`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;

CREATE TABLE IF NOT EXISTS hoplens.gpu_events_data
(
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `node` LowCardinality(String) CODEC(ZSTD(1)),
    `uuid` LowCardinality(String) CODEC(ZSTD(1)),
    `xid` UInt32 CODEC(T64, ZSTD(1)),
    `description` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `action` LowCardinality(String) CODEC(ZSTD(1)),
    `source` LowCardinality(String) CODEC(ZSTD(1)),
    `onset_known` Bool CODEC(ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`time`)
ORDER BY (`time`, `node`, `uuid`, `xid`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;

CREATE TABLE IF NOT EXISTS hoplens.rnic_samples_data
(
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `node` LowCardinality(String) CODEC(ZSTD(1)),
    `device` LowCardinality(String) CODEC(ZSTD(1)),
    `port` UInt16 CODEC(ZSTD(1)),
    `interval_s` Nullable(Float32) CODEC(ZSTD(1)),
    `link_layer` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `state` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `rate_bps` Nullable(Float64) CODEC(ZSTD(1)),
    `rx_bytes` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `tx_bytes` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `rx_packets` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `tx_packets` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `retransmits` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `ack_timeouts` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `sequence_naks` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `out_of_sequence` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `rnr_naks` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `out_of_buffer` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `completion_errors` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `remote_access_errors` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `icrc_errors` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `ecn_marked` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `cnps_sent` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `cnps_handled` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `cnps_ignored` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `rx_pause_frames` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `tx_pause_frames` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `rx_pause_us` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `tx_pause_us` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `tx_wait_ticks` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `tx_discards` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `rx_errors` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `symbol_errors` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `link_recoveries` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `link_downs` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`time`)
ORDER BY (`time`, `node`, `device`, `port`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;

CREATE TABLE IF NOT EXISTS hoplens.switch_samples_data
(
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `switch` LowCardinality(String) CODEC(ZSTD(1)),
    `port` LowCardinality(String) CODEC(ZSTD(1)),
    `queue` LowCardinality(String) CODEC(ZSTD(1)),
    `node` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `interval_s` Nullable(Float32) CODEC(ZSTD(1)),
    `queue_bytes` Nullable(Float32) CODEC(ZSTD(1)),
    `peak_queue_bytes` Nullable(Float32) CODEC(ZSTD(1)),
    `rx_bytes` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `tx_bytes` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `drops` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `ecn_marked` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `rx_pause_frames` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `tx_pause_frames` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`time`)
ORDER BY (`time`, `switch`, `port`, `queue`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;

CREATE TABLE IF NOT EXISTS hoplens.storage_samples_data
(
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `node` LowCardinality(String) CODEC(ZSTD(1)),
    `device` LowCardinality(String) CODEC(ZSTD(1)),
    `protocol` LowCardinality(String) CODEC(ZSTD(1)),
    `kind` LowCardinality(String) CODEC(ZSTD(1)),
    `mounts` Array(LowCardinality(String)) CODEC(ZSTD(1)),
    `interval_s` Nullable(Float32) CODEC(ZSTD(1)),
    `read_iops` Nullable(Float32) CODEC(ZSTD(1)),
    `write_iops` Nullable(Float32) CODEC(ZSTD(1)),
    `read_bytes_per_s` Nullable(Float32) CODEC(ZSTD(1)),
    `write_bytes_per_s` Nullable(Float32) CODEC(ZSTD(1)),
    `read_latency_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `write_latency_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `queue_depth` Nullable(Float32) CODEC(ZSTD(1)),
    `in_flight` Nullable(UInt32) CODEC(T64, ZSTD(1)),
    `utilization` Nullable(Float32) CODEC(ZSTD(1)),
    `operations` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `retransmits` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `timeouts` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `errors` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`time`)
ORDER BY (`time`, `node`, `device`, `protocol`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;

CREATE TABLE IF NOT EXISTS hoplens.host_samples_data
(
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `node` LowCardinality(String) CODEC(ZSTD(1)),
    `interval_s` Nullable(Float32) CODEC(ZSTD(1)),
    `cpus` Nullable(UInt16) CODEC(ZSTD(1)),
    `cpu_busy` Nullable(Float32) CODEC(ZSTD(1)),
    `cpu_iowait` Nullable(Float32) CODEC(ZSTD(1)),
    `cpu_steal` Nullable(Float32) CODEC(ZSTD(1)),
    `cpu_irq` Nullable(Float32) CODEC(ZSTD(1)),
    `cpu_softirq` Nullable(Float32) CODEC(ZSTD(1)),
    `busiest_cpu_irq` Nullable(Float32) CODEC(ZSTD(1)),
    `interrupts_per_s` Nullable(Float32) CODEC(ZSTD(1)),
    `softirqs_per_s` Nullable(Float32) CODEC(ZSTD(1)),
    `top_interrupt` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `top_interrupt_per_s` Nullable(Float32) CODEC(ZSTD(1)),
    `context_switches_per_s` Nullable(Float32) CODEC(ZSTD(1)),
    `runnable` Nullable(UInt32) CODEC(T64, ZSTD(1)),
    `run_queue_wait_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `wakeup_latency_us` Nullable(Float32) CODEC(ZSTD(1)),
    `cpu_pressure` Nullable(Float32) CODEC(ZSTD(1)),
    `memory_pressure` Nullable(Float32) CODEC(ZSTD(1)),
    `memory_pressure_full` Nullable(Float32) CODEC(ZSTD(1)),
    `io_pressure` Nullable(Float32) CODEC(ZSTD(1)),
    `io_pressure_full` Nullable(Float32) CODEC(ZSTD(1)),
    `irq_pressure` Nullable(Float32) CODEC(ZSTD(1)),
    `memory_total_bytes` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `memory_available_bytes` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `swap_used_bytes` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `major_faults` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `oom_kills` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`time`)
ORDER BY (`time`, `node`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;

CREATE TABLE IF NOT EXISTS hoplens.pcie_links_data
(
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `node` LowCardinality(String) CODEC(ZSTD(1)),
    `address` LowCardinality(String) CODEC(ZSTD(1)),
    `kind` LowCardinality(String) CODEC(ZSTD(1)),
    `name` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `numa_node` Nullable(UInt16) CODEC(ZSTD(1)),
    `path` Array(LowCardinality(String)) CODEC(ZSTD(1)),
    `interval_s` Nullable(Float32) CODEC(ZSTD(1)),
    `speed_gts` Nullable(Float32) CODEC(ZSTD(1)),
    `max_speed_gts` Nullable(Float32) CODEC(ZSTD(1)),
    `width` Nullable(UInt8) CODEC(ZSTD(1)),
    `max_width` Nullable(UInt8) CODEC(ZSTD(1)),
    `degraded` Nullable(Bool) CODEC(ZSTD(1)),
    `aer_correctable` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `aer_nonfatal` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `aer_fatal` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`time`)
ORDER BY (`time`, `node`, `address`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;

CREATE TABLE IF NOT EXISTS hoplens.telemetry_sources_data
(
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `node` LowCardinality(String) CODEC(ZSTD(1)),
    `source` LowCardinality(String) CODEC(ZSTD(1)),
    `status` LowCardinality(String) CODEC(ZSTD(1)),
    `duration_ms` Float32 CODEC(ZSTD(1)),
    `rows` UInt32 CODEC(T64, ZSTD(1)),
    `error` Nullable(String) CODEC(ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`time`)
ORDER BY (`time`, `node`, `source`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;

CREATE TABLE IF NOT EXISTS hoplens.engine_samples_data
(
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `node` LowCardinality(String) CODEC(ZSTD(1)),
    `engine` LowCardinality(String) CODEC(ZSTD(1)),
    `instance` LowCardinality(String) CODEC(ZSTD(1)),
    `model` LowCardinality(String) CODEC(ZSTD(1)),
    `port` Nullable(UInt16) CODEC(ZSTD(1)),
    `interval_s` Nullable(Float32) CODEC(ZSTD(1)),
    `running` Nullable(Float32) CODEC(ZSTD(1)),
    `waiting` Nullable(Float32) CODEC(ZSTD(1)),
    `kv_cache_usage` Nullable(Float32) CODEC(ZSTD(1)),
    `prefix_hit_ratio` Nullable(Float32) CODEC(ZSTD(1)),
    `preemptions` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `prompt_tokens` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `output_tokens` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `requests` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `failures` Nullable(UInt64) CODEC(T64, ZSTD(1)),
    `queue_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `prefill_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `decode_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `compute_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `ttft_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `tpot_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `request_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `rdma_completion_ms` Nullable(Float32) CODEC(ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toYYYYMMDD(`time`)
ORDER BY (`time`, `node`, `engine`, `instance`, `model`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;

CREATE TABLE IF NOT EXISTS hoplens.jobs_data
(
    `start` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `end` Nullable(DateTime64(9, 'UTC')) CODEC(Delta(8), ZSTD(1)),
    `last_seen` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `time` DateTime64(9, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `node` LowCardinality(String) CODEC(ZSTD(1)),
    `scheduler` LowCardinality(String) CODEC(ZSTD(1)),
    `id` String CODEC(ZSTD(1)),
    `uid` Nullable(String) CODEC(ZSTD(1)),
    `name` Nullable(String) CODEC(ZSTD(1)),
    `user` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `group` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `state` LowCardinality(String) CODEC(ZSTD(1)),
    `gpus` Nullable(UInt16) CODEC(ZSTD(1)),
    `ingested` DateTime('UTC') DEFAULT now() CODEC(Delta(4), ZSTD(1))
)
ENGINE = ReplacingMergeTree(`time`)
PARTITION BY toYYYYMMDD(`start`)
ORDER BY (`start`, `node`, `id`)
TTL ingested + toIntervalDay(30)
SETTINGS non_replicated_deduplication_window = 10000;

ALTER TABLE hoplens.requests_data
    ADD COLUMN IF NOT EXISTS `gpu_throttled` Nullable(Bool) CODEC(ZSTD(1)) AFTER `tensor_active`,
    ADD COLUMN IF NOT EXISTS `gpu_age_ms` Nullable(UInt32) CODEC(T64, ZSTD(1)) AFTER `gpu_throttled`,
    ADD COLUMN IF NOT EXISTS `rnic_retransmits_per_s` Nullable(Float32) CODEC(ZSTD(1)) AFTER `gpu_age_ms`,
    ADD COLUMN IF NOT EXISTS `rnic_cnps_per_s` Nullable(Float32) CODEC(ZSTD(1)) AFTER `rnic_retransmits_per_s`,
    ADD COLUMN IF NOT EXISTS `rnic_pauses_per_s` Nullable(Float32) CODEC(ZSTD(1)) AFTER `rnic_cnps_per_s`,
    ADD COLUMN IF NOT EXISTS `rnic_age_ms` Nullable(UInt32) CODEC(T64, ZSTD(1)) AFTER `rnic_pauses_per_s`,
    ADD COLUMN IF NOT EXISTS `storage_read_latency_ms` Nullable(Float32) CODEC(ZSTD(1)) AFTER `rnic_age_ms`,
    ADD COLUMN IF NOT EXISTS `storage_queue_depth` Nullable(Float32) CODEC(ZSTD(1)) AFTER `storage_read_latency_ms`,
    ADD COLUMN IF NOT EXISTS `storage_age_ms` Nullable(UInt32) CODEC(T64, ZSTD(1)) AFTER `storage_queue_depth`,
    ADD COLUMN IF NOT EXISTS `cpu_busy` Nullable(Float32) CODEC(ZSTD(1)) AFTER `storage_age_ms`,
    ADD COLUMN IF NOT EXISTS `cpu_pressure` Nullable(Float32) CODEC(ZSTD(1)) AFTER `cpu_busy`,
    ADD COLUMN IF NOT EXISTS `host_age_ms` Nullable(UInt32) CODEC(T64, ZSTD(1)) AFTER `cpu_pressure`,
    ADD COLUMN IF NOT EXISTS `engine_running` Nullable(Float32) CODEC(ZSTD(1)) AFTER `host_age_ms`,
    ADD COLUMN IF NOT EXISTS `engine_waiting` Nullable(Float32) CODEC(ZSTD(1)) AFTER `engine_running`,
    ADD COLUMN IF NOT EXISTS `kv_cache_usage` Nullable(Float32) CODEC(ZSTD(1)) AFTER `engine_waiting`,
    ADD COLUMN IF NOT EXISTS `engine_age_ms` Nullable(UInt32) CODEC(T64, ZSTD(1)) AFTER `kv_cache_usage`,
    ADD COLUMN IF NOT EXISTS `jobs` Array(LowCardinality(String)) CODEC(ZSTD(1)) AFTER `engine_age_ms`;
