"""Replicas that are unevenly loaded, and GPUs that are far from their NIC."""

from collections.abc import Iterator

import pandas as pd

from hoplens.advice.data import LEAST_REQUESTS, Advice
from hoplens_schemas.site import Site
from hoplens_sql.store import Store

_SLICES = 10
_LEAST_SLICES_AHEAD = 8
_LEAST_RATIO = 1.5
_MOST_LISTED = 16


def replicas(service: str, requests: pd.DataFrame, site: Site) -> Iterator[Advice]:
    """Only replicas of one model are compared. Where the replica is unknown, its node stands for it."""
    if requests["replica"].notna().any():
        requests = requests[requests["replica"].notna()]
    models = requests["model"].nunique()
    idle = set(_listed_nodes(service, site)) - set(requests["node"]) if models < 2 else set()
    requests = requests.assign(node=requests["replica"].fillna(requests["node"]))
    for _, own in requests.groupby("model") if models > 1 else [(None, requests)]:
        yield from _uneven(service, own, idle)


def _uneven(service: str, requests: pd.DataFrame, idle: set[str]) -> Iterator[Advice]:
    """One takes far more than another, and does so throughout rather than for one busy spell."""
    nodes = sorted({*requests["node"].unique(), *idle})
    if len(nodes) < 2 or len(requests) < 2 * LEAST_REQUESTS * len(nodes):
        return
    sizes = requests.groupby([pd.cut(requests["start_s"], _SLICES), "node"], observed=True).size()
    counts = sizes.unstack(fill_value=0).reindex(columns=nodes, fill_value=0)
    totals = counts.sum()
    # A replica that came or went, as in a rollout, has fewer requests for that reason.
    totals = totals[(counts.iloc[0] > 0) & (counts.iloc[-1] > 0) | totals.index.isin(idle)]
    if len(totals) < 2:
        return
    most, least = str(totals.idxmax()), str(totals.idxmin())
    ahead = int((counts[most] > _LEAST_RATIO * counts[least]).sum())
    if totals[most] < 2 * totals[least] or ahead < _LEAST_SLICES_AHEAD:
        return
    evidence = [f"{most} took over {_LEAST_RATIO} times as many in {ahead} of {_SLICES} slices of the time"]
    for node in nodes if len(nodes) <= _MOST_LISTED else (most, least):
        own = requests[requests["node"] == node]
        line = f"{node}: {len(own)} requests in {own['session'].nunique()} sessions"
        if own["ttft_ms"].count() >= LEAST_REQUESTS:
            line += f", p95 TTFT {own['ttft_ms'].quantile(0.95):.0f} ms"
        if own["gpu_utilization"].count():
            line += f", GPU at {own['gpu_utilization'].mean():.0%} as they arrived"
        evidence.append(line)
    shares = {str(node): float(count / len(requests)) for node, count in totals.items()}
    text = (
        f"{most} takes {shares[most]:.0%} of the requests and {least} takes "
        f"{shares[least]:.0%}, where an even "
        f"share is {1 / len(nodes):.0%}. Unless they differ in size, check the balancer's "
        f"weights and affinity."
    )
    yield Advice("replicas", service, text, evidence, {"busiest": most, "idlest": least, "shares": shares})


def _listed_nodes(service: str, site: Site) -> Iterator[str]:
    """The named nodes among the service's endpoints, so that one that gets nothing is seen."""
    for endpoint in site.services[service].endpoints if service in site.services else ():
        if endpoint.network is not None and endpoint.network.num_addresses == 1:
            node = site.node_of(str(endpoint.network.network_address), endpoint.port or 0)
            if node in site.nodes:
                yield node


def placement(store: Store) -> Iterator[Advice]:
    pairs = store.frame("SELECT * FROM gpu_placement WHERE distance = 'cross_numa' ORDER BY node, gpu")
    for node, own in pairs.groupby("node"):
        rows = own.to_dict("records")
        evidence = [
            f"GPU {row['gpu']} is on NUMA node {row['gpu_numa_node']}, and its nearest RDMA "
            f"NIC, {row['nic']}, "
            f"on {row['nic_numa_node']}"
            for row in rows
        ]
        text = (
            f"RDMA traffic of {len(rows)} of its GPUs must cross between CPU sockets. Move a NIC to their "
            "socket, or give them the work that transfers least."
        )
        yield Advice("placement", str(node), text, evidence, {"gpus": [row["gpu"] for row in rows]})
