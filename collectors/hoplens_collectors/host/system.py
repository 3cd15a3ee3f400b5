"""CPUs, pressure stalls and memory."""

import re
import time
from dataclasses import dataclass, field

from hoplens_collectors.sampling.counters import Counters
from hoplens_collectors.sampling.kernel_files import leading_number, read_text, to_count
from hoplens_collectors.sampling.rows import AbsentError, Row, Rows, share, whole
from hoplens_schemas.records.host import HOST_SAMPLES

CPU_MODES = ("user", "nice", "system", "idle", "iowait", "irq", "softirq", "steal")
"""The columns of proc/stat. Guest time follows them, and is part of user time already."""

PRESSURES = {
    ("cpu", "some"): "cpu_pressure",
    ("memory", "some"): "memory_pressure",
    ("memory", "full"): "memory_pressure_full",
    ("io", "some"): "io_pressure",
    ("io", "full"): "io_pressure_full",
    ("irq", "full"): "irq_pressure",
}
MEMORY = ("MemTotal", "MemAvailable", "SwapTotal", "SwapFree")
_RATES = {"intr": "interrupts_per_s", "softirq": "softirqs_per_s", "ctxt": "context_switches_per_s"}
_COUNTS = {"pgmajfault": "major_faults", "oom_kill": "oom_kills"}
_STAT = re.compile(r"\n(intr|softirq|ctxt|procs_running) (\d{1,20})")
_CPU = re.compile(r"\n(cpu\d+)((?: +\d{1,20}){8})")
_SCHEDULER = re.compile(r"\ncpu\d+(?: \d+){7} (\d{1,20}) (\d{1,20})")
_PRESSURE = re.compile(r"(some|full) avg10=(\S+) .* total=(\d{1,20})")


@dataclass
class Reading:
    """What proc/ or node_exporter says at one time."""

    cpus: dict[str, list[float]] = field(default_factory=dict)
    """The time of each CPU in each of `CPU_MODES`, in any unit."""
    counters: dict[str, float | None] = field(default_factory=dict)
    """Under their names in proc/, and stalls and `run_queue_wait` in seconds."""
    levels: dict[str, float | None] = field(default_factory=dict)


class HostRows:
    def __init__(self) -> None:
        self._counters = Counters(wrap=False)
        self._cpus: dict[str, list[float]] = {}

    def row(self, clock: float | None, reading: Reading) -> Row:
        self._counters.start_round(clock)
        change = self._counters.change("host", reading.counters)
        levels = reading.levels
        swap, free = levels.get("SwapTotal"), levels.get("SwapFree")
        row: Row = {
            "interval_s": change.seconds,
            "cpus": len(reading.cpus) or None,
            "runnable": whole(levels.get("procs_running")),
            "run_queue_wait_ms": change.per("run_queue_wait", "time_slices", 1000),
            "memory_total_bytes": whole(levels.get("MemTotal")),
            "memory_available_bytes": whole(levels.get("MemAvailable")),
            "swap_used_bytes": None if swap is None or free is None else whole(swap - free),
        }
        row |= {column: change.rate(name) for name, column in _RATES.items()}
        row |= {column: change.count(name) for name, column in _COUNTS.items()}
        for column in PRESSURES.values():
            stalled = levels.get(column) if change.first else change.rate(column)
            row[column] = None if stalled is None else min(stalled, 1.0)
        return row | self._cpu_shares(reading.cpus)

    def _cpu_shares(self, cpus: dict[str, list[float]]) -> Row:
        before, self._cpus = self._cpus, cpus
        spent = []
        for name, times in cpus.items():
            gains = [now - then for now, then in zip(times, before.get(name, ()), strict=False)]
            # Idle and iowait time may step back on a running kernel. User and system time do so at a reboot.
            if gains and min(gains[:3]) >= 0 and sum(gains) > 0:
                spent.append(gains)
        if not spent:
            return {}
        modes = dict(zip(CPU_MODES, map(sum, zip(*spent, strict=True)), strict=True))
        everything = sum(modes.values())
        return {
            "cpu_busy": share(max(1 - (modes["idle"] + modes["iowait"]) / everything, 0)),
            **{f"cpu_{mode}": share(modes[mode] / everything) for mode in CPU_MODES[4:]},
            "busiest_cpu_irq": share(max((gains[5] + gains[6]) / sum(gains) for gains in spent)),
        }


class System:
    def __init__(self, root: str) -> None:
        self._proc = f"{root}/proc"
        self._rows = HostRows()

    def __call__(self) -> Rows:
        now = time.monotonic()
        reading = Reading()
        stat = self._read("stat")
        reading.cpus = {name: list(map(float, times.split())) for name, times in _CPU.findall(stat)}
        for name, count in _STAT.findall(stat):
            (reading.counters if name in _RATES else reading.levels)[name] = int(count)
        if waits := _SCHEDULER.findall(self._read("schedstat")):
            reading.counters["run_queue_wait"] = sum(int(nanoseconds) for nanoseconds, _ in waits) / 1e9
            reading.counters["time_slices"] = sum(int(slices) for _, slices in waits)
        for resource in ("cpu", "memory", "io", "irq"):
            for kind, recent, microseconds in _PRESSURE.findall(self._read(f"pressure/{resource}")):
                if column := PRESSURES.get((resource, kind)):
                    reading.counters[column] = int(microseconds) / 1e6
                    percent = leading_number(recent)
                    reading.levels[column] = percent and percent / 100
        meminfo, vmstat = self._read("meminfo"), self._read("vmstat")
        reading.levels |= {
            name: kb * 1024 for name in MEMORY if (kb := _after(meminfo, f"{name}:")) is not None
        }
        reading.counters |= {name: n for name in _COUNTS if (n := _after(vmstat, f"{name} ")) is not None}
        if not (reading.cpus or reading.counters or reading.levels):
            raise AbsentError("no proc/stat, proc/meminfo or proc/pressure")
        return [(HOST_SAMPLES, self._rows.row(now, reading))]

    def _read(self, name: str) -> str:
        return "\n" + (read_text(f"{self._proc}/{name}") or "")


def _after(text: str, label: str) -> int | None:
    words = text.partition(f"\n{label}")[2][:64].split()
    return to_count(words[0]) if words else None
