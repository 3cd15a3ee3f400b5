-- Is KV transfer on RDMA, or did it fall back to TCP?
--
-- Bytes that each node moved over RDMA, and over TCP with other nodes or with a KV store. RDMA counters also
-- hold collectives, so it is the TCP that tells. It shows only where a tap sees it, and a connection counts whole.
-- Needs: rnic_samples or roce_flows or storage_ops or connections
-- Empty: No RDMA traffic was reported, and no tap saw TCP between nodes or to a KV store.
WITH
    greatest((SELECT max(time) FROM hoplens.captures_data), (SELECT max(time) FROM hoplens.rnic_samples_data)) AS _until,
    least(_until, (SELECT time FROM hoplens.trailing_clock)) - INTERVAL 1 HOUR AS _since,
    '' AS _node,
    10000000 AS _min_bytes, -- The fewest bytes that count as a transfer
    (
        SELECT mapFromArrays(groupArray(address), groupArray(name))
        FROM
        (
            SELECT address, toString(min(node)) AS name
            FROM
            (
                SELECT DISTINCT toString(server_ip) AS address, node FROM hoplens.requests
                WHERE start BETWEEN _since AND _until AND gateway_ms IS NULL
                UNION ALL
                SELECT DISTINCT client_ip, node FROM hoplens.storage_ops WHERE start BETWEEN _since AND _until
            ) AS seen
            GROUP BY address
        ) AS nodes
    ) AS node_at,
    moved AS
    (
        SELECT toString(node) AS node, 'counters' AS way, sum(rx_bytes + tx_bytes) AS size
        FROM hoplens.rnic_samples WHERE time BETWEEN _since AND _until AND port > 0 GROUP BY node
        UNION ALL
        SELECT node_at[arrayJoin([toString(source_ip), toString(destination_ip)])] AS node, 'roce', sum(bytes)
        FROM hoplens.roce_flows WHERE time BETWEEN _since AND _until GROUP BY node, tap
        UNION ALL
        SELECT node, 'store', sum(bytes)
        FROM hoplens.storage_ops WHERE start BETWEEN _since AND _until AND kv_cache AND protocol != 'rdma' GROUP BY node
        UNION ALL
        SELECT node_at[arrayJoin([client_ip, toString(server_ip)])] AS node, 'peers', sum(payload_bytes)
        FROM hoplens.connections
        WHERE start <= _until AND end >= _since AND transport = 'tcp'
            AND node_at[client_ip] != '' AND node_at[server_ip] != '' AND node_at[server_ip] != node_at[client_ip]
        GROUP BY node, tap
    )
SELECT
    node,
    coalesce(maxIf(size, way = 'counters'), maxIf(size, way = 'roce')) AS rdma_bytes,
    maxIf(size, way = 'peers') AS tcp_with_nodes_bytes,
    maxIf(size, way = 'store') AS tcp_with_kv_store_bytes,
    multiIf(
        ifNull(tcp_with_nodes_bytes, 0) + ifNull(tcp_with_kv_store_bytes, 0) >= _min_bytes,
            if(rdma_bytes >= _min_bytes, 'tcp beside rdma', 'tcp'),
        rdma_bytes >= _min_bytes, 'rdma, and no tcp seen', 'no transfer seen') AS verdict
FROM moved
WHERE node != '' AND (_node = '' OR node = _node)
GROUP BY node
ORDER BY ifNull(tcp_with_nodes_bytes, 0) + ifNull(tcp_with_kv_store_bytes, 0) DESC, node
