-- What kinds of workload are we serving?
--
-- Requests by the label of their session, the most first. A session counts if it sent a request in the range.
-- Needs: requests, sessions
-- Empty: There were only probes.
WITH
    (SELECT max(start) FROM hoplens.requests_data) AS _until,
    least(_until, (SELECT time FROM hoplens.trailing_clock)) - INTERVAL 1 HOUR AS _since,
    '' AS _service,
    '' AS _node,
    '' AS _replica,
    '' AS _model,
    '' AS _tenant
SELECT
    service,
    actor,
    workload,
    uniqExact(session_id) AS sessions,
    count() AS requests,
    round(requests / sum(requests) OVER (PARTITION BY service), 3) AS share_of_service,
    sum(request_bytes) AS ingress_bytes,
    sum(response_bytes) AS egress_bytes,
    round(quantileExact(0.5)(if(failed OR outcome = 'client_error' AS error, NULL, wait_ms)), 1) AS wait_p50_ms,
    round(quantileExact(0.95)(if(error, NULL, wait_ms)), 1) AS wait_p95_ms,
    round(quantileExact(0.95)(if(error, NULL, ttft_ms)), 1) AS ttft_p95_ms,
    countIf(ifNull(failed, false)) AS failures
FROM hoplens.request_workloads
WHERE start BETWEEN _since AND _until AND (_service = '' OR service = _service) AND (_node = '' OR node = _node)
    AND (_replica = '' OR replica = _replica) AND (_model = '' OR model = _model) AND (_tenant = '' OR tenant = _tenant)
GROUP BY service, actor, workload
ORDER BY service, requests DESC, workload, actor
