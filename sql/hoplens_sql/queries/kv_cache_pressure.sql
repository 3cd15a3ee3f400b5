-- Is the KV cache full, and is it preempting requests?
--
-- One row for each engine and model, the most preemptions first. A full cache with no preemption and no queue
-- does no harm.
-- Needs: engine_samples
-- Empty: No engine reports its KV cache or its preemptions.
WITH
    (SELECT max(time) FROM hoplens.engine_samples_data) AS _until,
    least(_until, (SELECT time FROM hoplens.trailing_clock)) - INTERVAL 1 HOUR AS _since,
    '' AS _node,
    0.95 AS _full -- The share in use from which the cache counts as full
SELECT
    node,
    instance,
    model,
    round(avg(kv_cache_usage), 3) AS usage_mean,
    round(max(kv_cache_usage), 3) AS usage_max,
    round(avg(kv_cache_usage >= _full), 3) AS share_of_time_full,
    sum(preemptions) AS preempted,
    minIfOrNull(time, ifNull(preemptions, 0) > 0) AS first_preemption,
    maxIfOrNull(time, ifNull(preemptions, 0) > 0) AS last_preemption,
    max(waiting) AS longest_queue,
    round(avg(prefix_hit_ratio), 3) AS prefix_hits,
    multiIf(preempted > 0, 'preempting', share_of_time_full > 0, 'full at times', usage_max IS NULL, 'unknown',
        'has room') AS verdict
FROM hoplens.engine_samples
WHERE time BETWEEN _since AND _until AND (_node = '' OR node = _node)
    AND (kv_cache_usage IS NOT NULL OR preemptions IS NOT NULL)
GROUP BY node, instance, model
ORDER BY preempted DESC, usage_max DESC, node, instance, model
