-- Has a replica stopped producing tokens while its health checks pass?
--
-- Spans in which an engine held requests and made no token, or in which two or more attempts began on a replica
-- and all of them starved. An attempt is stored when it ends, so `recent_incidents` shows a hang sooner.
-- Needs: requests or engine_samples
-- Empty: No replica stalled.
WITH
    greatest((SELECT max(start) FROM hoplens.requests_data), (SELECT max(time) FROM hoplens.engine_samples_data)) AS _until,
    least(_until, (SELECT time FROM hoplens.trailing_clock)) - INTERVAL 1 HOUR AS _since,
    '' AS _node,
    20 AS _stall_s, -- Seconds without output that count as a stall
    50 AS _top,
    tries AS
    (
        SELECT start, node, replica, kind, outcome, wait_ms, duration_ms, chunks, inter_chunk_mean_ms
        FROM hoplens.attempts WHERE start BETWEEN _since AND _until
        UNION ALL
        -- Health checks, and requests from before attempts were stored.
        SELECT start, node, replica, kind, outcome, wait_ms, duration_ms, chunks, inter_chunk_mean_ms
        FROM hoplens.requests
        WHERE start BETWEEN _since AND _until AND (kind = 'probe' OR toStartOfMinute(start) NOT IN
            (SELECT toStartOfMinute(start) FROM hoplens.attempts_data WHERE start BETWEEN _since AND _until))
    ),
    steps AS
    (
        SELECT node, step, sum(starved) AS starved_here, sum(passed) AS passed_here, sum(probes - passed) AS failed_here,
            max(held) AS held_here, max(silent) AS silent_here, countIf(began >= 2 AND starved = began) AS stalled,
            groupArrayIf(replica, began >= 2 AND starved = began) AS replicas_here
        FROM
        (
            SELECT node, replica, toStartOfInterval(toDateTime(start), toIntervalSecond(_stall_s)) AS step,
                countIf(kind != 'probe') AS began, countIf(kind = 'probe') AS probes,
                countIf(kind != 'probe' AND ifNull(outcome = 'timeout' OR 1000 * _stall_s <= multiIf(
                    wait_ms IS NULL, duration_ms,
                    outcome = 'cut_off', duration_ms - ifNull(chunks * inter_chunk_mean_ms, 0),
                    kind = 'stream', wait_ms, 0), false)) AS starved,
                countIf(kind = 'probe' AND wait_ms IS NOT NULL AND ifNull(outcome, 'ok') IN ('ok', 'unknown')) AS passed,
                NULL AS held, 0 AS silent
            FROM tries
            GROUP BY node, replica, step
            UNION ALL
            SELECT node, NULL, toStartOfInterval(toDateTime(time), toIntervalSecond(_stall_s)) AS step, 0, 0, 0, 0,
                max(running + ifNull(waiting, 0)),
                ifNull(min(running + ifNull(waiting, 0)) > 0 AND max(output_tokens) = 0
                    AND sum(interval_s) >= _stall_s / 2, 0)
            FROM hoplens.engine_samples
            WHERE time BETWEEN _since AND _until
            GROUP BY node, instance, model, step
        ) AS signs
        WHERE _node = '' OR node = _node
        GROUP BY node, step
        HAVING silent_here OR stalled
    )
SELECT
    node,
    min(step) AS since,
    max(step) + _stall_s AS until,
    sum(starved_here) AS starved_requests,
    max(held_here) AS held_by_engine,
    toBool(max(silent_here)) AS engine_made_no_token,
    sum(passed_here) AS probes_passed,
    sum(failed_here) AS probes_failed,
    arraySort(groupUniqArrayArray(replicas_here)) AS replicas
FROM (SELECT *, step - _stall_s * row_number() OVER (PARTITION BY node ORDER BY step) AS span FROM steps) AS spans
GROUP BY node, span
ORDER BY until DESC, node
LIMIT _top
