-- What does the gateway add, the upload of a long prompt included?
--
-- By request size, in bands that grow fourfold. A cost that grows with size is a gateway that buffers or
-- parses the whole body before it passes it on.
-- Needs: requests
-- Empty: No request was matched across a gateway. That takes a tap on each side, and the gateway in the site file.
WITH
    (SELECT max(start) FROM hoplens.requests_data) AS _until,
    _until - INTERVAL 1 HOUR AS _since,
    '' AS _service,
    '' AS _node
SELECT
    service,
    toUInt64(pow(4, floor(log2(greatest(request_bytes, 1)) / 2))) AS from_bytes,
    count() AS requests,
    round(quantileExact(0.5)(gateway_ms), 1) AS gateway_p50_ms,
    round(quantileExact(0.95)(gateway_ms), 1) AS gateway_p95_ms,
    round(quantileExact(0.5)(upload_ms), 1) AS upload_p50_ms,
    round(quantileExact(0.95)(upload_ms), 1) AS upload_p95_ms,
    round(sum(gateway_ms + upload_ms) / nullIf(sum(wait_ms), 0), 3) AS share_of_wait
FROM hoplens.requests
WHERE start BETWEEN _since AND _until AND kind != 'probe' AND gateway_ms IS NOT NULL
    AND (_service = '' OR service = _service) AND (_node = '' OR node = _node)
GROUP BY service, from_bytes
ORDER BY service, from_bytes
