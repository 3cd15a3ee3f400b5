-- Why does TTFT jump as load rises?
--
-- Streams by the rate of requests on their replica at the time, in bands that double. Find the row where TTFT
-- jumps, and see what jumps with it: a hop, the engine's queue, or the KV cache.
-- Needs: requests
-- Empty: No stream got an answer.
WITH
    (SELECT max(start) FROM hoplens.requests_data) AS _until,
    least(_until, (SELECT time FROM hoplens.trailing_clock)) - INTERVAL 1 HOUR AS _since,
    '' AS _service,
    '' AS _node,
    '' AS _replica,
    '' AS _model,
    '' AS _tenant,
    10 AS _step_s, -- Seconds over which the rate is taken
    seen AS
    (
        SELECT service, replica, model, tenant, coalesce(replica, node) AS place,
            if(failed OR outcome = 'client_error', NULL, requests.ttft_ms) AS ttft_ms, client_network_ms, upload_ms, switch_ms, gateway_ms, storage_ms,
            cluster_ms, queue_ms, engine_waiting, kv_cache_usage, gpu_utilization,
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
    round(avg(gpu_utilization), 2) AS gpu,
    round(avg(queue_ms), 1) AS queue_mean_ms,
    model
FROM seen INNER JOIN (SELECT place, step, count() AS began FROM seen GROUP BY ALL) AS load USING (place, step)
WHERE ttft_ms IS NOT NULL AND (_service = '' OR service = _service)
    AND (_replica = '' OR replica = _replica) AND (_model = '' OR model = _model) AND (_tenant = '' OR tenant = _tenant)
GROUP BY service, model, from_requests_per_s
ORDER BY service, model, from_requests_per_s
