-- Where each connection's segments were lost. A segment that passes a tap twice was lost beyond it, and one
-- whose first copy never came was lost before it. A place is NULL if a tap that bounds it is missing.
CREATE OR REPLACE VIEW hoplens.packet_loss
(
    `start` DateTime64(9, 'UTC') COMMENT 'First packet of the connection',
    `client_ip` String COMMENT 'Address of the side that opened it',
    `client_port` UInt16 COMMENT 'Its port',
    `server_ip` LowCardinality(String) COMMENT 'Address of the side that accepted it',
    `server_port` UInt16 COMMENT 'Its port',
    `before_edge` Nullable(Int64) COMMENT 'Segments lost between the client and the edge tap',
    `between_taps` Nullable(Int64) COMMENT 'Segments lost between the edge and cluster taps',
    `beyond_cluster` Nullable(Int64) COMMENT 'Segments lost between the cluster tap and the server',
    `needless` UInt64 COMMENT 'Segments sent again that the receiver had already',
    `retransmits` UInt64 COMMENT 'Segments sent again, both ways',
    `edge_tap_missed_bytes` Nullable(UInt64) COMMENT 'Acknowledged payload that the edge tap never saw [bytes]',
    `cluster_tap_missed_bytes` Nullable(UInt64) COMMENT 'The same for the cluster tap [bytes]'
)
AS SELECT
    began AS start, client_ip, client_port, server_ip, server_port,
    if(at_edge, edge_client_refills + greatest(edge_server_repeats - server_spurious, 0), NULL) AS before_edge,
    if(at_edge AND at_cluster,
        greatest(edge_client_repeats - cluster_client_repeats, 0)
            + greatest(cluster_server_repeats - edge_server_repeats, 0), NULL) AS between_taps,
    if(at_cluster, cluster_server_refills + greatest(cluster_client_repeats - client_spurious, 0), NULL) AS beyond_cluster,
    client_spurious + server_spurious AS needless,
    resent AS retransmits,
    if(at_edge, edge_missed, NULL) AS edge_tap_missed_bytes,
    if(at_cluster, cluster_missed, NULL) AS cluster_tap_missed_bytes
FROM
(
    SELECT
        min(start) AS began, client_ip, client_port, server_ip, server_port,
        countIf(role = 'edge') > 0 AS at_edge,
        countIf(role = 'cluster') > 0 AS at_cluster,
        maxIf(client_refills, role = 'edge') AS edge_client_refills,
        maxIf(client_repeats, role = 'edge') AS edge_client_repeats,
        maxIf(server_repeats, role = 'edge') AS edge_server_repeats,
        maxIf(server_refills, role = 'cluster') AS cluster_server_refills,
        maxIf(client_repeats, role = 'cluster') AS cluster_client_repeats,
        maxIf(server_repeats, role = 'cluster') AS cluster_server_repeats,
        max(client_needless) AS client_spurious,
        max(server_needless) AS server_spurious,
        max(client_repeats + client_refills) + max(server_repeats + server_refills) AS resent,
        maxIf(missed_bytes, role = 'edge') AS edge_missed,
        maxIf(missed_bytes, role = 'cluster') AS cluster_missed
    FROM hoplens.connections
    WHERE transport = 'tcp' AND role != 'storage'
    GROUP BY client_ip, client_port, server_ip, server_port, initial_seq
) AS seen;

-- Round trip and jitter of each network hop, by minute. Jitter is the standard deviation over requests.
CREATE OR REPLACE VIEW hoplens.hop_round_trips
(
    `time` DateTime64(9, 'UTC') COMMENT 'Start of the minute',
    `node` LowCardinality(String) COMMENT 'The machine',
    `hop` String COMMENT 'client_network, switch, gateway or storage_network',
    `samples` UInt64 COMMENT 'Requests or storage operations behind it',
    `rtt_ms` Nullable(Float64) COMMENT 'Median round trip [ms]',
    `rtt_p99_ms` Nullable(Float64) COMMENT 'Its 99th percentile [ms]',
    `jitter_ms` Nullable(Float64) COMMENT 'Its standard deviation [ms]'
)
AS SELECT
    toDateTime64(toStartOfMinute(start), 9, 'UTC') AS time,
    node,
    hop,
    count() AS samples,
    median(ms) AS rtt_ms,
    quantile(0.99)(ms) AS rtt_p99_ms,
    if(samples > 1, stddevSamp(ms), NULL) AS jitter_ms
FROM
(
    SELECT start, node, hop, ms
    FROM hoplens.requests
    ARRAY JOIN ['client_network', 'switch', 'gateway'] AS hop, [client_network_ms, switch_ms, gateway_ms] AS ms
    UNION ALL
    SELECT start, node, 'storage_network', greatest(latency_ms - server_ms, 0)
    FROM hoplens.storage_ops
    WHERE latency_ms IS NOT NULL AND server_ms IS NOT NULL
) AS trips
WHERE ms IS NOT NULL
GROUP BY time, node, hop;

-- Signs of misuse of RDMA, by minute. source_ip is who did it.
CREATE OR REPLACE VIEW hoplens.rdma_security_signs
(
    `time` DateTime64(9, 'UTC') COMMENT 'Start of the minute',
    `tap` LowCardinality(String) COMMENT 'The tap that saw it',
    `sign` String COMMENT 'access_error, second_source or scan',
    `source_ip` LowCardinality(String) COMMENT 'Who did it',
    `target_ip` LowCardinality(String) COMMENT 'To whom',
    `count` UInt64 COMMENT 'NAKs, packets or queue pairs, by the sign'
)
AS SELECT minute AS time, tap, sign, actor AS source_ip, target AS target_ip, number AS count
FROM
(
    -- The NAK goes back to whoever asked for memory that it may not touch.
    SELECT toDateTime64(toStartOfMinute(start), 9, 'UTC') AS minute, tap, 'access_error' AS sign,
        destination_ip AS actor, source_ip AS target, sum(access_errors) AS number
    FROM hoplens.roce_flows WHERE access_errors > 0 GROUP BY ALL
    UNION ALL
    SELECT toDateTime64(toStartOfMinute(start), 9, 'UTC') AS minute, tap, 'second_source',
        source_ip, destination_ip, sum(foreign_packets)
    FROM hoplens.roce_flows WHERE foreign_packets > 0 GROUP BY ALL
    UNION ALL
    SELECT minute, tap, 'scan', source_ip, destination_ip, count() AS probed
    FROM
    (
        SELECT toDateTime64(toStartOfMinute(start), 9, 'UTC') AS minute, tap, source_ip, destination_ip, queue_pair
        FROM hoplens.roce_flows GROUP BY ALL
        HAVING NOT max(answered) AND sum(sends + writes + reads + atomics) > 0 AND sum(packets) <= 8
    ) AS unanswered
    GROUP BY ALL HAVING probed >= 16
) AS signs;
