-- Who uses each model, and how well are they served?
--
-- The busiest first. Tokens are the servers' own counts, where a leg in clear text shows them.
-- Needs: requests
-- Empty: There were only probes.
WITH
    (SELECT max(start) FROM hoplens.requests_data) AS _until,
    least(_until, (SELECT time FROM hoplens.trailing_clock)) - INTERVAL 1 HOUR AS _since,
    '' AS _service,
    '' AS _node,
    '' AS _replica,
    '' AS _model,
    '' AS _tenant,
    50 AS _top,
    if(failed OR outcome = 'client_error', NULL, ttft_ms) AS ttft,
    quantilesExactInclusive(0.5, 0.95)(ttft) AS ttfts
SELECT
    tenant,
    model,
    count() AS requests,
    countIf(ifNull(failed, false)) AS failures,
    countIf(isNull(failed)) AS unknown,
    round(ifNotFinite(ttfts[1], NULL), 1) AS ttft_p50_ms,
    round(ifNotFinite(ttfts[2], NULL), 1) AS ttft_p95_ms,
    round(avgIfOrNull(has(estimated, 'wait_ms'), isNotNull(ttft)), 2) AS share_of_waits_inferred,
    sum(prompt_tokens) AS tokens_in,
    sum(output_tokens) AS tokens_out
FROM hoplens.requests
WHERE start BETWEEN _since AND _until AND kind != 'probe'
    AND (_service = '' OR service = _service) AND (_node = '' OR node = _node)
    AND (_replica = '' OR replica = _replica) AND (_model = '' OR model = _model) AND (_tenant = '' OR tenant = _tenant)
GROUP BY tenant, model
ORDER BY requests DESC, tenant, model
LIMIT _top
