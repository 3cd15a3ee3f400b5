-- For this slow request, how much was queue, prefill and decode?
--
-- The wire shows the hops and the decode. The queue is an estimate: the request's `queue_ms`, or without that,
-- `cluster_ms` divided as the engine's own means were in that minute. A whole answer has no such parts.
-- Needs: requests
-- Empty: No request has that id, or no stream got an answer.
WITH
    (SELECT max(start) FROM hoplens.requests_data) AS _until,
    least(_until, (SELECT time FROM hoplens.trailing_clock)) - INTERVAL 1 HOUR AS _since,
    '' AS _service,
    '' AS _node,
    '' AS _replica,
    '' AS _model,
    '' AS _tenant,
    0 AS _id, -- A request's `id`, at any time; 0 for the streams that waited longest
    10 AS _top,
    chosen AS
    (
        SELECT id, start, service, node, client_id, request_bytes, client_network_ms, upload_ms, switch_ms,
            gateway_ms, storage_ms, cluster_ms, wait_ms, ttft_ms, duration_ms, queue_ms, outcome, attempts,
            replica, model, tenant,
            toStartOfMinute(start + toIntervalMillisecond(toInt64(ifNull(wait_ms, 0)))) AS minute
        FROM hoplens.requests
        WHERE (_id != 0 AND id = _id) OR (_id = 0 AND start BETWEEN _since AND _until AND ttft_ms IS NOT NULL
            AND (_service = '' OR service = _service) AND (_node = '' OR node = _node)
            AND (_replica = '' OR replica = _replica) AND (_model = '' OR model = _model) AND (_tenant = '' OR tenant = _tenant))
        ORDER BY wait_ms DESC, id
        LIMIT _top
    ),
    engine AS
    (
        SELECT node, toStartOfMinute(time) AS minute,
            sum(queue_ms * greatest(ifNull(requests, 1), 1))
                / nullIf(sum((queue_ms + prefill_ms) * greatest(ifNull(requests, 1), 1)), 0) AS queued
        FROM hoplens.engine_samples
        WHERE (_id != 0 OR time BETWEEN _since - INTERVAL 1 MINUTE AND _until + INTERVAL 1 HOUR)
            AND queue_ms IS NOT NULL AND prefill_ms IS NOT NULL
        GROUP BY node, minute
    )
SELECT
    toString(id) AS request,
    start,
    service,
    node,
    client_id,
    request_bytes,
    round(wait_ms, 1) AS waited_ms,
    round(ifNull(client_network_ms, 0) + upload_ms + ifNull(switch_ms, 0) + ifNull(gateway_ms, 0), 1) AS path_ms,
    round(storage_ms, 1) AS storage_read_ms,
    round(cluster_ms, 1) AS in_cluster_ms,
    if(ttft_ms IS NULL, NULL, round(coalesce(chosen.queue_ms, cluster_ms * queued), 1)) AS queue_estimate_ms,
    round(cluster_ms - queue_estimate_ms, 1) AS prefill_estimate_ms,
    round(duration_ms - (ttft_ms - ifNull(client_network_ms, 0)), 1) AS decode_ms,
    outcome,
    attempts,
    replica,
    model,
    tenant
FROM chosen LEFT JOIN engine USING (node, minute)
ORDER BY waited_ms DESC, request
