"""The highest rate at which `hoplens collect packets` and tcpdump lose nothing, on the same veth pair.

One core sends 5,000 TLS streams, and the capturing programs have another. The sending core also fills their
rings, so it gives out before a program with a whole core does. Each is therefore tried again with a thirtieth
of its core, at a low priority beside a busy loop, and the rate at which it loses frames is narrowed down.

Run, as root: python -m benchmarks.capture [--seconds S] [--retries N]
"""

import argparse
import math
import os
import re
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks.support.captures import SERVER, write_capture
from benchmarks.support.pinned import HOPLENS, cpu_seconds, on_core, running, two_cores
from benchmarks.support.sender import Sender
from hoplens_collectors.publish.recording import read_recording
from hoplens_schemas.records.connections import CAPTURES
from tests.support.network import Network

# How many collectors share the interface. None stands for tcpdump.
TOOLS = {"`hoplens collect packets`": 1, "Two of them, with `--share`": 2, "`tcpdump -w /dev/null`": None}
RING_MB = 64
MOST_RATE = 1_000_000
# Beside a process of niceness 0, Linux gives one of 15 a weight of 36 to 1,024.
_NICENESS = 15
# tcpdump takes a block that is not full after a second.
_SETTLE_S = 1.2
_RING_HEADER_BYTES = 82


@dataclass(frozen=True)
class Trial:
    rate: float
    """As sent."""
    seconds: float
    lost: int
    core_share: float
    """Of the busiest process, until it had caught up."""


class Bench:
    def __init__(self, network: Network, folder: Path, core: int, seconds: float) -> None:
        self._network, self._folder, self._core, self._seconds = network, folder, core, seconds
        port = network.inside("client", lambda: socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0))
        network.enter_context(port)
        network.inside("client", lambda: port.bind(("eth0", 0)))
        write_capture(folder / "traffic.pcap", 5000, int(MOST_RATE * seconds), tls=True)
        self._sender = Sender(port, folder / "traffic.pcap")
        self.ring_frames = (RING_MB << 20) / (self._sender.mean_frame_bytes + _RING_HEADER_BYTES)

    def trial(self, tool: str, rate: float, *, starved: bool) -> Trial:
        shares = TOOLS[tool]
        outs = [self._folder / f"rows{number}" for number in range(shares or 0)]
        for out in outs:
            out.unlink(missing_ok=True)
        with ExitStack() as stack:
            processes = [stack.enter_context(running(*start)) for start in self._commands(outs)]
            before_s = [cpu_seconds(process.pid) for process in processes]
            with ExitStack() as rivalry:
                if starved:
                    self._starve(processes, rivalry)
                sent, seconds = self._sender.send(rate, self._seconds)
            time.sleep(_SETTLE_S)
            used_s = max(cpu_seconds(p.pid) - was for p, was in zip(processes, before_s, strict=True))
            processes[0].terminate()
            said = processes[0].stdout.read()
        seen = sum(map(_frames_in, outs)) if shares else int(re.search(r"(\d+) packets captured", said)[1])
        trial = Trial(sent / seconds, seconds, sent - seen, used_s / seconds)
        share = "A thirtieth" if starved else "All"
        print(
            f"| {tool} | {share} | {trial.rate:,.0f} | {trial.lost:,} | {trial.core_share:.1%} |", flush=True
        )
        return trial

    def _commands(self, outs: list[Path]) -> list[tuple[list[str], str]]:
        """Each with what it says when it is ready."""
        prefix = [*self._network.prefix("switch"), *on_core(self._core)]
        if not outs:
            return [
                ([*prefix, *f"tcpdump -n -i edge -B {RING_MB << 10} -w /dev/null".split()], "listening on")
            ]
        options = f"--tap edge=edge --ring-mb {RING_MB // len(outs)} --server {SERVER} --link-rate 100Gbit"
        command = [*prefix, *HOPLENS, "collect", "packets", *options.split(), "--listen", "0"]
        return [
            ([*command, "--out", str(out), *[f"--share={k}/{len(outs)}"] * (len(outs) > 1)], "capturing on")
            for k, out in enumerate(outs, 1)
        ]

    def _starve(self, processes: list[subprocess.Popen[str]], stack: ExitStack) -> None:
        for process in processes:
            for thread in os.listdir(f"/proc/{process.pid}/task"):
                os.setpriority(os.PRIO_PROCESS, int(thread), _NICENESS)
            stack.callback(os.setpriority, os.PRIO_PROCESS, process.pid, 0)
        stack.enter_context(
            running(on_core(self._core, "sh", "-c", "echo busy; while :; do :; done"), "busy")
        )


def _frames_in(recording: Path) -> int:
    batches = (message.batch for message in read_recording(recording) if message.batch)
    return sum(sum(batch.table["frames"].to_pylist()) for batch in batches if batch.record is CAPTURES)


def search(bench: Bench, tool: str, *, starved: bool, retries: int) -> str:
    """The table's cells: the best rate without a loss, that less a ring's worth, and the least with one."""
    top = bench.trial(tool, math.inf, starved=starved)
    best, failed = (None, top.rate) if top.lost else (top, 0.0)
    # What it took in while overloaded is a good first guess.
    rate = top.rate - top.lost / top.seconds
    for _ in range(retries if failed else 0):
        trial = bench.trial(tool, rate, starved=starved)
        best, failed = (best, min(failed, trial.rate)) if trial.lost else (trial, failed)
        rate = min((best.rate + failed) / 2, 1.2 * best.rate) if best else 0.8 * failed
    above = f"{failed:,.0f}" if failed else "The sender can do no more"
    if best is None:
        return f"None was found | | {above}"
    return f"{best.rate:,.0f} | {max(best.rate - bench.ring_frames / best.seconds, 0):,.0f} | {above}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="of each trial")
    parser.add_argument("--retries", type=int, default=4, help="trials after the first that loses frames")
    args = parser.parse_args()
    own, other = two_cores("tcpdump")
    os.sched_setaffinity(0, {own})
    with tempfile.TemporaryDirectory() as folder, Network() as network:
        for role in ("client", "switch"):
            # Else the ends would send frames of their own.
            quiet = "echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6"
            subprocess.run([*network.prefix(role), "sh", "-c", quiet], check=True)
        bench = Bench(network, Path(folder), other, args.seconds)
        print("| Tool | Of a core, each | Packets a second | Lost | Core used, each |\n|---|---|---|---|---|")
        lines = [
            f"| {tool} | {share} | {search(bench, tool, starved=starved, retries=args.retries * starved)} |"
            for share, starved in (("All", False), ("A thirtieth", True))
            for tool in TOOLS
        ]
    print("\n| Tool | Of a core, each | Highest rate without a loss | Less a full ring | Lowest with one |")
    print("|---|---|---|---|---|", *lines, sep="\n")


if __name__ == "__main__":
    main()
