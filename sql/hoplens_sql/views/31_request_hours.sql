-- The view of sketches that this reads is made in sketches.py.
CREATE OR REPLACE VIEW hoplens.request_hours
(
    `hour` DateTime64(9, 'UTC') COMMENT 'The hour in which the requests started',
    `service` LowCardinality(String) COMMENT 'Their service',
    `node` LowCardinality(String) COMMENT 'Their node',
    `kind` LowCardinality(String) COMMENT 'Their kind',
    `requests` UInt64 COMMENT 'How many there were',
    `errors` UInt64 COMMENT 'Those that failed',
    `request_bytes` UInt64 COMMENT 'Sum of request_bytes [bytes]',
    `response_bytes` UInt64 COMMENT 'Sum of response_bytes [bytes]',
    `wait_p50_ms` Nullable(Float32) COMMENT 'Median of wait_ms, which is the TTFT of streams [ms]',
    `wait_p95_ms` Nullable(Float32) COMMENT '95th percentile of wait_ms [ms]',
    `wait_p99_ms` Nullable(Float32) COMMENT '99th percentile of wait_ms [ms]',
    `wait_max_ms` Nullable(Float32) COMMENT 'The longest wait [ms]',
    `unknown` Nullable(UInt64) COMMENT 'Those whose outcome is unknown',
    `replica` Nullable(String) COMMENT 'Their replica',
    `model` Nullable(String) COMMENT 'Their model',
    `tenant` Nullable(String) COMMENT 'Their tenant'
)
AS SELECT hour, service, node, kind, sum(requests) AS requests, sum(errors) AS errors,
    sum(request_bytes) AS request_bytes, sum(response_bytes) AS response_bytes,
    ifNotFinite(quantileBFloat16Merge(0.5)(wait_sketch), NULL) AS wait_p50_ms,
    ifNotFinite(quantileBFloat16Merge(0.95)(wait_sketch), NULL) AS wait_p95_ms,
    ifNotFinite(quantileBFloat16Merge(0.99)(wait_sketch), NULL) AS wait_p99_ms,
    max(wait_max_ms) AS wait_max_ms, sum(unknown) AS unknown, replica, model, tenant
FROM hoplens.request_hour_sketches
GROUP BY hour, service, node, kind, replica, model, tenant
COMMENT 'One hour of requests that are alike in all their names. Times are those of answered requests.';
