-- What has gone wrong, and what should be done?
--
-- Incidents that were open at some time in the range: those still open first, then the latest.
-- `hoplens explain` gives one's evidence. An incident that names no model or tenant shows for each of them.
-- Needs: incidents or requests or gpu_samples or host_samples
-- Empty: No incident was open.
WITH
    greatest((SELECT max(start) FROM hoplens.requests_data), (SELECT max(time) FROM hoplens.host_samples_data), (SELECT max(time) FROM hoplens.incidents_data)) AS _until,
    least(_until, (SELECT time FROM hoplens.trailing_clock)) - INTERVAL 1 HOUR AS _since,
    '' AS _service,
    '' AS _node,
    '' AS _replica,
    '' AS _model,
    '' AS _tenant,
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
    next_step,
    replicas,
    model,
    tenant,
    acknowledged_by,
    silenced_until
FROM hoplens.incidents
WHERE start <= _until AND (end IS NULL OR end >= _since)
    AND (_service = '' OR service = _service) AND (_node = '' OR has(nodes, _node))
    AND (_replica = '' OR has(replicas, _replica)) AND (_model = '' OR ifNull(model, _model) = _model)
    AND (_tenant = '' OR ifNull(tenant, _tenant) = _tenant)
ORDER BY end IS NULL DESC, start DESC, id
LIMIT _top
