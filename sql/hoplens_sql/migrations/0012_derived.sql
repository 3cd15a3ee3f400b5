-- From here on these columns may hold a mark in place of a value that follows from the row: see derived.py.
-- Rows that were stored before keep their values. An earlier release, whose views would show the marks, refuses
-- a database with this step.
ALTER TABLE hoplens.requests_data
    COMMENT COLUMN `client_id` 'May hold a mark: read it through the view',
    COMMENT COLUMN `ttft_ms` 'May hold a mark: read it through the view',
    COMMENT COLUMN `duration_ms` 'May hold a mark: read it through the view';

ALTER TABLE hoplens.connections_data
    COMMENT COLUMN `payload_bytes` 'May hold a mark: read it through the view',
    COMMENT COLUMN `rtt_ms` 'May hold a mark: read it through the view';

ALTER TABLE hoplens.storage_ops_data
    COMMENT COLUMN `time` 'May hold a mark: read it through the view',
    COMMENT COLUMN `latency_ms` 'May hold a mark: read it through the view';

ALTER TABLE hoplens.sessions_data
    COMMENT COLUMN `client_id` 'May hold a mark: read it through the view',
    COMMENT COLUMN `duration_s` 'May hold a mark: read it through the view',
    COMMENT COLUMN `mean_request_bytes` 'May hold a mark: read it through the view',
    COMMENT COLUMN `mean_response_bytes` 'May hold a mark: read it through the view';
