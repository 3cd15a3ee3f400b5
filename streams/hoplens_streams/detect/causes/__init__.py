"""Step 4: the causes. Each file is one family, with its signals, how they are read, its rules and its advice.

To add a cause, add it to its family's file, and give its name to the record `incidents` and the runbook.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any, Final

import numpy as np
import pyarrow as pa

from hoplens_schemas.record import Record
from hoplens_streams.columns import joined
from hoplens_streams.detect.causes import (
    deploy,
    engine,
    fabric,
    failures,
    gpu,
    host,
    load,
    monitoring,
    network,
    objective,
    probes,
    speed,
    storage,
)
from hoplens_streams.detect.causes.family import Family, Reader
from hoplens_streams.detect.signals import Mask, Mode
from hoplens_streams.detect.windows.rows import NO_SAMPLES, Context, Samples, SignalTable

_LAYERS = (network, storage, gpu, host, fabric, engine)
FAMILIES: Final[tuple[Family, ...]] = tuple(
    file.FAMILY for file in (*_LAYERS, failures, speed, load, deploy, probes, monitoring, objective)
)
CAUSES: Final = {cause.name: cause for family in FAMILIES for cause in family.causes}
SIGNALS: Final = {signal.name: signal for family in FAMILIES for signal in family.signals}
COLUMNS: Final = {"time", "node", "interval_s", *(n for family in FAMILIES for n in family.columns.split())}
READERS: Final[dict[Record, list[Reader]]] = {}
for _family in FAMILIES:
    for _record, _reader in _family.readers.items():
        READERS.setdefault(_record, []).append(_reader)


def read(tables: Mapping[Record, pa.Table], context: Context) -> Samples:
    """Every family's signals in these tables. Records are read in the order in which families list them."""
    parts: list[Samples] = []
    for record, readers in READERS.items():
        if record in tables:
            rows = SignalTable(tables[record], context)
            parts += [samples for reader in readers for samples in reader(rows)]
    return joined(NO_SAMPLES, *parts)


def of_mode(samples: Any, *modes: Mode) -> Mask:
    chosen: Mask = _has_mode(modes).take(samples["signal"])
    return chosen


@cache
def _has_mode(modes: tuple[Mode, ...]) -> Mask:
    return np.array([signal.mode in modes for signal in SIGNALS.values()])
