-- Where does the wait for first content go, hop by hop?
--
-- One row for each service, model, kind and hop that was measured. Shares add up; quantiles do not. A whole (`unary`)
-- answer's wait includes its generation.
-- Needs: requests
-- Empty: No request got an answer.
WITH
    (SELECT max(start) FROM hoplens.requests_data) AS _until,
    least(_until, (SELECT time FROM hoplens.trailing_clock)) - INTERVAL 1 HOUR AS _since,
    '' AS _service,
    '' AS _node,
    '' AS _replica,
    '' AS _model,
    '' AS _tenant,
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
    round(sum(ms) / nullIf(sum(sum(ms)) OVER (PARTITION BY service, model, kind), 0), 3) AS share_of_wait,
    model,
    round(avg(has(estimated, concat(hop, '_ms'))), 2) AS share_inferred
FROM hoplens.answered_requests
ARRAY JOIN hops AS hop, [client_network_ms, upload_ms, switch_ms, gateway_ms, storage_ms, cluster_ms] AS ms
WHERE start BETWEEN _since AND _until AND ms IS NOT NULL
    AND (_service = '' OR service = _service) AND (_node = '' OR node = _node)
    AND (_replica = '' OR replica = _replica) AND (_model = '' OR model = _model) AND (_tenant = '' OR tenant = _tenant)
GROUP BY service, model, kind, hop
ORDER BY service, model, kind, indexOf(hops, hop)
