"""The live stack under seeded faults: does memory stay flat, and do the rows add up?

    python -m benchmarks.soak [--minutes 30] [--seed N] [--dir DIR]

It runs the lab's broker and ClickHouse, and two each of workers, packet collectors and host collectors. One
of each pair is killed and has its clock stepped. The other lives throughout, so that a leak would show.
Faults come one at a time, in shuffled rounds of all kinds. It exits 1 if anything does not add up.
"""

import argparse
import os
import random
import re
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from benchmarks.support.soak_ledger import Ledger, Run
from benchmarks.support.soak_traffic import Traffic
from benchmarks.support.soak_witness import CLOCK
from hoplens.lab.process import Child
from tests.support import machines
from tests.support.stack import Stack, wait_for

_STEPS_S = (5, -5, 90, -90, 3600, -3600)
_PARTS = 6
_FLAT = 1.1
"""The most that memory may grow from the third sixth of a run to the last."""
_JUDGED_FROM_MINUTES = 20
_SETTLE_S = 240


class Member:
    """A worker or a collector, through all its lives."""

    def __init__(self, stack: Stack, name: str, arguments: list[object], rng: random.Random) -> None:
        self.name, self.runs = name, list[Run]()
        self.folder = stack.folder / name.replace(" ", "-")
        self.folder.mkdir()
        self._stack, self._arguments, self._rng = stack, arguments, rng
        self._traffic: Traffic | None = None
        self._error_ns = 0
        (self.folder / "clock").write_bytes(CLOCK.pack(0))
        self.start()

    def start(self) -> None:
        arguments = [*self._arguments, "--listen", 0]
        if "packets" in arguments:
            self._traffic = Traffic(self.folder, self._rng.getrandbits(32), lambda: self._error_ns)
            arguments += [f"--tap={tap}={path}" for tap, path in self._traffic.paths.items()]
        env = {"HOPLENS_SPOOL_DIR": str(self.folder / "spool"), "HOPLENS_SPOOL_MB": "1"}
        witness = [sys.executable, "-m", "benchmarks.support.soak_witness", str(self.folder)]
        self.command = self._stack.run(*arguments, env=env, prefix=witness)
        self.runs.append(Run(self.folder / f"{self.command.pid}.sent"))
        note(f"{self.name} is {self.command.name}")
        self.command.get("/healthz")
        if self._traffic:
            self.runs[-1].asked = self._traffic.asked
            self._traffic.start()

    def set_clock(self, error_s: int) -> None:
        self._error_ns = error_s * 10**9
        with (self.folder / "clock").open("r+b") as file:
            file.write(CLOCK.pack(self._error_ns))

    def dropped(self) -> Counter[str]:
        series = r'(?m)^hoplens_collector_dropped_rows_total\{reason="(\w+)"\} (\S+)$'
        return Counter({why: float(n) for why, n in re.findall(series, self.command.get("/metrics")[1])})

    def wait_recovered(self) -> None:
        self.command.healthy()
        wait_for(lambda: not self.command.metric("hoplens_collector_spool_bytes"), f"{self.name}'s spool")

    def kill(self) -> None:
        self.runs[-1].dropped = self.dropped()
        self.runs[-1].killed_at = time.monotonic()
        self.command.stop(signal.SIGKILL)
        if self._traffic:
            self._traffic.end(is_read=False)

    def end(self) -> None:
        self.runs[-1].dropped = self.dropped()
        if self._traffic:
            self._traffic.end(is_read=True)
        else:
            self.command.send(signal.SIGTERM)
        self.command.finish()


class Soak:
    def __init__(self, stack: Stack, seed: int) -> None:
        self.stack, self._rng = stack, random.Random(seed)
        self.faults: Counter[str] = Counter()
        self._steps: dict[str, list[int]] = defaultdict(list)
        nodes = 'nodes.steady.addresses = "10.0.2.1"\nnodes.troubled.addresses = "10.0.2.2"'
        site = stack.site(nodes, takeover_s=10, checkpoint_s=5, step_s=2)
        root = stack.folder / "root"
        machines.write(root, machines.rnic("mlx5_0"))
        (root / "proc").symlink_to("/proc")
        self.members: dict[str, Member] = {}
        for life in ("steady", "troubled"):
            for kind, arguments in {
                "worker": ["worker"],
                "host": ["collect", "host", "--node", life, "--root", root, "--interval", 0.5],
                "packets": ["collect", "packets", "--server", ":8000"],
            }.items():
                name, rng = f"{life} {kind}", random.Random(self._rng.random())
                self.members[name] = Member(stack, name, [*arguments, "--config", site], rng)
        self.collectors = [member for name, member in self.members.items() if "worker" not in name]

    def processes(self) -> dict[str, Child]:
        members = {name: member.command for name, member in self.members.items()}
        return members | {"Kafka": self.stack.broker, "ClickHouse": self.stack.database}

    def recover(self) -> None:
        for member in self.members.values():
            member.wait_recovered()

    def trouble(self, deadline: float) -> None:
        kinds: dict[str, Callable[[], None]] = {
            "kill Kafka": partial(self._kill_service, self.stack.broker),
            "kill ClickHouse": partial(self._kill_service, self.stack.database),
            "stop worker": partial(self._restart, self.members["troubled worker"]),
            "fill the spools": self._fill_spools,
            "kill the collectors while Kafka is frozen": self._kill_in_outage,
        }
        for kind in ("worker", "host", "packets"):
            kinds[f"kill {kind}"] = partial(self._kill, self.members[f"troubled {kind}"])
            kinds[f"step the clock of {kind}"] = partial(self._step_clock, self.members[f"troubled {kind}"])
        while True:
            for name in self._rng.sample(sorted(kinds), len(kinds)):
                time.sleep(self._rng.uniform(2, 10))
                if time.monotonic() > deadline:
                    return
                note(name)
                self.faults[name] += 1
                kinds[name]()
                self.recover()

    def _kill(self, member: Member) -> None:
        member.kill()
        time.sleep(self._rng.uniform(0, 10))
        member.start()

    def _restart(self, member: Member) -> None:
        member.end()
        member.start()

    def _kill_service(self, service: Child) -> None:
        service.stop(signal.SIGKILL)
        time.sleep(self._rng.uniform(0, 10))
        service.start()
        service.wait_ready()

    def _fill_spools(self) -> None:
        """Kafka stays away until a packet collector has dropped rows."""
        member = self.members["troubled packets"]
        before = member.dropped()["spool_full"]
        self.stack.broker.stop(signal.SIGKILL)
        wait_for(lambda: member.dropped()["spool_full"] > before, "the spool to fill")
        self.stack.broker.start()
        self.stack.broker.wait_ready()

    def _kill_in_outage(self) -> None:
        troubled = [self.members["troubled packets"], self.members["troubled host"]]
        self.stack.broker.send(signal.SIGSTOP)
        time.sleep(self._rng.uniform(5, 10))
        for member in troubled:
            member.kill()
        self.stack.broker.send(signal.SIGCONT)
        for member in troubled:
            member.start()

    def _step_clock(self, member: Member) -> None:
        """Away, and later back, as when NTP puts it right."""
        steps = self._steps[member.name]
        steps += [] if steps else self._rng.sample(_STEPS_S, len(_STEPS_S))
        note(f"by {steps[-1]:+} s")
        member.set_clock(steps.pop())
        time.sleep(self._rng.uniform(5, 20))
        member.set_clock(0)


class Memory(threading.Thread):
    """Each process's resident memory, every 5 s."""

    def __init__(self, processes: Callable[[], dict[str, Child]]) -> None:
        super().__init__(daemon=True)
        self.done = threading.Event()
        self._processes = processes
        self._samples: dict[str, list[float]] = defaultdict(list)

    def run(self) -> None:
        while not self.done.wait(5):
            for name, child in self._processes().items():
                with suppress(OSError):
                    if pages := int(Path(f"/proc/{child.pid}/statm").read_text().split()[1]):
                        self._samples[name].append(pages * os.sysconf("SC_PAGESIZE") / 2**20)

    def medians(self, name: str) -> list[float]:
        samples = self._samples[name]
        cuts = [len(samples) * part // _PARTS for part in range(_PARTS)]
        return [statistics.median(samples[cut : cut + len(samples) // _PARTS + 1]) for cut in cuts]

    def problems(self) -> list[str]:
        growth = {name: self.medians(name)[-1] / self.medians(name)[2] for name in self._samples}
        return [f"{name} grew {x:.2f} times" for name, x in growth.items() if "steady" in name and x > _FLAT]

    def table(self) -> str:
        rows = [["Resident MiB: median by sixth of the run", *range(1, _PARTS + 1), "Peak"], ["---"] * 8]
        rows += [[n, *map(round, self.medians(n)), round(max(s))] for n, s in self._samples.items()]
        return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def note(text: str) -> None:
    print(f"{time.strftime('%T')} {text}", file=sys.stderr, flush=True)


def run(folder: Path, minutes: float, seed: int) -> list[str]:
    with ExitStack() as running:
        stack = Stack(folder)
        running.callback(stack.close)
        soak = Soak(stack, seed)
        soak.recover()
        memory, began = Memory(soak.processes), time.monotonic()
        memory.start()
        soak.trouble(began + 60 * minutes)
        memory.done.set()
        print(f"{(time.monotonic() - began) / 60:.1f} minutes, seed {seed}\n\n| Fault | Times |\n|---|---|")
        print("".join(f"| {name} | {times} |\n" for name, times in sorted(soak.faults.items())))
        print(memory.table(), end="\n\n", flush=True)
        for member in soak.collectors:
            member.end()
        ledger = Ledger(stack, [life for member in soak.collectors for life in member.runs])
        deadline = time.monotonic() + _SETTLE_S
        while (problems := ledger.problems()) and time.monotonic() < deadline:
            note(f"waiting: {'; '.join(problems)}")
            time.sleep(15)
        print(ledger.table(), end="\n\n")
    return problems + (memory.problems() if minutes >= _JUDGED_FROM_MINUTES else [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--dir", type=Path, help="A new folder in which logs and data are kept")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="hoplens-soak-") as scratch:
        if options.dir:
            options.dir.mkdir(parents=True)
        problems = run(options.dir or Path(scratch), options.minutes, options.seed)
    print("\n".join(f"- FAILED: {problem}" for problem in problems) or "Everything adds up.")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
