-- The client's TTFT is far above the engine's. Where did the rest go?
--
-- Means over each node's streams, the largest gap first. Time inside the node that the engine does not count
-- is put down to storage reads as far as they go, and the rest to the front end: the HTTP server, the
-- tokenizer, a sidecar. The engine's mean covers all its requests, so a few milliseconds mean nothing.
-- Needs: requests, engine_samples
-- Empty: No node has both streamed requests and an engine that reports its TTFT. Node names must agree.
WITH
    (SELECT max(start) FROM hoplens.requests_data) AS _until,
    least(_until, (SELECT time FROM hoplens.trailing_clock)) - INTERVAL 1 HOUR AS _since,
    '' AS _node,
    wire AS
    (
        SELECT node, count() AS streams, avg(ttft_ms) AS ttft, avg(client_network_ms) AS network,
            avg(upload_ms) AS upload, avg(switch_ms) AS switch, avg(gateway_ms) AS gateway,
            avg(ifNull(storage_ms, 0) + cluster_ms) AS inside, avg(storage_ms) AS reading
        FROM hoplens.answered_requests
        WHERE start BETWEEN _since AND _until AND (_node = '' OR node = _node) AND ttft_ms IS NOT NULL
        GROUP BY node
    ),
    engine AS
    (
        SELECT node, avgWeighted(ttft_ms, greatest(ifNull(requests, 1), 1)) AS own
        FROM hoplens.engine_samples
        WHERE time BETWEEN _since AND _until AND ttft_ms IS NOT NULL
        GROUP BY node
    )
SELECT
    node,
    streams,
    round(ttft, 1) AS client_ttft_ms,
    round(own, 1) AS engine_ttft_ms,
    round(ttft - own, 1) AS gap_ms,
    round(network, 1) AS client_network_ms,
    round(upload, 1) AS upload_ms,
    round(switch, 1) AS switch_ms,
    round(gateway, 1) AS gateway_ms,
    if(reading IS NULL, NULL, round(least(reading, greatest(inside - own, 0)), 1)) AS storage_ms,
    round(inside - own - ifNull(storage_ms, 0), 1) AS front_end_ms,
    if(gap_ms <= 0, 'no gap', arrayReduce('argMax',
        ['client_network', 'upload', 'switch', 'gateway', 'storage', 'front_end'],
        [network, upload, switch, gateway, storage_ms, front_end_ms])) AS mostly
FROM wire INNER JOIN engine USING node
ORDER BY gap_ms DESC, node
