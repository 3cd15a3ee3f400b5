-- What kinds of workload are we serving?
--
-- Requests by the label of their session, the most first. A session counts if it sent a request in the range.
-- Needs: requests, sessions
-- Empty: There were only probes.
WITH
    (SELECT max(start) FROM hoplens.requests_data) AS _until,
    _until - INTERVAL 1 HOUR AS _since,
    '' AS _service,
    '' AS _node
SELECT
    service,
    actor,
    workload,
    uniqExact(session_id) AS sessions,
    count() AS requests,
    round(requests / sum(requests) OVER (PARTITION BY service), 3) AS share_of_service,
    sum(request_bytes) AS ingress_bytes,
    sum(response_bytes) AS egress_bytes,
    round(quantileExact(0.5)(wait_ms), 1) AS wait_p50_ms,
    round(quantileExact(0.95)(wait_ms), 1) AS wait_p95_ms,
    round(quantileExact(0.95)(ttft_ms), 1) AS ttft_p95_ms
FROM hoplens.request_workloads
WHERE start BETWEEN _since AND _until AND (_service = '' OR service = _service) AND (_node = '' OR node = _node)
GROUP BY service, actor, workload
ORDER BY service, requests DESC, workload, actor
