-- Each request with the label of its session. A request whose session has no row yet is unknown.
CREATE OR REPLACE VIEW hoplens.request_workloads
(
    /* the columns of requests */,
    `session_id` Nullable(UInt64) COMMENT 'The id in sessions',
    `actor` String COMMENT 'user, agent or unknown',
    `workload` String COMMENT 'The label of the session',
    `shared` Bool COMMENT 'Many people are behind this one client'
)
AS SELECT
    r.*,
    nullIf(s.session_id, 0) AS session_id,
    if(s.actor = '', 'unknown', s.actor) AS actor,
    if(s.workload = '', 'unknown', s.workload) AS workload,
    s.shared AS shared
FROM hoplens.requests AS r
ASOF LEFT JOIN
(
    SELECT id AS session_id, client_id, service, start, actor, workload, shared FROM hoplens.sessions
) AS s ON r.client_id = s.client_id AND r.service = s.service AND r.start >= s.start
WHERE r.kind != 'probe';

-- The mix by minute. A session counts in each minute in which it sent a request.
CREATE OR REPLACE VIEW hoplens.workload_mix
(
    `time` DateTime('UTC') COMMENT 'Start of the minute',
    `service` LowCardinality(String) COMMENT 'The service',
    `actor` String COMMENT 'user, agent or unknown',
    `workload` String COMMENT 'The label of the session',
    `sessions` UInt64 COMMENT 'Sessions that sent a request in it',
    `requests` UInt64 COMMENT 'Their requests, probes aside',
    `ingress_bytes` UInt64 COMMENT 'Size of those [bytes]',
    `egress_bytes` UInt64 COMMENT 'Size of their responses [bytes]'
)
AS SELECT
    toStartOfMinute(start) AS time,
    service,
    actor,
    workload,
    uniqExact(session_id) AS sessions,
    count() AS requests,
    sum(request_bytes) AS ingress_bytes,
    sum(response_bytes) AS egress_bytes
FROM hoplens.request_workloads
GROUP BY time, service, actor, workload;

-- Sessions by size and by ratio, in buckets that double: from `low` up to, but not including, `high`.
CREATE OR REPLACE VIEW hoplens.workload_histograms
(
    `time` DateTime('UTC') COMMENT 'The hour in which the sessions started',
    `service` LowCardinality(String) COMMENT 'The service',
    `actor` LowCardinality(String) COMMENT 'user, agent or unknown',
    `workload` LowCardinality(String) COMMENT 'The label of the session',
    `measure` String COMMENT 'session_bytes, mean_request_bytes, mean_response_bytes or ingress_ratio',
    `low` Nullable(Float64) COMMENT 'Lower bound of the bucket [bytes or ratio]',
    `high` Nullable(Float64) COMMENT 'Upper bound, which is left out [bytes or ratio]',
    `sessions` UInt64 COMMENT 'Sessions in the bucket'
)
AS SELECT
    toStartOfHour(start) AS time,
    service,
    actor,
    workload,
    pair.1 AS measure,
    if(pair.2 > 0, exp2(floor(log2(pair.2))), 0) AS low,
    2 * low AS high,
    count() AS sessions
FROM hoplens.sessions
ARRAY JOIN [
    ('session_bytes', toFloat64(ingress_bytes + egress_bytes)),
    ('mean_request_bytes', toFloat64(mean_request_bytes)),
    ('mean_response_bytes', toFloat64(mean_response_bytes)),
    ('ingress_ratio', toFloat64(ingress_ratio))
] AS pair
WHERE pair.2 IS NOT NULL
GROUP BY time, service, actor, workload, measure, low;

-- Latency and storage traffic per type and hour. Errors are left out of the waits.
CREATE OR REPLACE VIEW hoplens.workload_latency
(
    `time` DateTime('UTC') COMMENT 'Start of the hour',
    `service` LowCardinality(String) COMMENT 'The service',
    `actor` String COMMENT 'user, agent or unknown',
    `workload` String COMMENT 'The label of the session',
    `requests` UInt64 COMMENT 'Requests, probes aside',
    `wait_p50_ms` Nullable(Float32) COMMENT 'Median of wait_ms [ms]',
    `wait_p95_ms` Nullable(Float32) COMMENT '95th percentile of wait_ms [ms]',
    `ttft_p50_ms` Nullable(Float32) COMMENT 'Median of ttft_ms [ms]',
    `ttft_p95_ms` Nullable(Float32) COMMENT '95th percentile of ttft_ms [ms]',
    `ttft_p99_ms` Nullable(Float32) COMMENT '99th percentile of ttft_ms [ms]',
    `inter_chunk_p50_ms` Nullable(Float32) COMMENT 'Median of inter_chunk_mean_ms [ms]',
    `duration_p95_ms` Float32 COMMENT '95th percentile of duration_ms [ms]',
    `storage_requests` UInt64 COMMENT 'Requests that read from storage',
    `storage_read_bytes` Nullable(UInt64) COMMENT 'What they read [bytes]',
    `storage_mean_ms` Nullable(Float64) COMMENT 'Mean of storage_ms [ms]'
)
AS SELECT
    toStartOfHour(start) AS time,
    service,
    actor,
    workload,
    count() AS requests,
    quantileExact(0.5)(if(failed OR outcome = 'client_error' AS error, NULL, wait_ms)) AS wait_p50_ms,
    quantileExact(0.95)(if(error, NULL, wait_ms)) AS wait_p95_ms,
    quantileExact(0.5)(if(error, NULL, ttft_ms)) AS ttft_p50_ms,
    quantileExact(0.95)(if(error, NULL, ttft_ms)) AS ttft_p95_ms,
    quantileExact(0.99)(if(error, NULL, ttft_ms)) AS ttft_p99_ms,
    quantileExact(0.5)(inter_chunk_mean_ms) AS inter_chunk_p50_ms,
    quantileExact(0.95)(duration_ms) AS duration_p95_ms,
    countIf(storage_bytes > 0) AS storage_requests,
    sum(storage_bytes) AS storage_read_bytes,
    avg(storage_ms) AS storage_mean_ms
FROM hoplens.request_workloads
GROUP BY time, service, actor, workload;
