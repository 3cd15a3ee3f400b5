"""A simulated outage between a collector and Kafka, which no file can hold.

Two spare nodes publish what their GPUs do. One is cut off for a while. When it is back, its oldest messages
are gone and the rest are late. A list stands in for Kafka, and the worker's own router and first stages read
it, so the rows of `gaps` and `late_records` are their findings.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator

import pyarrow as pa

from hoplens_collectors.sampling.rows import to_table
from hoplens_schemas import topics, wire
from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Batch, Record
from hoplens_schemas.records.gpu import GPU_SAMPLES
from hoplens_schemas.records.host import TELEMETRY_SOURCES
from hoplens_schemas.site import Site
from hoplens_sql.store import Store
from hoplens_streams.pipeline import STAGES
from hoplens_streams.worker.effects import INTERNAL, TICKS, Entry, Place
from hoplens_streams.worker.partition import Partition
from hoplens_streams.worker.router import Router

_STEADY, _CUT_OFF = "sim-spare-1", "sim-spare-2"
_SECONDS = range(0, 120, 2)
_OUTAGE = range(20, 70)
_LOST = range(20, 30)
_SAMPLE_EVERY_S = 10


def replay_outage(store: Store, site: Site, start_ns: int) -> None:
    """Store what a worker makes of two minutes of these collectors' messages."""
    router, found = Router(site, "demo", 1), defaultdict[Record, list[pa.Table]](list)
    places = [Place(INTERNAL + stage.name, 0) for stage in STAGES[:3]]
    stages = {place: Partition(site, "demo", 1, index, 0) for index, place in enumerate(places)}
    # The worker would warn of the outage as if it were happening now.
    logging.disable(logging.WARNING)
    try:
        for tick, entries in _ticks(start_ns):
            steps = [router.step(tick, entries, last=True)]
            for effects in steps:
                for parcel in effects.first + effects.then:
                    if stage := stages.get(parcel.place):
                        steps.append(
                            stage.handle(Entry(parcel.place, stage.offset, tick.appended_ns, parcel.value))
                        )
                for batch in effects.stored:
                    found[batch.record].append(batch.table)
    finally:
        logging.disable(logging.NOTSET)
    for record, tables in found.items():
        store.insert(Batch(record, pa.concat_tables(tables)))


def _ticks(start_ns: int) -> Iterator[tuple[Entry, list[Entry]]]:
    """Each tick of the router, with the messages that have reached Kafka since the last."""
    offsets, sequences, held = Counter[Place](), Counter[str](), list[wire.Message]()
    for number, second in enumerate(_SECONDS):
        now_ns, arrived = start_ns + second * SECOND, []
        for node in (_STEADY, _CUT_OFF) if second % _SAMPLE_EVERY_S == 0 else ():
            for batch in _sample(node, now_ns):
                message = wire.Message(f"host/{node}", sequences[node], now_ns, batch)
                sequences[node] += 1
                if node == _STEADY:
                    arrived.append(message)
                elif second not in _LOST:
                    held.append(message)
        if second not in _OUTAGE:
            arrived, held = arrived + held, []
        entries = []
        for message in arrived:
            place = Place((message.batch and message.batch.record.topic) or topics.WATERMARKS, 0)
            entries.append(Entry(place, offsets[place], now_ns, wire.encode(message)))
            offsets[place] += 1
        yield Entry(TICKS, number, now_ns, b""), entries


def _sample(node: str, time_ns: int) -> Iterator[Batch]:
    """What `collect host` says of an idle GPU, and of its source."""
    where = {"time": time_ns, "node": node, "source": "nvml"}
    gpu = {"uuid": f"GPU-{node}", "mig_instance": "", "gpu_index": 0, "model": "Simulated GPU"}
    idle = {"utilization": 0.0, "tensor_active": 0.0, "power_watts": 70.0, "memory_used_bytes": 0}
    status = {"status": "ok", "duration_ms": 1.0, "rows": 1}
    for record, row in ((GPU_SAMPLES, where | gpu | idle), (TELEMETRY_SOURCES, where | status)):
        yield Batch(record, to_table(record, [row]))
