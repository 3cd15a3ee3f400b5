-- What has gone wrong, and what should be done?
--
-- Incidents that were open at some time in the range: those still open first, then the latest.
-- `hoplens explain` gives one's evidence.
-- Needs: incidents or requests or gpu_samples or host_samples
-- Empty: No incident was open.
WITH
    greatest((SELECT max(start) FROM hoplens.requests_data), (SELECT max(time) FROM hoplens.host_samples_data), (SELECT max(time) FROM hoplens.incidents_data)) AS _until,
    _until - INTERVAL 1 HOUR AS _since,
    '' AS _service,
    '' AS _node,
    20 AS _top
SELECT
    toString(id) AS incident,
    start,
    end,
    scope,
    hop,
    cause,
    service,
    nodes,
    affected_requests,
    summary,
    next_step
FROM hoplens.incidents
WHERE start <= _until AND (end IS NULL OR end >= _since)
    AND (_service = '' OR service = _service) AND (_node = '' OR has(nodes, _node))
ORDER BY end IS NULL DESC, start DESC, id
LIMIT _top
