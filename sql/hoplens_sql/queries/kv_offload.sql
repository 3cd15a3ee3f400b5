-- Does KV offload help, or does storage make things worse?
--
-- Streams that read from storage against those of like size that did not, in bands that double. The second
-- group mixes recomputed prompts with hits in GPU memory, which flatters it. `hoplens advise` goes by workload.
-- Needs: requests, storage_ops
-- Empty: No stream waited for a storage read.
WITH
    (SELECT max(start) FROM hoplens.requests_data) AS _until,
    least(_until, (SELECT time FROM hoplens.trailing_clock)) - INTERVAL 1 HOUR AS _since,
    '' AS _service,
    '' AS _node,
    '' AS _replica,
    '' AS _model,
    '' AS _tenant,
    10 AS _min_requests -- The fewest streams in each group for a verdict
SELECT
    service,
    toUInt64(exp2(floor(log2(greatest(request_bytes, 1))))) AS from_bytes,
    countIf(storage_bytes > 0) AS with_reads,
    countIf(storage_bytes = 0) AS without_reads,
    round(quantileExactIf(0.5)(ttft_ms, storage_bytes > 0), 1) AS ttft_with_ms,
    round(quantileExactIf(0.5)(ttft_ms, storage_bytes = 0), 1) AS ttft_without_ms,
    round(quantileExactIf(0.5)(storage_ms, storage_bytes > 0), 1) AS read_p50_ms,
    round(quantileExactIf(0.95)(storage_ms, storage_bytes > 0), 1) AS read_p95_ms,
    multiIf(least(with_reads, without_reads) < _min_requests, 'too few to compare',
        ttft_with_ms < 0.9 * ttft_without_ms, 'faster with reads',
        ttft_with_ms > 1.1 * ttft_without_ms, 'slower with reads', 'no difference') AS verdict,
    model
FROM hoplens.answered_requests
WHERE start BETWEEN _since AND _until AND ttft_ms IS NOT NULL
    AND (_service = '' OR service = _service) AND (_node = '' OR node = _node)
    AND (_replica = '' OR replica = _replica) AND (_model = '' OR model = _model) AND (_tenant = '' OR tenant = _tenant)
GROUP BY service, model, from_bytes
HAVING with_reads > 0
ORDER BY service, model, from_bytes
