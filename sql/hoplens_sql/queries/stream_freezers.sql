-- Whose long prompt froze everyone else's stream?
--
-- Large requests during whose wait other clients' streams on the replica had a gap no longer than that wait. A
-- stream counts for the largest such request, of the 500 largest. Only a gap's length is stored, not its time,
-- so these are suspects: the more frozen streams, the likelier.
-- Needs: requests
-- Empty: No large request coincided with a frozen stream.
WITH
    (SELECT max(start) FROM hoplens.requests_data) AS _until,
    least(_until, (SELECT time FROM hoplens.trailing_clock)) - INTERVAL 1 HOUR AS _since,
    '' AS _service,
    '' AS _node,
    '' AS _replica,
    '' AS _model,
    '' AS _tenant,
    20000 AS _min_bytes, -- The smallest request that counts as a long prompt
    250 AS _freeze_ms, -- The shortest gap between chunks that counts as a freeze
    20 AS _top,
    seen AS
    (
        SELECT id, node, replica, model, tenant, service, client_id, start, end, request_bytes, prompt_tokens, wait_ms, kind,
            inter_chunk_max_ms, inter_chunk_mean_ms,
            start + toIntervalMillisecond(toInt64(wait_ms - ifNull(client_network_ms, 0))) AS first_content
        FROM hoplens.requests
        WHERE start BETWEEN _since AND _until AND wait_ms IS NOT NULL AND (_node = '' OR node = _node)
    ),
    pairs AS
    (
        SELECT big.id AS suspect, big.start AS sent, big.node AS machine, big.replica AS endpoint,
            big.tenant AS payer, big.client_id AS client,
            big.request_bytes AS size, big.prompt_tokens AS tokens, big.wait_ms AS waited,
            frozen.client_id AS victim, frozen.inter_chunk_max_ms AS gap
        FROM
        (
            SELECT * FROM seen
            WHERE inter_chunk_max_ms >= _freeze_ms AND inter_chunk_max_ms >= 5 * inter_chunk_mean_ms
                AND (_service = '' OR service = _service)
                AND (_replica = '' OR replica = _replica) AND (_model = '' OR model = _model) AND (_tenant = '' OR tenant = _tenant)
        ) AS frozen
        INNER JOIN
        (
            SELECT * FROM seen WHERE request_bytes >= _min_bytes ORDER BY request_bytes DESC, id LIMIT 500
        ) AS big ON frozen.node = big.node
        WHERE ifNull(frozen.replica, '') = ifNull(big.replica, '')
            AND frozen.client_id != big.client_id AND frozen.first_content < big.first_content
            AND frozen.end > big.start AND frozen.inter_chunk_max_ms <= 1.2 * big.wait_ms
        ORDER BY size DESC, suspect
        LIMIT 1 BY frozen.id
    )
SELECT
    client AS client_id,
    toString(suspect) AS request,
    sent AS start,
    machine AS node,
    size AS request_bytes,
    tokens AS prompt_tokens,
    round(waited, 1) AS its_wait_ms,
    count() AS frozen_streams,
    uniqExact(victim) AS frozen_clients,
    round(max(gap), 1) AS longest_gap_ms,
    endpoint AS replica,
    payer AS tenant
FROM pairs
GROUP BY ALL
ORDER BY frozen_streams DESC, longest_gap_ms DESC, request
LIMIT _top
