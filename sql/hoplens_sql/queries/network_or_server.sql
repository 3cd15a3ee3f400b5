-- Is it the network or the server?
--
-- `usual` is where most of the wait goes for requests up to the median. `slow` is where the slowest ones lose
-- most against those, and the `extra` columns say how much. The network is the client's round trip, the upload
-- and the switch. With only one tap, whatever lies beyond it counts as the server, and the verdict says so.
-- Needs: requests
-- Empty: No request got an answer.
WITH
    (SELECT max(start) FROM hoplens.requests_data) AS _until,
    least(_until, (SELECT time FROM hoplens.trailing_clock)) - INTERVAL 1 HOUR AS _since,
    '' AS _service,
    '' AS _node,
    '' AS _replica,
    '' AS _model,
    '' AS _tenant,
    answered AS
    (
        SELECT service, node, ifNull(replica, '') AS endpoint, kind, wait_ms, gateway_ms, storage_ms, cluster_ms, length(taps) AS seen,
            ifNull(client_network_ms, 0) + upload_ms + ifNull(switch_ms, 0) AS network_ms
        FROM hoplens.answered_requests
        WHERE start BETWEEN _since AND _until
            AND (_service = '' OR service = _service) AND (_node = '' OR node = _node)
            AND (_replica = '' OR replica = _replica) AND (_model = '' OR model = _model) AND (_tenant = '' OR tenant = _tenant)
    ),
    bounds AS
    (
        SELECT service, node, endpoint, kind, quantileExactLow(0.5)(wait_ms) AS p50, quantileExact(0.95)(wait_ms) AS p95
        FROM answered GROUP BY ALL
    ),
    parts AS
    (
        SELECT service, node, endpoint, kind, count() AS requests, any(p50) AS wait_p50, any(p95) AS wait_p95,
            ['network', 'gateway', 'storage', if(avg(seen > 1) > 0.5, 'server', 'server or beyond the tap')] AS names,
            avgForEachIf([network_ms, ifNull(gateway_ms, 0), ifNull(storage_ms, 0), ifNull(cluster_ms, 0)] AS hops,
                assumeNotNull(wait_ms <= p50)) AS low,
            arrayMap((a, b) -> a - b, avgForEachIf(hops, assumeNotNull(wait_ms >= p95)), low) AS extra,
            count(gateway_ms) > 0 AS has_gateway, count(storage_ms) > 0 AS has_storage
        FROM answered INNER JOIN bounds USING (service, node, endpoint, kind)
        GROUP BY service, node, endpoint, kind
    )
SELECT
    service,
    node,
    kind,
    requests,
    round(wait_p50, 1) AS wait_p50_ms,
    round(wait_p95, 1) AS wait_p95_ms,
    names[indexOf(low, arrayMax(low))] AS usual,
    multiIf(requests < 10, 'too few requests', arraySum(extra) < 0.2 * wait_p50, 'none are slow',
        names[indexOf(extra, arrayMax(extra))]) AS slow,
    round(extra[1], 1) AS extra_network_ms,
    if(has_gateway, round(extra[2], 1), NULL) AS extra_gateway_ms,
    if(has_storage, round(extra[3], 1), NULL) AS extra_storage_ms,
    round(extra[4], 1) AS extra_server_ms,
    nullIf(endpoint, '') AS replica
FROM parts
ORDER BY kind, wait_p95_ms DESC, service, node, replica
