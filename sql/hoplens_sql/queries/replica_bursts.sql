-- Do bursts pile onto one replica?
--
-- Moments at which one replica took far more of a model's requests than an even share: over 1.5 times as
-- many, and more than chance explains (four standard deviations). The largest excess comes first.
-- Needs: requests
-- Empty: No burst piled onto one replica, or no model has two.
WITH
    (SELECT max(start) FROM hoplens.requests_data) AS _until,
    least(_until, (SELECT time FROM hoplens.trailing_clock)) - INTERVAL 1 HOUR AS _since,
    '' AS _service,
    '' AS _node,
    '' AS _replica,
    '' AS _model,
    2 AS _step_s, -- Seconds in a moment
    8 AS _min_requests, -- The fewest requests on one replica that count as a burst
    20 AS _top,
    seen AS
    (
        SELECT service, ifNull(model, '') AS served, node, coalesce(replica, node) AS place,
            toStartOfInterval(toDateTime(start), toIntervalSecond(_step_s)) AS step,
            count() AS n, sum(wait_ms) AS waited, count(wait_ms) AS answered
        FROM hoplens.answered_requests
        WHERE start BETWEEN _since AND _until AND (_service = '' OR service = _service) AND (_model = '' OR model = _model)
        GROUP BY service, served, node, place, step
    )
SELECT
    step AS time,
    service,
    argMax(node, (n, place)) AS busiest_node,
    max(n) AS its_requests,
    sum(n) AS all_requests,
    any(nodes) AS replicas,
    round(its_requests / all_requests, 2) AS its_share,
    round(argMax(waited / nullIf(answered, 0), (n, place)), 1) AS its_wait_mean_ms,
    round((sum(waited) - argMax(waited, (n, place))) / nullIf(sum(answered) - argMax(answered, (n, place)), 0), 1)
        AS others_wait_mean_ms,
    argMax(place, (n, place)) AS busiest_replica,
    nullIf(served, '') AS model
FROM seen
INNER JOIN (SELECT service, served, uniqExact(place) AS nodes FROM seen GROUP BY ALL) AS fleet USING (service, served)
GROUP BY step, service, served
HAVING replicas > 1 AND its_requests >= _min_requests AND (_node = '' OR busiest_node = _node)
    AND (_replica = '' OR busiest_replica = _replica)
    AND its_requests > 1.5 * all_requests / replicas
    AND its_requests > (all_requests + 4 * sqrt(all_requests * (replicas - 1))) / replicas
ORDER BY its_requests - all_requests / replicas DESC, time, service
LIMIT _top
