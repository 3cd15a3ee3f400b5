-- Why does TTFT jump as load rises?
--
-- Streams by the rate of requests on their node at the time, in bands that double. Find the row where TTFT
-- jumps, and see what jumps with it: a hop, the engine's queue, or the KV cache.
-- Needs: requests
-- Empty: No stream got an answer.
WITH
    (SELECT max(start) FROM hoplens.requests_data) AS _until,
    _until - INTERVAL 1 HOUR AS _since,
    '' AS _service,
    '' AS _node,
    10 AS _step_s, -- Seconds over which the rate is taken
    seen AS
    (
        SELECT service, node, ttft_ms, client_network_ms, upload_ms, switch_ms, gateway_ms, storage_ms,
            cluster_ms, engine_waiting, kv_cache_usage, gpu_utilization,
            toStartOfInterval(toDateTime(start), toIntervalSecond(_step_s)) AS step
        FROM hoplens.requests
        WHERE start BETWEEN _since AND _until AND kind != 'probe' AND (_node = '' OR node = _node)
    )
SELECT
    service,
    exp2(floor(log2(began / _step_s))) AS from_requests_per_s,
    count() AS streams,
    round(quantileExact(0.5)(ttft_ms), 1) AS ttft_p50_ms,
    round(quantileExact(0.95)(ttft_ms), 1) AS ttft_p95_ms,
    round(avg(ifNull(client_network_ms, 0) + upload_ms + ifNull(switch_ms, 0)), 1) AS network_mean_ms,
    round(avg(gateway_ms), 1) AS gateway_mean_ms,
    round(avg(storage_ms), 1) AS storage_mean_ms,
    round(avg(cluster_ms), 1) AS cluster_mean_ms,
    round(avg(engine_waiting), 1) AS engine_queue,
    round(avg(kv_cache_usage), 2) AS kv_cache,
    round(avg(gpu_utilization), 2) AS gpu
FROM seen INNER JOIN (SELECT node, step, count() AS began FROM seen GROUP BY ALL) AS load USING (node, step)
WHERE ttft_ms IS NOT NULL AND (_service = '' OR service = _service)
GROUP BY service, from_requests_per_s
ORDER BY service, from_requests_per_s
