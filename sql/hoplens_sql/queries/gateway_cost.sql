-- What does the gateway add, the upload of a long prompt included?
--
-- By request size, in bands that grow fourfold. A cost that grows with size is a gateway that buffers or
-- parses the whole body before it passes it on.
-- Needs: requests
-- Empty: No request was matched across a gateway. That takes a tap on each side of it.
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
    toUInt64(pow(4, floor(log2(greatest(request_bytes, 1)) / 2))) AS from_bytes,
    count() AS requests,
    round(quantileExact(0.5)(gateway_ms), 1) AS gateway_p50_ms,
    round(quantileExact(0.95)(gateway_ms), 1) AS gateway_p95_ms,
    round(quantileExact(0.5)(upload_ms), 1) AS upload_p50_ms,
    round(quantileExact(0.95)(upload_ms), 1) AS upload_p95_ms,
    round(sum(gateway_ms + upload_ms) / nullIf(sum(wait_ms), 0), 3) AS share_of_wait
FROM hoplens.answered_requests
WHERE start BETWEEN _since AND _until AND gateway_ms IS NOT NULL
    AND (_service = '' OR service = _service) AND (_node = '' OR node = _node)
    AND (_replica = '' OR replica = _replica) AND (_model = '' OR model = _model) AND (_tenant = '' OR tenant = _tenant)
GROUP BY service, from_bytes
ORDER BY service, from_bytes
