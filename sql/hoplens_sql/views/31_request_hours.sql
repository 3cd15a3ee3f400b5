-- The view of sketches that this reads is made in sketches.py.
CREATE OR REPLACE VIEW hoplens.request_hours
(
    `hour` DateTime64(9, 'UTC') COMMENT 'The hour in which the requests started',
    `service` LowCardinality(String) COMMENT 'Their service',
    `node` LowCardinality(String) COMMENT 'Their node',
    `kind` LowCardinality(String) COMMENT 'Their kind',
    `requests` UInt64 COMMENT 'How many there were',
    `errors` UInt64 COMMENT 'Those that got a 5xx, a 429 or a gRPC error, stalled, went unanswered or were cut off',
    `request_bytes` UInt64 COMMENT 'Sum of request_bytes [bytes]',
    `response_bytes` UInt64 COMMENT 'Sum of response_bytes [bytes]',
    `wait_p50_ms` Nullable(Float32) COMMENT 'Median of wait_ms, which is the TTFT of streams [ms]',
    `wait_p95_ms` Nullable(Float32) COMMENT '95th percentile of wait_ms [ms]',
    `wait_p99_ms` Nullable(Float32) COMMENT '99th percentile of wait_ms [ms]',
    `wait_max_ms` Nullable(Float32) COMMENT 'The longest wait [ms]'
)
AS SELECT hour, service, node, kind, sum(requests) AS requests, sum(errors) AS errors,
    sum(request_bytes) AS request_bytes, sum(response_bytes) AS response_bytes,
    ifNotFinite(quantileBFloat16Merge(0.5)(wait_sketch), NULL) AS wait_p50_ms,
    ifNotFinite(quantileBFloat16Merge(0.95)(wait_sketch), NULL) AS wait_p95_ms,
    ifNotFinite(quantileBFloat16Merge(0.99)(wait_sketch), NULL) AS wait_p99_ms,
    max(wait_max_ms) AS wait_max_ms
FROM hoplens.request_hour_sketches
GROUP BY hour, service, node, kind
COMMENT 'The requests of one kind that one node served for one service in one hour.';
