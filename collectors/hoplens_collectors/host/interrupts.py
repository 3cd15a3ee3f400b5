"""Which device interrupts most. proc/interrupts is megabytes long on a large host, so it is read seldom."""

import time

from hoplens_collectors.sampling.counters import Counters
from hoplens_collectors.sampling.kernel_files import read_text, to_count
from hoplens_collectors.sampling.rows import AbsentError, Rows
from hoplens_schemas.records.host import HOST_SAMPLES


class Interrupts:
    """Its row completes that of `System`."""

    def __init__(self, root: str) -> None:
        self._path = f"{root}/proc/interrupts"
        # Each CPU's count has 32 bits, so their sum falls by an unknown step. That interval is left out.
        self._counters = Counters(wrap=False)

    def __call__(self) -> Rows:
        self._counters.start_round(time.monotonic())
        header, *lines = (read_text(self._path) or "").split("\n")
        cpus = len(header.split())
        if not cpus:
            raise AbsentError("no proc/interrupts")
        counts = {}
        for cells in map(str.split, lines):
            numbered = len(cells) > cpus + 1 and to_count(cells[0].rstrip(":")) is not None
            # On ARM the timer has a number, like a device.
            if numbered and cells[-1] != "arch_timer":
                fired = sum(to_count(cell) or 0 for cell in cells[1 : cpus + 1] if cell != "0")
                counts[f"{cells[0]} {cells[-1]}"] = fired
        change = self._counters.change("host", counts)
        top = max(change.gained, key=change.gained.__getitem__, default=None)
        if top is None or not change.gained[top]:
            return []
        return [(HOST_SAMPLES, {"top_interrupt": top, "top_interrupt_per_s": change.rate(top)})]
