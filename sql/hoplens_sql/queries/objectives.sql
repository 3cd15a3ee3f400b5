-- Is each objective met, and how much of its budget remains?
--
-- One row for each objective of a service, model or tenant. `verdict` is for the hour before the range's end, and
-- is `cannot tell` if unknown outcomes or an unwatched tap could hide a miss. `missed_share` is for the whole
-- range, and the objective allows `allowed_share`. Below 0, `budget_left` is overspent.
-- Needs: burn_rates
-- Empty: No objective has those names.
WITH
    (SELECT max(time) FROM hoplens.burn_rates_data) AS _until,
    least(_until, (SELECT time FROM hoplens.trailing_clock)) - INTERVAL 1 HOUR AS _since,
    '' AS _service,
    '' AS _model,
    '' AS _tenant,
    100 AS _top,
    totals AS
    (
        SELECT service AS its_service, model AS its_model, tenant AS its_tenant, objective, sum(requests) AS judged,
            sum(missed) AS missing, sum(unknown) AS unjudged,
            argMax((limit_ms, allowed, budget_left, burn_1h, ifNull(toString(verdict), 'unknown')), time) AS latest
        FROM hoplens.burn_rates
        -- A row has the time of its minute's end.
        WHERE time BETWEEN _since AND _until + INTERVAL 1 MINUTE AND (_service = '' OR service IN (_service, ''))
            AND (_model = '' OR model = _model) AND (_tenant = '' OR tenant = _tenant)
        GROUP BY service, model, tenant, objective
    )
SELECT
    nullIf(its_service, '') AS service,
    nullIf(its_model, '') AS model,
    nullIf(its_tenant, '') AS tenant,
    objective,
    latest.1 AS limit_ms,
    if(latest.5 = 'unknown', 'cannot tell', latest.5) AS verdict,
    judged AS requests,
    missing AS missed,
    unjudged AS unknown,
    round(missing / nullIf(judged, 0), 6) AS missed_share,
    round(toFloat64(latest.2), 6) AS allowed_share,
    round(latest.4, 2) AS burn_1h,
    round(latest.3, 4) AS budget_left
FROM totals
ORDER BY indexOf(['missed', 'cannot tell', 'met'], verdict), budget_left, service, model, tenant, objective
LIMIT _top
