-- Are we generating for clients that have left?
--
-- For each node on which clients left: the mean number of requests that its engines held, against the mean
-- number open on the wire. `orphans` is the difference. It also holds traffic that no tap sees.
-- Needs: requests
-- Empty: No client left before its answer ended.
WITH
    (SELECT max(start) FROM hoplens.requests_data) AS _until,
    least(_until, (SELECT time FROM hoplens.trailing_clock)) - INTERVAL 1 HOUR AS _since,
    '' AS _node,
    engines AS
    (
        SELECT node, toNullable(min(first)) AS first_sample, toNullable(max(last)) AS last_sample, sum(mean) AS held
        FROM
        (
            SELECT node, min(time) AS first, max(time) AS last, avg(running + ifNull(waiting, 0)) AS mean
            FROM hoplens.engine_samples
            WHERE time BETWEEN _since AND _until AND running IS NOT NULL
            GROUP BY node, engine, instance, model
        ) AS each_engine
        GROUP BY node
    )
SELECT
    node,
    count() AS requests,
    countIf(outcome = 'client_left') AS clients_left,
    countIf(outcome = 'client_left' AND wait_ms IS NULL) AS left_before_content,
    round(any(held), 2) AS held_by_engine,
    round(sum(greatest(dateDiff('ms', greatest(start, first_sample), least(end, last_sample)), 0))
        / nullIf(any(dateDiff('ms', first_sample, last_sample)), 0), 2) AS open_on_wire,
    round(held_by_engine - open_on_wire, 2) AS orphans,
    multiIf(orphans IS NULL, 'unknown', orphans >= greatest(1, 0.2 * held_by_engine), 'likely', 'no sign') AS verdict
FROM hoplens.requests LEFT JOIN engines USING node
WHERE start BETWEEN _since AND _until AND kind != 'probe' AND (_node = '' OR node = _node)
GROUP BY node
HAVING clients_left > 0
ORDER BY orphans DESC, clients_left DESC, node
