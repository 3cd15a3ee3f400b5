-- Is a GPU faulty or throttled, and which pod uses it?
--
-- GPUs with an XID, throttled clocks, uncorrected memory errors, NVLink errors or fewer PCIe lanes than they
-- could have. `jobs_on_gpu` are those that the GPU's source names; `jobs_on_node` ran on the machine meanwhile.
-- Needs: gpu_samples or gpu_events
-- Empty: No GPU shows a fault.
WITH
    greatest((SELECT max(time) FROM hoplens.gpu_samples_data), (SELECT max(time) FROM hoplens.gpu_events_data)) AS _until,
    least(_until, (SELECT time FROM hoplens.trailing_clock)) - INTERVAL 1 HOUR AS _since,
    '' AS _node,
    50 AS _top,
    signs AS
    (
        SELECT node, uuid, time, ifNull(throttled, false) AS held, throttle_reasons AS reasons, temperature_c,
            ecc_uncorrected_total, nvlink_errors, ifNull(pcie_width < pcie_max_width, 0) AS narrow, jobs,
            NULL AS xid, NULL AS action,
            held OR narrow OR ifNull(ecc_uncorrected_total, 0) > 0 OR ifNull(nvlink_errors, 0) > 0 AS bad
        FROM hoplens.gpu_samples
        WHERE time BETWEEN _since AND _until AND (_node = '' OR node = _node)
        UNION ALL
        SELECT node, uuid, time, false, [], NULL, NULL, NULL, 0, [], xid, action, 1
        FROM hoplens.gpu_events
        WHERE time BETWEEN _since AND _until AND (_node = '' OR node = _node)
    ),
    gpus AS
    (
        SELECT node, uuid, minIf(time, bad) AS first_sign, maxIf(time, bad) AS last_sign,
            arraySort(groupUniqArray(xid)) AS xids, arraySort(groupUniqArray(action)) AS xid_actions,
            round(avgIfOrNull(held, xid IS NULL), 3) AS share_throttled,
            arraySort(groupUniqArrayArrayIf(reasons, held)) AS throttled_by, max(temperature_c) AS hottest_c,
            max(ecc_uncorrected_total) AS ecc_uncorrected, sum(nvlink_errors) AS link_errors,
            toBool(max(narrow)) AS pcie_narrow,
            arraySort(if(countIf(bad AND xid IS NULL) > 0, groupUniqArrayArrayIf(jobs, bad),
                groupUniqArrayArray(jobs))) AS jobs_on_gpu
        FROM signs GROUP BY node, uuid HAVING max(bad)
    ),
    running AS
    (
        SELECT node, groupArray((toString(id), start, ifNull(end, _until))) AS spans
        FROM hoplens.jobs WHERE start <= _until AND ifNull(end, _until) >= _since GROUP BY node
    )
SELECT
    gpus.*,
    arraySort(arrayMap(job -> job.1, arrayFilter(job -> job.2 <= last_sign AND job.3 >= first_sign, spans)))
        AS jobs_on_node
FROM gpus LEFT JOIN running USING node
ORDER BY notEmpty(xids) DESC, share_throttled DESC, node, uuid
LIMIT _top
