-- Which requests failed, how, and where?
--
-- Failures, and requests whose outcome is unknown, the commonest first. `hoplens explain` tells the story of
-- the `latest_request`. A failed attempt that a retry made good is in `replica_health`.
-- Needs: requests
-- Empty: No request failed, and every outcome is known.
WITH
    (SELECT max(start) FROM hoplens.requests_data) AS _until,
    least(_until, (SELECT time FROM hoplens.trailing_clock)) - INTERVAL 1 HOUR AS _since,
    '' AS _service,
    '' AS _node,
    '' AS _replica,
    '' AS _model,
    '' AS _tenant,
    50 AS _top
SELECT
    ifNull(outcome, 'unknown') AS result,
    status,
    service,
    model,
    replica,
    count() AS requests,
    countIf(has(estimated, 'outcome')) AS inferred,
    uniqExact(client_id) AS clients,
    min(start) AS first,
    max(start) AS last,
    toString(argMax(id, start)) AS latest_request
FROM hoplens.requests
WHERE start BETWEEN _since AND _until AND kind != 'probe' AND ifNull(failed, true)
    AND (_service = '' OR service = _service) AND (_node = '' OR node = _node)
    AND (_replica = '' OR replica = _replica) AND (_model = '' OR model = _model) AND (_tenant = '' OR tenant = _tenant)
GROUP BY result, status, service, model, replica
ORDER BY result = 'unknown', requests DESC, first
LIMIT _top
