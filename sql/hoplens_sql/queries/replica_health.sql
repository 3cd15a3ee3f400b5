-- How does each replica do beside its peers?
--
-- From attempts, so a failure counts against its replica even if a retry saved the request. Peers serve the same
-- model. `own_p50_ms` is a stream's wait less its estimated time in the queue, and `times_peers` is that over the
-- median of the model's replicas. It does not allow for prompt sizes or unlike GPUs, as incidents do.
-- Needs: attempts
-- Empty: No attempt has a replica with those names.
WITH
    (SELECT max(start) FROM hoplens.requests_data) AS _until,
    least(_until, (SELECT time FROM hoplens.trailing_clock)) - INTERVAL 1 HOUR AS _since,
    '' AS _service,
    '' AS _node,
    '' AS _replica,
    '' AS _model,
    '' AS _tenant,
    100 AS _top,
    totals AS
    (
        SELECT any(service) AS called, replica AS endpoint, any(node) AS machine, topK(1)(model)[1] AS served,
            argMax(version, start) AS revision, count() AS n, countIf(ifNull(failed, false)) AS n_failed,
            countIf(isNull(failed)) AS n_unknown,
            quantileExactIf(0.5)(wait_ms, kind = 'stream' AND NOT ifNull(failed, false)
                AND ifNull(outcome, '') != 'client_error' AS timed) AS p50,
            quantileExactIf(0.95)(wait_ms, timed) AS p95, quantileExactIf(0.5)(queue_ms, timed) AS queued,
            quantileExactIf(0.5)(wait_ms - ifNull(queue_ms, 0), timed) AS own,
            quantileExactIf(0.5)(inter_chunk_mean_ms, timed) AS gap,
            quantileExactLow(0.5)(own) OVER (PARTITION BY served, if(ifNull(served, '') = '', called, '')) AS peers_own,
            count() OVER (PARTITION BY served, if(ifNull(served, '') = '', called, '')) - 1 AS n_peers
        FROM hoplens.attempts
        WHERE start BETWEEN _since AND _until AND replica IS NOT NULL
            AND (_service = '' OR service = _service) AND (_tenant = '' OR tenant = _tenant)
        GROUP BY replica
    )
SELECT
    endpoint AS replica,
    machine AS node,
    nullIf(served, '') AS model,
    called AS service,
    revision AS version,
    n AS attempts,
    n_failed AS failed,
    n_unknown AS unknown,
    round(p50, 1) AS ttft_p50_ms,
    round(p95, 1) AS ttft_p95_ms,
    round(queued, 1) AS queue_p50_ms,
    round(own, 1) AS own_p50_ms,
    round(gap, 1) AS chunk_gap_p50_ms,
    n_peers AS peers,
    if(n_peers > 0, round(own / nullIf(peers_own, 0), 2), NULL) AS times_peers
FROM totals
WHERE (_node = '' OR machine = _node) AND (_replica = '' OR endpoint = _replica) AND (_model = '' OR served = _model)
ORDER BY round(n_failed / n, 2) DESC, times_peers DESC, endpoint
LIMIT _top
