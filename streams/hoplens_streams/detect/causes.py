"""The causes: which outranks which, and what to do about each."""

from typing import Final

NEXT_STEPS: Final = {
    "xid": "Take the node out of service, read its kernel log for the XID, and reset the GPU or the machine.",
    "link_down": "Take the node out of service, and check the link's cable, transceiver and switch port.",
    "hung_replica": "Take the replica out of the load balancer, save its stack traces, and restart it.",
    "pfc_storm": "Find the port that sends the pauses, and check the switch's PFC watchdog.",
    "link_errors": "Check the link's cable and transceivers; take the node out of service if errors go on.",
    "rnic_congestion": "Look in roce_flows for the flows that share the path, and check the ECN thresholds.",
    "gpu_throttling": "Check the node's cooling and power, and move traffic away until its clocks recover.",
    "pcie_bottleneck": "Find the narrow link in pcie_links; reseat the card or restart the node.",
    "kv_thrash": "Give the KV cache more memory, or admit fewer or shorter sequences at once.",
    "cpu_starvation": "Find what else uses the node's CPUs, and check the engine's CPU limit and pinning.",
    "rdma_security": "Find the sender in roce_flows, and isolate it unless it is a known application's bug.",
    "job_started": "Move or pause the job, or keep such jobs off the nodes that serve requests.",
    "numa_bottleneck": "Use an RNIC on the GPU's own NUMA node; see the view gpu_placement.",
    "noisy_tenant": "Limit that client's rate, or give it replicas of its own.",
    "gpu_saturation": "Find what else runs on the GPU; if nothing does, add replicas or shed load.",
    "engine_queueing": "Check the engine's batch limits and the load balancer's spread, or add replicas.",
    "incast": "Stagger or pace the senders in microbursts.top_flows, or turn on ECN at the port.",
    "microburst": "Pace the sender in microbursts.top_flows, or give the port more buffer.",
    "switch_loss": "Check the drop and error counters of the ports between the edge and cluster taps.",
    "switch_delay": "Check queue depths, shaping and recent route changes between the edge and cluster taps.",
    "gateway": "Check the gateway's CPU, connection pools and recent changes.",
    "slow_storage": "Check the storage server's load and disks; storage_ops.server_ms shows its own part.",
    "client_network": "The delay is outside the edge tap: check the clients' route, VPN or provider.",
    "dead_collector": "Check that the collector and its exporter run. The cluster may be fine.",
    "lossy_tap": "Check the mirror port's rate and the collector's drops. The cluster may be fine.",
    "one_way_tap": "Mirror both directions to the tap. The cluster may be fine.",
    "budget_burn": "No hop stands out from its baseline: run `hoplens advise` to check capacity and balance.",
    "objective_at_risk": "Add capacity or shed load before the limit is reached; see `hoplens advise`.",
    "unknown": "No cause is evident. Read the engine's log; `hoplens collect host` on the node tells more.",
}
"""A cause comes before those that it can bring about: a throttled GPU is also busy and builds a queue."""

LOAD: Final = ("noisy_tenant", "gpu_saturation", "engine_queueing", "unknown")
"""These look alike and come and go together, so nodes with any of them share an incident."""

MISPLACED: Final = "misplaced"
"""A GPU without an RNIC on its NUMA node. If it was so before the incident, that alone explains nothing."""

_CONTEXT = (MISPLACED, "unknown")
_LEAST_SHARE = 0.5


def ranked(steps: dict[str, int]) -> list[str]:
    """Order causes, given in how many steps each had evidence. One that was seen only briefly comes later."""
    order, most = list(NEXT_STEPS), max((n for cause, n in steps.items() if cause not in _CONTEXT), default=0)
    # A tenant is named only after it has long been the heaviest, so it is never fleeting.
    fleeting = {cause for cause in LOAD[1:] if steps.get(cause, 0) < _LEAST_SHARE * most}
    causes = sorted(steps.keys() - {*_CONTEXT}, key=lambda c: (c in fleeting, order.index(c))) or ["unknown"]
    return causes + ["numa_bottleneck"] * (MISPLACED in steps and "numa_bottleneck" not in causes)
