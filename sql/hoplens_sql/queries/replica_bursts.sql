-- Do bursts pile onto one replica?
--
-- Moments at which one replica took far more of a service's requests than an even share: over 1.5 times as
-- many, and more than chance explains (four standard deviations). The largest excess comes first.
-- Needs: requests
-- Empty: No burst piled onto one replica, or no service has two.
WITH
    (SELECT max(start) FROM hoplens.requests_data) AS _until,
    _until - INTERVAL 1 HOUR AS _since,
    '' AS _service,
    '' AS _node,
    2 AS _step_s, -- Seconds in a moment
    8 AS _min_requests, -- The fewest requests on one replica that count as a burst
    20 AS _top,
    seen AS
    (
        SELECT service, node, toStartOfInterval(toDateTime(start), toIntervalSecond(_step_s)) AS step,
            count() AS n, sum(wait_ms) AS waited, count(wait_ms) AS answered
        FROM hoplens.requests
        WHERE start BETWEEN _since AND _until AND kind != 'probe' AND (_service = '' OR service = _service)
        GROUP BY service, node, step
    )
SELECT
    step AS time,
    service,
    argMax(node, (n, node)) AS busiest_node,
    max(n) AS its_requests,
    sum(n) AS all_requests,
    any(nodes) AS replicas,
    round(its_requests / all_requests, 2) AS its_share,
    round(argMax(waited / nullIf(answered, 0), (n, node)), 1) AS its_wait_mean_ms,
    round((sum(waited) - argMax(waited, (n, node))) / nullIf(sum(answered) - argMax(answered, (n, node)), 0), 1)
        AS others_wait_mean_ms
FROM seen INNER JOIN (SELECT service, uniqExact(node) AS nodes FROM seen GROUP BY service) AS fleet USING service
GROUP BY step, service
HAVING replicas > 1 AND its_requests >= _min_requests AND (_node = '' OR busiest_node = _node)
    AND its_requests > 1.5 * all_requests / replicas
    AND its_requests > (all_requests + 4 * sqrt(all_requests * (replicas - 1))) / replicas
ORDER BY its_requests - all_requests / replicas DESC, time, service
LIMIT _top
