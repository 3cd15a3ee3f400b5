-- Every layer of a node and its requests, a row for each second in which anything was sampled.
-- Requests count at their start. Rates are summed over devices; a layer that has no sample is NULL.
CREATE OR REPLACE VIEW hoplens.node_timeline
(
    `time` DateTime64(9, 'UTC') COMMENT 'Start of the second',
    `node` String COMMENT 'The machine',
    `requests` UInt64 COMMENT 'Requests that started, probes left out',
    `ttft_mean_ms` Nullable(Float64) COMMENT 'Their mean time to first content, errors left out [ms]',
    `ttft_max_ms` Nullable(Float64) COMMENT 'The longest [ms]',
    `tcp_retransmits` Nullable(UInt64) COMMENT 'Segments sent again during them',
    `gpu_utilization` Nullable(Float64) COMMENT 'Mean over the GPUs [ratio]',
    `tensor_active` Nullable(Float64) COMMENT 'Mean over the GPUs [ratio]',
    `gpu_throttled` Nullable(Bool) COMMENT 'Whether any GPU was held down by power or heat',
    `xids` Array(UInt32) COMMENT 'XID errors',
    `rnic_rx_bytes_per_s` Nullable(Float64) COMMENT 'Received over RDMA [bytes/s]',
    `rnic_tx_bytes_per_s` Nullable(Float64) COMMENT 'Sent over RDMA [bytes/s]',
    `rnic_retransmits` Nullable(UInt64) COMMENT 'RDMA retransmissions since the sample before',
    `rnic_cnps` Nullable(UInt64) COMMENT 'Congestion notifications handled since then',
    `rnic_pause_frames` Nullable(UInt64) COMMENT 'Pause frames received since then',
    `storage_read_iops` Nullable(Float64) COMMENT 'Reads on disks and mounts [1/s]',
    `storage_read_latency_ms` Nullable(Float64) COMMENT 'Their mean time [ms]',
    `storage_queue_depth` Nullable(Float64) COMMENT 'Queue depth of the busiest disk or mount',
    `cpu_busy` Nullable(Float64) COMMENT 'Share of CPU time in use [ratio]',
    `cpu_pressure` Nullable(Float64) COMMENT 'Share of time in which some task waited for a CPU [ratio]',
    `engine_running` Nullable(Float64) COMMENT 'Requests that its engines were computing',
    `engine_waiting` Nullable(Float64) COMMENT 'Requests in their queues',
    `kv_cache_usage` Nullable(Float64) COMMENT 'Share in use of the fullest KV cache [ratio]',
    `preemptions` Nullable(UInt64) COMMENT 'Requests put back since the sample before',
    `switch_queue_bytes` Nullable(Float64) COMMENT 'Deepest queue on the switch ports of the node [bytes]',
    `switch_drops` Nullable(UInt64) COMMENT 'Packets that those ports dropped since the sample before',
    `jobs_started` Array(String) COMMENT 'Jobs and pods that started',
    `jobs_ended` Array(String) COMMENT 'Jobs and pods that ended',
    `pod_events` Array(String) COMMENT 'Rollouts, restarts and other changes of its engines and gateways'
)
AS SELECT
    second AS time,
    machine AS node,
    countIf(layer = 'request') AS requests,
    avgIf(a, layer = 'request') AS ttft_mean_ms,
    maxIf(a, layer = 'request') AS ttft_max_ms,
    toUInt64(sumIf(b, layer = 'request')) AS tcp_retransmits,
    avgIf(a, layer = 'gpu') AS gpu_utilization,
    avgIf(b, layer = 'gpu') AS tensor_active,
    maxIf(c, layer = 'gpu') > 0 AS gpu_throttled,
    arraySort(groupUniqArrayIf(toUInt32(ifNull(a, 0)), layer = 'xid')) AS xids,
    sumIf(a, layer = 'rnic') AS rnic_rx_bytes_per_s,
    sumIf(b, layer = 'rnic') AS rnic_tx_bytes_per_s,
    toUInt64(sumIf(c, layer = 'rnic')) AS rnic_retransmits,
    toUInt64(sumIf(d, layer = 'rnic')) AS rnic_cnps,
    toUInt64(sumIf(e, layer = 'rnic')) AS rnic_pause_frames,
    sumIf(a, layer = 'storage') AS storage_read_iops,
    sumIf(b, layer = 'storage') / nullIf(sumIf(c, layer = 'storage'), 0) AS storage_read_latency_ms,
    maxIf(d, layer = 'storage') AS storage_queue_depth,
    avgIf(a, layer = 'host') AS cpu_busy,
    avgIf(b, layer = 'host') AS cpu_pressure,
    sumIf(a, layer = 'engine') AS engine_running,
    sumIf(b, layer = 'engine') AS engine_waiting,
    maxIf(c, layer = 'engine') AS kv_cache_usage,
    toUInt64(sumIf(d, layer = 'engine')) AS preemptions,
    maxIf(a, layer = 'switch') AS switch_queue_bytes,
    toUInt64(sumIf(b, layer = 'switch')) AS switch_drops,
    arraySort(groupArrayIf(job, layer = 'started')) AS jobs_started,
    arraySort(groupArrayIf(job, layer = 'ended')) AS jobs_ended,
    arraySort(groupArrayIf(job, layer = 'pod')) AS pod_events
FROM
(
    SELECT toStartOfSecond(start) AS second, toString(node) AS machine, 'request' AS layer, '' AS job,
        toFloat64(if(failed OR outcome = 'client_error', NULL, ttft_ms)) AS a, toNullable(toFloat64(retransmits)) AS b,
        CAST(NULL, 'Nullable(Float64)') AS c, c AS d, c AS e
    FROM hoplens.requests WHERE kind != 'probe'
    UNION ALL
    SELECT toStartOfSecond(time), node, 'gpu', '', utilization, tensor_active, toFloat64(throttled), NULL, NULL
    FROM hoplens.gpu_samples
    UNION ALL
    SELECT toStartOfSecond(time), node, 'xid', '', xid, NULL, NULL, NULL, NULL FROM hoplens.gpu_events
    UNION ALL
    SELECT toStartOfSecond(time) AS at, node, 'rnic', '',
        sum(rx_bytes) / nullIf(sumIf(interval_s, rx_bytes IS NOT NULL), 0),
        sum(tx_bytes) / nullIf(sumIf(interval_s, tx_bytes IS NOT NULL), 0),
        toFloat64(sum(retransmits)), toFloat64(sum(cnps_handled)), toFloat64(sum(rx_pause_frames))
    FROM hoplens.rnic_samples GROUP BY at, node, device, port
    UNION ALL
    SELECT toStartOfSecond(time) AS at, node, 'storage', '', avg(read_iops),
        sum(read_iops * read_latency_ms) / count(), sumIf(read_iops, read_latency_ms IS NOT NULL) / count(),
        avg(queue_depth), NULL
    FROM hoplens.storage_samples WHERE kind != 'stacked' GROUP BY at, node, device, protocol
    UNION ALL
    SELECT toStartOfSecond(time), node, 'host', '', cpu_busy, cpu_pressure, NULL, NULL, NULL
    FROM hoplens.host_samples
    UNION ALL
    SELECT toStartOfSecond(time) AS at, node, 'engine', '',
        avg(running), avg(waiting), max(kv_cache_usage), toFloat64(sum(preemptions)), NULL
    FROM hoplens.engine_samples GROUP BY at, node, engine, instance, model
    UNION ALL
    SELECT toStartOfSecond(time), assumeNotNull(node), 'switch', '',
        coalesce(peak_queue_bytes, queue_bytes), toFloat64(drops), NULL, NULL, NULL
    FROM hoplens.switch_samples WHERE node IS NOT NULL
    UNION ALL
    SELECT toStartOfSecond(start), node, 'started', id, NULL, NULL, NULL, NULL, NULL FROM hoplens.jobs
    UNION ALL
    SELECT toStartOfSecond(assumeNotNull(end)), node, 'ended', id, NULL, NULL, NULL, NULL, NULL
    FROM hoplens.jobs WHERE end IS NOT NULL
    UNION ALL
    SELECT toStartOfSecond(time), assumeNotNull(node), 'pod', concat(replica, ' ', event), NULL, NULL, NULL, NULL, NULL
    FROM hoplens.pod_events WHERE node IS NOT NULL
) AS layers
GROUP BY time, node;
