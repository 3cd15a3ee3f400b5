"""Which replicas do the same work, and on what kind of GPU."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hoplens_streams.columns import integers
from hoplens_streams.detect.signals import Ints, step_of
from hoplens_streams.detect.windows.memory import Memory, as_of
from hoplens_streams.discovery import Discovery
from hoplens_streams.runs import heads

NAMES = ("service", "node", "replica", "model", "version")


def called(table: pa.Table) -> pa.ChunkedArray:
    """What clients call: the service. Replicas that are each their own service have only a port in common."""
    services = table["service"]
    if not pc.any(direct := pc.equal(services, table["replica"])).as_py():
        return services
    coded = services.combine_chunks().dictionary_encode()
    ports = pc.replace_substring_regex(coded.dictionary, r"^.*:(\d+)$", r"port \1").take(coded.indices)
    return pc.if_else(direct.fill_null(False), ports, services)


def identities(attempts: pa.Table, memory: Memory, discovery: Discovery) -> pa.Table:
    """For each attempt, its replica's names and the group of its peers.

    Peers have the same model, else their clients call them by the same name.
    """
    times, replicas = integers(attempts, "time"), attempts["replica"]
    starts, versions = integers(attempts, "start"), attempts["version"].fill_null("")
    models = _models(pc.binary_join_element_wise(replicas, versions, " "), attempts["model"], times, memory)
    gpus = _gpu_kinds(attempts["node"], step_of(times), memory)
    if discovery:
        gpus = pc.coalesce(discovery.named(replicas, np.minimum(starts, times))["gpu_kind"], gpus)
    columns = {
        "group": pc.coalesce(models, names := called(attempts)),
        "called": names,
        "model": models.fill_null(""),
        "version": versions,
    }
    columns |= {name: attempts[name] for name in ("node", "replica", "service")}
    return pa.table(columns | {"gpu": gpus, "at": attempts["start"]})


def _models(keys: pa.ChunkedArray, models: pa.ChunkedArray, times: Ints, memory: Memory) -> pa.Array:
    """A failed attempt shows no model, and an adapter has a name of its own. So a replica keeps its first."""
    coded, steps = keys.combine_chunks().dictionary_encode(), step_of(times)
    names, codes = coded.dictionary.to_pylist(), coded.indices.to_numpy()
    new = np.array([name not in memory.models for name in names])[codes] & pc.is_valid(models).to_numpy()
    if len(rows := np.flatnonzero(new)):
        rows = rows[np.lexsort((pc.rank(models.take(rows)).to_numpy(), times[rows], codes[rows]))]
        for row in rows[heads(codes[rows])].tolist():
            memory.models[names[codes[row]]] = int(steps[row]), models[row].as_py()
    since, known = zip(*(memory.models.get(name, (0, None)) for name in names), strict=True)
    return pa.array(known, pa.string()).take(pa.array(codes, mask=steps < np.array(since)[codes]))


def _gpu_kinds(nodes: pa.ChunkedArray, steps: Ints, memory: Memory) -> pa.Array:
    coded, first = nodes.combine_chunks().dictionary_encode(), int(steps.min())
    changes = [memory.gpu_kinds.get(name, []) for name in coded.dictionary.to_pylist()]
    codes, kinds = coded.indices.to_numpy(), [as_of(own, first) for own in changes]
    chosen = codes.copy()
    for code, own in enumerate(changes):
        for since, kind in (change for change in own if change[0] > first):
            chosen[(codes == code) & (steps >= since)] = len(kinds)
            kinds.append(kind)
    return pa.array(kinds, pa.string()).take(chosen)
