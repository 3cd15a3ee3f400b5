-- A minute is always computed whole. Its older versions may hold groups that no longer exist.
CREATE OR REPLACE VIEW hoplens.request_minutes
(
    `minute` DateTime64(9, 'UTC') COMMENT 'The minute in which the requests started',
    `service` LowCardinality(String) COMMENT 'Their service',
    `node` LowCardinality(String) COMMENT 'Their node',
    `kind` LowCardinality(String) COMMENT 'Their kind',
    `requests` UInt64 COMMENT 'How many there were',
    `errors` UInt64 COMMENT 'Those that failed',
    `request_bytes` UInt64 COMMENT 'Sum of request_bytes [bytes]',
    `response_bytes` UInt64 COMMENT 'Sum of response_bytes [bytes]',
    `ttft_p50_ms` Nullable(Float32) COMMENT 'Median of ttft_ms [ms]',
    `ttft_p95_ms` Nullable(Float32) COMMENT '95th percentile of ttft_ms [ms]',
    `ttft_p99_ms` Nullable(Float32) COMMENT '99th percentile of ttft_ms [ms]',
    `client_network_mean_ms` Nullable(Float32) COMMENT 'Mean of client_network_ms where it is known [ms]',
    `upload_mean_ms` Nullable(Float32) COMMENT 'Mean of upload_ms [ms]',
    `switch_mean_ms` Nullable(Float32) COMMENT 'Mean of switch_ms where it is known [ms]',
    `gateway_mean_ms` Nullable(Float32) COMMENT 'Mean of gateway_ms where it is known [ms]',
    `storage_mean_ms` Nullable(Float32) COMMENT 'Mean of storage_ms where it is known [ms]',
    `cluster_mean_ms` Nullable(Float32) COMMENT 'Mean of cluster_ms where it is known [ms]',
    `wait_mean_ms` Nullable(Float32) COMMENT 'Mean of wait_ms where it is known [ms]',
    `unknown` Nullable(UInt64) COMMENT 'Those whose outcome is unknown',
    `replica` Nullable(String) COMMENT 'Their replica',
    `model` Nullable(String) COMMENT 'Their model',
    `tenant` Nullable(String) COMMENT 'Their tenant'
)
AS SELECT minute, service, node, kind, requests, errors, request_bytes, response_bytes,
    COLUMNS('^ttft_p'), COLUMNS('_mean_ms$'), unknown,
    nullIf(toString(replica), '') AS replica, nullIf(toString(model), '') AS model, nullIf(toString(tenant), '') AS tenant
FROM hoplens.request_minutes_data FINAL
WHERE (minute, version) IN (SELECT minute, max(version) FROM hoplens.request_minutes_data GROUP BY minute)
COMMENT 'One minute of requests that are alike in all their names. Times are those of answered requests.';
