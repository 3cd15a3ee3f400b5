-- What changed: deploys, restarts, scaling, and what people did about incidents?
--
-- The latest first. Pods come from discovery, and the rest from `hoplens incident`.
-- Needs: pod_events or incident_controls
-- Empty: Nothing changed.
WITH
    greatest((SELECT max(start) FROM hoplens.requests_data), (SELECT max(time) FROM hoplens.pod_events_data), (SELECT max(time) FROM hoplens.incident_controls_data)) AS _until,
    least(_until, (SELECT time FROM hoplens.trailing_clock)) - INTERVAL 1 HOUR AS _since,
    '' AS _service,
    '' AS _node,
    '' AS _replica,
    '' AS _model,
    50 AS _top
SELECT * FROM
(
    SELECT time, toString(event) AS change, replica, node, model, service, version, detail
    FROM hoplens.pod_events WHERE event NOT IN ('ready', 'terminating', 'ended')
    UNION ALL
    SELECT time, action, replica, node, model, service, NULL,
        concat(ifNull('incident ' || toString(incident_id) || ', ', ''), 'by ', who,
            ifNull(' until ' || toString(toDateTime(until, 'UTC')), ''), ': ', why)
    FROM hoplens.incident_controls
) AS changes
WHERE time BETWEEN _since AND _until AND (_service = '' OR service = _service) AND (_node = '' OR node = _node)
    AND (_replica = '' OR replica = _replica) AND (_model = '' OR model = _model)
ORDER BY time DESC, change, replica
LIMIT _top
