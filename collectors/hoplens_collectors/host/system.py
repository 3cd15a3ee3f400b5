"""CPUs, pressure stalls and memory."""

import operator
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
_ALL_CPUS = re.compile(r"\ncpu((?: +\d{1,20}){8})")
_IRQ_TIME = re.compile(r"\ncpu\d++ \d++ \d++ \d++ \d++ \d++ (\d{1,20}+) (\d{1,20}+)")
_SCHEDULER = re.compile(r"\ncpu[^\n]* (\d{1,20}+) (\d{1,20}+)")
_PRESSURE = re.compile(r"(some|full) avg10=(\S+) .* total=(\d{1,20})")


@dataclass
class Reading:
    """What proc/ or node_exporter says at one time."""

    cpu_time: list[float] = field(default_factory=list)
    """The time of all CPUs in each of `CPU_MODES`, in any unit."""
    irq_time: list[float] = field(default_factory=list)
    """The time of each CPU in interrupts and softirqs, in the same unit."""
    counters: dict[str, float | None] = field(default_factory=dict)
    """Under their names in proc/, and stalls and `run_queue_wait` in seconds."""
    levels: dict[str, float | None] = field(default_factory=dict)


class HostRows:
    def __init__(self) -> None:
        self._counters = Counters(wrap=False)
        self._before = Reading()

    def row(self, clock: float | None, reading: Reading) -> Row:
        self._counters.start_round(clock)
        change = self._counters.change("host", reading.counters)
        levels = reading.levels
        swap, free = levels.get("SwapTotal"), levels.get("SwapFree")
        row: Row = {
            "interval_s": change.seconds,
            "cpus": len(reading.irq_time) or None,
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
        return row | self._cpu_shares(reading)

    def _cpu_shares(self, reading: Reading) -> Row:
        before, self._before = self._before, reading
        gains = list(map(operator.sub, reading.cpu_time, before.cpu_time))
        everything = sum(gains)
        # Idle and iowait time may step back on a running kernel. User and system time do so at a reboot.
        if everything <= 0 or min(gains[:3]) < 0 or len(reading.irq_time) != len(before.irq_time):
            return {}
        shares = {mode: gain / everything for mode, gain in zip(CPU_MODES, gains, strict=True)}
        busiest = max(map(operator.sub, reading.irq_time, before.irq_time), default=-1)
        return {
            "cpu_busy": share(max(1 - shares["idle"] - shares["iowait"], 0)),
            **{f"cpu_{mode}": share(shares[mode]) for mode in CPU_MODES[4:]},
            "busiest_cpu_irq": None
            if busiest < 0
            else min(busiest * len(reading.irq_time) / everything, 1.0),
        }


class System:
    def __init__(self, root: str) -> None:
        self._proc = f"{root}/proc"
        self._rows = HostRows()

    def __call__(self) -> Rows:
        now = time.monotonic()
        reading = Reading()
        stat = self._read("stat")
        if times := _ALL_CPUS.match(stat):
            reading.cpu_time = list(map(float, times[1].split()))
        reading.irq_time = [int(hard) + int(soft) for hard, soft in _IRQ_TIME.findall(stat)]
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
        if reading == Reading():
            raise AbsentError("no proc/stat, proc/meminfo or proc/pressure")
        return [(HOST_SAMPLES, self._rows.row(now, reading))]

    def _read(self, name: str) -> str:
        return "\n" + (read_text(f"{self._proc}/{name}") or "")


def _after(text: str, label: str) -> int | None:
    words = text.partition(f"\n{label}")[2][:64].split()
    return to_count(words[0]) if words else None
