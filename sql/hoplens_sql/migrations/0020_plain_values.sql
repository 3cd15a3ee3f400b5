-- Where a value followed from the rest of its row, these columns held a mark in its place. Put the values back.
ALTER TABLE hoplens.requests_data UPDATE
    `client_id` = if(`client_id` = '', `client_ip`, `client_id`),
    `ttft_ms` = if(`ttft_ms` = -inf, `wait_ms`, `ttft_ms`),
    `duration_ms` = if(`duration_ms` = -inf, (toUnixTimestamp64Nano(`end`) - toUnixTimestamp64Nano(`start`)) / 1000000, `duration_ms`)
WHERE `client_id` = '' OR `ttft_ms` = -inf OR `duration_ms` = -inf
SETTINGS mutations_sync = 1;

ALTER TABLE hoplens.requests_data
    COMMENT COLUMN `client_id` '',
    COMMENT COLUMN `ttft_ms` '',
    COMMENT COLUMN `duration_ms` '';

ALTER TABLE hoplens.connections_data UPDATE
    `payload_bytes` = if(`payload_bytes` = 18446744073709551615, `client_bytes` + `server_bytes`, `payload_bytes`),
    `rtt_ms` = if(`rtt_ms` = -inf, `client_rtt_ms` + `server_rtt_ms`, `rtt_ms`)
WHERE `payload_bytes` = 18446744073709551615 OR `rtt_ms` = -inf
SETTINGS mutations_sync = 1;

ALTER TABLE hoplens.connections_data
    COMMENT COLUMN `payload_bytes` '',
    COMMENT COLUMN `rtt_ms` '';

ALTER TABLE hoplens.storage_ops_data UPDATE
    `time` = if(`time` = toDateTime64(0, 9, 'UTC'), `end`, `time`),
    `latency_ms` = if(`latency_ms` = -inf, (toUnixTimestamp64Nano(`end`) - toUnixTimestamp64Nano(`start`)) / 1000000, `latency_ms`)
WHERE `time` = toDateTime64(0, 9, 'UTC') OR `latency_ms` = -inf
SETTINGS mutations_sync = 1;

ALTER TABLE hoplens.storage_ops_data
    COMMENT COLUMN `time` '',
    COMMENT COLUMN `latency_ms` '';

ALTER TABLE hoplens.sessions_data UPDATE
    `client_id` = if(`client_id` = '', `client_ip`, `client_id`),
    `duration_s` = if(`duration_s` = -inf, (toUnixTimestamp64Nano(`end`) - toUnixTimestamp64Nano(`start`)) / 1000000000, `duration_s`),
    `mean_request_bytes` = if(`mean_request_bytes` = -inf, `ingress_bytes` / `requests`, `mean_request_bytes`),
    `mean_response_bytes` = if(`mean_response_bytes` = -inf, `egress_bytes` / `requests`, `mean_response_bytes`)
WHERE `client_id` = '' OR `duration_s` = -inf OR `mean_request_bytes` = -inf OR `mean_response_bytes` = -inf
SETTINGS mutations_sync = 1;

ALTER TABLE hoplens.sessions_data
    COMMENT COLUMN `client_id` '',
    COMMENT COLUMN `duration_s` '',
    COMMENT COLUMN `mean_request_bytes` '',
    COMMENT COLUMN `mean_response_bytes` '';
