-- Is the front end saturated rather than the GPUs?
--
-- Each node's minutes with the longest wait inside it. `front_end_ms` is the part that neither the engine's
-- TTFT nor storage reads explain. The verdict names the part that takes over half, else the engine. High
-- `cpu_pressure` says that the whole machine lacks CPU; one saturated process does not show in it.
-- Needs: requests, engine_samples
-- Empty: No node served a stream.
WITH
    (SELECT max(start) FROM hoplens.requests_data) AS _until,
    least(_until, (SELECT time FROM hoplens.trailing_clock)) - INTERVAL 1 HOUR AS _since,
    '' AS _node,
    30 AS _top,
    wire AS
    (
        SELECT node, toStartOfMinute(start) AS minute, count() AS streams,
            avg(ifNull(storage_ms, 0) + cluster_ms) AS inside, avg(cluster_ms) AS cluster,
            avg(cpu_busy) AS busy, avg(cpu_pressure) AS pressure, avg(gpu_utilization) AS gpu
        FROM hoplens.answered_requests
        WHERE start BETWEEN _since AND _until AND (_node = '' OR node = _node) AND ttft_ms IS NOT NULL
        GROUP BY node, minute
    ),
    engine AS
    (
        SELECT node, toStartOfMinute(time) AS minute,
            avgWeighted(ttft_ms, greatest(ifNull(requests, 1), 1) AS weight) AS own,
            avgWeighted(queue_ms, weight) AS queued
        FROM hoplens.engine_samples
        WHERE time BETWEEN _since AND _until + INTERVAL 1 MINUTE
        GROUP BY node, minute
    )
SELECT
    node,
    minute,
    streams,
    round(inside, 1) AS inside_node_ms,
    if(own IS NULL, NULL, round(greatest(cluster - own, 0), 1)) AS front_end_ms,
    round(queued, 1) AS engine_queue_ms,
    round(busy, 2) AS cpu_busy,
    round(pressure, 2) AS cpu_pressure,
    round(gpu, 2) AS gpu_utilization,
    multiIf(own IS NULL, 'unknown', streams < 5, 'too few streams', front_end_ms > inside / 2, 'front end',
        queued > inside / 2, 'engine queue', cluster < inside / 2, 'storage', 'engine') AS verdict
FROM wire LEFT JOIN engine USING (node, minute)
ORDER BY streams < 5, inside_node_ms DESC, node, minute
LIMIT 3 BY node
LIMIT _top
