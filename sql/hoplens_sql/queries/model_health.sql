-- Are each model's users being served?
--
-- The worst comes first. `not served`: half of its latest 20 requests failed. `degraded`: an incident that touches
-- it is not over. `some fail`: more than the allowed share failed. `objective missed`: its own or its service's.
-- `cannot tell`: a tenth of its outcomes are unknown, its service has failures of no known model, or a tap was not
-- watched for a tenth of its time. Where a service has one model, all its requests count for that model. A service
-- whose model is unknown has a row of its own.
-- Needs: requests
-- Empty: There were only probes.
WITH
    (SELECT max(start) FROM hoplens.requests_data) AS _until,
    least(_until, (SELECT time FROM hoplens.trailing_clock)) - INTERVAL 1 HOUR AS _since,
    '' AS _service,
    '' AS _model,
    '' AS _tenant,
    0.01 AS _failed_share, -- The share of requests that may fail
    100 AS _top,
    (
        SELECT groupArray((toString(id), ifNull(toString(service), ''), ifNull(toString(model), ''), nodes, replicas))
        FROM hoplens.incidents
        WHERE scope = 'cluster' AND start <= _until AND (end IS NULL OR end >= _since)
            AND (ifNull(resolution, '') NOT IN ('recovered', 'accepted') OR end > _until)
    ) AS unsettled,
    (
        SELECT groupArray((toString(service), toString(model)))
        FROM
        (
            SELECT service, model FROM hoplens.burn_rates
            WHERE time BETWEEN _since AND _until + INTERVAL 1 MINUTE AND tenant = ''
            GROUP BY service, model, objective HAVING argMax(verdict, time) = 'missed'
        ) AS promises
    ) AS broken,
    (
        SELECT max(seconds)
        FROM
        (
            SELECT sum(toFloat64(least(assumeNotNull(end), _until)) - toFloat64(greatest(assumeNotNull(start), _since)))
                AS seconds
            FROM hoplens.gaps WHERE tap IS NOT NULL AND start < _until AND end > _since GROUP BY tap
        ) AS taps
    ) AS unwatched_s,
    parts AS
    (
        SELECT service, model, _tenant = '' OR ifNull(tenant = _tenant, false) AS wanted,
            count() AS part_n, countIf(ifNull(failed, false)) AS part_failed, countIf(isNull(failed)) AS part_unknown,
            countIf(wait_ms IS NOT NULL AND NOT ifNull(failed, false) AND ifNull(outcome, '') != 'client_error' AS timed)
                AS part_answered,
            countIf(timed AND ttft_ms IS NOT NULL AS streamed) AS part_streams,
            quantilesExactInclusiveStateIf(0.5, 0.95, 0.99)(assumeNotNull(ttft_ms), streamed) AS ttfts,
            quantilesExactInclusiveStateIf(0.5, 0.95)(assumeNotNull(wait_ms), timed) AS waits,
            countIf(timed AND has(estimated, 'wait_ms')) AS guessed_waits,
            countIf(has(estimated, 'outcome')) AS guessed_outcomes,
            -- The lowest bit is `failed`. Sorting tuples would take thirty times as long.
            groupArraySorted(20)(-2 * toUnixTimestamp64Nano(start) + ifNull(failed, false)) AS part_latest,
            min(start) AS first_start, max(start) AS last_start,
            groupUniqArray(replica) AS part_endpoints, groupUniqArray(node) AS part_machines,
            if(uniqExact(model) OVER own = 1, max(model) OVER own, NULL) AS sole_model,
            sum(if(model IS NULL, part_failed, 0)) OVER own / sum(part_n) OVER own AS failed_unnamed
        FROM hoplens.requests
        WHERE start BETWEEN _since AND _until AND kind != 'probe' AND (_service = '' OR service = _service)
        GROUP BY service, model, wanted
        WINDOW own AS (PARTITION BY service)
    ),
    totals AS
    (
        SELECT ifNull(coalesce(model, sole_model), '') AS served, if(served = '', toString(service), '') AS unnamed,
            arraySort(groupUniqArray(toString(service))) AS called,
            sum(part_n) AS n, sum(part_failed) AS n_failed, sum(part_unknown) AS n_unknown,
            sum(part_answered) AS n_answered, sum(part_streams) AS n_streams,
            quantilesExactInclusiveMerge(0.5, 0.95, 0.99)(ttfts) AS ttft,
            quantilesExactInclusiveMerge(0.5, 0.95)(waits) AS wait,
            sum(guessed_waits) / nullIf(n_answered, 0) AS inferred_waits, sum(guessed_outcomes) / n AS inferred_outcomes,
            groupArraySortedArray(20)(part_latest) AS latest,
            min(first_start) AS first_request, max(last_start) AS last_request,
            toFloat64(last_request) - toFloat64(first_request) AS span_s,
            groupUniqArrayArray(part_endpoints) AS endpoints, groupUniqArrayArray(part_machines) AS machines,
            max(if(sole_model IS NULL, failed_unnamed, 0)) AS stray
        FROM parts WHERE wanted GROUP BY served, unnamed
    )
SELECT
    nullIf(served, '') AS model,
    if(length(called) = 1, called[1], NULL) AS service,
    multiIf(
        arrayCount(one -> one % 2 != 0, latest) >= greatest(length(latest) / 2, 2), 'not served',
        notEmpty(incidents), 'degraded',
        n_failed > _failed_share * (n - n_unknown), 'some fail',
        arrayExists(one -> if(one.2 = '', has(called, one.1), one.2 = served), broken), 'objective missed',
        n_unknown > n / 10 OR unwatched_s > span_s / 10 OR n_answered = 0 OR stray > _failed_share, 'cannot tell',
        'served') AS verdict,
    n AS requests,
    n_failed AS failed,
    n_unknown AS unknown,
    n_answered AS answered,
    n_streams AS streams,
    if(n_streams > 0, round(ttft[1], 3), NULL) AS ttft_p50_ms,
    if(n_streams > 0, round(ttft[2], 3), NULL) AS ttft_p95_ms,
    if(n_streams > 0, round(ttft[3], 3), NULL) AS ttft_p99_ms,
    if(n_answered > 0, round(wait[1], 3), NULL) AS wait_p50_ms,
    if(n_answered > 0, round(wait[2], 3), NULL) AS wait_p95_ms,
    round(inferred_waits, 2) AS share_of_waits_inferred,
    round(inferred_outcomes, 2) AS share_of_outcomes_inferred,
    length(endpoints) AS replicas,
    arraySort(arrayMap(one -> one.1, arrayFilter(one -> multiIf(one.3 != '' AND served != '', one.3 = served,
        notEmpty(one.5) AND hasAny(one.5, endpoints), true, empty(one.5) AND hasAny(one.4, machines), true,
        has(called, one.2)), unsettled))) AS incidents,
    called AS services,
    first_request,
    last_request
FROM totals
WHERE _model = '' OR served = _model
ORDER BY indexOf(['not served', 'degraded', 'some fail', 'objective missed', 'cannot tell', 'served'], verdict),
    n DESC, served, unnamed
LIMIT _top
