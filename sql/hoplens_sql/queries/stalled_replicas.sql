-- Has a replica stopped producing tokens while its health checks pass?
--
-- Spans in which an engine held requests and made no token, or in which two or more requests began on a node
-- and all of them starved. A request is stored when it ends, so the engine's metrics show a stall sooner.
-- Needs: requests or engine_samples
-- Empty: No replica stalled.
WITH
    greatest((SELECT max(start) FROM hoplens.requests_data), (SELECT max(time) FROM hoplens.engine_samples_data)) AS _until,
    _until - INTERVAL 1 HOUR AS _since,
    '' AS _node,
    20 AS _stall_s, -- Seconds without output that count as a stall
    50 AS _top,
    steps AS
    (
        SELECT node, toStartOfInterval(toDateTime(at), toIntervalSecond(_stall_s)) AS step,
            sum(began) AS began_here, sum(starved) AS starved_here, sum(passed) AS passed_here,
            sum(failed) AS failed_here, max(held) AS held_here, max(silent) AS silent_here
        FROM
        (
            SELECT node, start AS at, kind != 'probe' AS began,
                began AND (ending IN ('unanswered', 'stalled')
                    OR ifNull(ttft_ms, if(wait_ms IS NULL, duration_ms, 0)) >= 1000 * _stall_s) AS starved,
                NOT began AND wait_ms IS NOT NULL AND ifNull(status, 200) < 400 AS passed,
                NOT began AND NOT passed AS failed, NULL AS held, 0 AS silent
            FROM hoplens.requests
            WHERE start BETWEEN _since AND _until AND (_node = '' OR node = _node)
            UNION ALL
            SELECT node, toStartOfInterval(toDateTime(time), toIntervalSecond(_stall_s)) AS at, 0, 0, 0, 0,
                max(running + ifNull(waiting, 0)),
                ifNull(min(running + ifNull(waiting, 0)) > 0 AND max(output_tokens) = 0
                    AND sum(interval_s) >= _stall_s / 2, 0)
            FROM hoplens.engine_samples
            WHERE time BETWEEN _since AND _until AND (_node = '' OR node = _node)
            GROUP BY node, instance, model, at
        )
        GROUP BY node, step
        HAVING silent_here OR (began_here >= 2 AND starved_here = began_here)
    )
SELECT
    node,
    min(step) AS since,
    max(step) + _stall_s AS until,
    sum(starved_here) AS starved_requests,
    max(held_here) AS held_by_engine,
    toBool(max(silent_here)) AS engine_made_no_token,
    sum(passed_here) AS probes_passed,
    sum(failed_here) AS probes_failed
FROM (SELECT *, step - _stall_s * row_number() OVER (PARTITION BY node ORDER BY step) AS span FROM steps)
GROUP BY node, span
ORDER BY until DESC, node
LIMIT _top
