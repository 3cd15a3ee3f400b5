-- The condition is terms.ANSWERED, for queries that run as they stand.
CREATE OR REPLACE VIEW hoplens.answered_requests (/* the columns of requests */)
AS SELECT * FROM hoplens.requests
WHERE kind != 'probe' AND (isNotNull(wait_ms) AND NOT ifNull(failed, false) AND ifNull(outcome, '') != 'client_error')
COMMENT 'The requests whose times count as latency: those that got content, less errors and probes.';
