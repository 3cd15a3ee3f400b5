-- Is a slow start caused by reading weights over the network?
--
-- For the latest jobs and pods: the time until they next answered a request, and what their node read meanwhile.
-- A job that is not known as a replica is judged by its node's answers. `share_reading` is the part of that time in
-- which the node read 10 MB/s or more from network storage.
-- Needs: jobs
-- Empty: No job or pod started.
WITH
    greatest((SELECT max(start) FROM hoplens.requests_data), (SELECT max(time) FROM hoplens.storage_samples_data), (SELECT max(start) FROM hoplens.jobs_data)) AS _until,
    least(_until, (SELECT time FROM hoplens.trailing_clock)) - INTERVAL 1 HOUR AS _since,
    '' AS _node,
    30 AS _slow_s, -- Seconds from which a start counts as slow
    50 AS _top,
    started AS
    (
        SELECT node, id, name, start, end,
            if(id IN (SELECT name FROM hoplens.endpoints WHERE role = 'engine'), toString(id), toString(node)) AS place
        FROM hoplens.jobs
        WHERE start BETWEEN _since AND _until AND (_node = '' OR node = _node)
        ORDER BY start DESC, node, id LIMIT _top
    ),
    starts AS
    (
        SELECT started.node AS node, id, name, started.start AS began, served,
            least(ifNull(served, _until), ifNull(end, _until)) AS ready
        FROM started
        ASOF LEFT JOIN
        (
            SELECT arrayJoin([toString(node), ifNull(toString(replica), '')]) AS place, start, toNullable(start) AS served
            FROM hoplens.answered_requests
            WHERE start BETWEEN _since AND _until
        ) AS answers ON started.place = answers.place AND started.start <= answers.start
    ),
    reads AS
    (
        SELECT node, toNullable(time) AS at, if(kind IN ('nfs', 'nvme-of'), 'mount', 'local') AS way,
            toFloat64(sum(read_bytes_per_s * interval_s)) AS size, toFloat64(max(interval_s)) AS seconds
        FROM hoplens.storage_samples
        WHERE time BETWEEN _since AND _until AND kind != 'stacked' AND node IN (SELECT node FROM started)
        GROUP BY node, at, way
        UNION ALL
        SELECT node, toStartOfSecond(start) + toIntervalSecond(arrayJoin(range(spread))) AS at, 'wire',
            sum(bytes / (toUInt32(least(ceil(ifNull(latency_ms, 0) / 1000 + 1e-6), 3600)) AS spread)), 1
        FROM hoplens.storage_ops
        WHERE start BETWEEN _since AND _until AND operation = 'read' AND NOT kv_cache AND node IN (SELECT node FROM started)
        GROUP BY node, at
    )
SELECT
    node,
    id AS job,
    name,
    began AS start,
    round(dateDiff('ms', began, ready) / 1000, 1) AS startup_s,
    toBool(ifNull(served = ready, 0)) AS served_since,
    toUInt64(greatest(sumIf(size, way = 'mount' AND during), sumIf(size, way = 'wire' AND during))) AS network_bytes,
    toUInt64(sumIf(size, way = 'local' AND (at BETWEEN began AND ready AS during))) AS local_bytes,
    round(network_bytes / nullIf(startup_s, 0)) AS network_bytes_per_s,
    round(ifNull(greatest(sumIf(seconds, way = 'mount' AND during AND size >= 1e7 * seconds),
        sumIf(seconds, way = 'wire' AND during AND size >= 1e7)), 0) / nullIf(startup_s, 0), 2) AS share_reading,
    multiIf(startup_s < _slow_s, 'not slow', network_bytes IS NULL AND local_bytes IS NULL, 'unknown',
        share_reading >= 0.5, 'network reads', 'something else') AS verdict
FROM starts LEFT JOIN reads USING node
GROUP BY node, id, name, began, ready, served
ORDER BY startup_s DESC, node, job
