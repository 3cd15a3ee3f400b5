-- Each GPU with the RDMA NIC nearest to it, as last sampled.
-- Two devices are under one switch if their paths share the root complex, a root port and a bridge.
CREATE OR REPLACE VIEW hoplens.gpu_placement
(
    `node` String COMMENT 'The machine',
    `gpu` String COMMENT 'The UUID of the GPU, else its PCI address',
    `gpu_numa_node` Nullable(UInt16) COMMENT 'Its NUMA node',
    `nic` String COMMENT 'The nearest RDMA device, else its PCI address',
    `nic_numa_node` Nullable(UInt16) COMMENT 'Its NUMA node',
    `distance` String COMMENT 'same_switch, same_numa, cross_numa or unknown'
)
AS WITH links AS
(
    SELECT node, address, kind, coalesce(name, address) AS device, numa_node, path
    FROM hoplens.pcie_links
    WHERE (node, time) IN (SELECT node, max(time) FROM hoplens.pcie_links_data GROUP BY node)
)
SELECT
    g.node AS node,
    g.device AS gpu,
    g.numa_node AS gpu_numa_node,
    n.device AS nic,
    n.numa_node AS nic_numa_node,
    multiIf(
        length(arrayIntersect(g.path, n.path)) >= 3, 'same_switch',
        g.numa_node IS NULL OR n.numa_node IS NULL, 'unknown',
        g.numa_node = n.numa_node, 'same_numa',
        'cross_numa'
    ) AS distance
FROM links AS g INNER JOIN links AS n ON g.node = n.node
WHERE g.kind = 'gpu' AND n.kind = 'rnic'
ORDER BY
    node, g.address, indexOf(['same_switch', 'same_numa', 'unknown', 'cross_numa'], distance),
    length(arrayIntersect(g.path, n.path)) DESC, n.address
LIMIT 1 BY node, g.address;
