-- Where does the wait for first content go, hop by hop?
--
-- One row for each service, kind and hop that was measured. Shares add up; quantiles do not. A whole (`unary`)
-- answer's wait includes its generation.
-- Needs: requests
-- Empty: No request got an answer.
WITH
    (SELECT max(start) FROM hoplens.requests_data) AS _until,
    _until - INTERVAL 1 HOUR AS _since,
    '' AS _service,
    '' AS _node,
    ['client_network', 'upload', 'switch', 'gateway', 'storage', 'cluster'] AS hops
SELECT
    service,
    kind,
    hop,
    count() AS requests,
    round(avg(ms), 2) AS mean_ms,
    round(quantileExact(0.5)(ms), 2) AS p50_ms,
    round(quantileExact(0.95)(ms), 2) AS p95_ms,
    round(quantileExact(0.99)(ms), 2) AS p99_ms,
    round(sum(ms) / nullIf(sum(sum(ms)) OVER (PARTITION BY service, kind), 0), 3) AS share_of_wait
FROM hoplens.requests
ARRAY JOIN hops AS hop, [client_network_ms, upload_ms, switch_ms, gateway_ms, storage_ms, cluster_ms] AS ms
WHERE start BETWEEN _since AND _until AND kind != 'probe' AND wait_ms IS NOT NULL AND ms IS NOT NULL
    AND (_service = '' OR service = _service) AND (_node = '' OR node = _node)
GROUP BY service, kind, hop
ORDER BY service, kind, indexOf(hops, hop)
