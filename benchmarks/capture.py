"""The highest rate at which `hoplens collect packets` and tcpdump lose nothing, on the same veth pair.

tcpreplay sends 5,000 TLS streams from one core, and the capturing program has another. The rate doubles until
a frame is lost or the sender is at its limit, and a loss is then narrowed down.

Run, as root: python -m benchmarks.capture [--seconds S] [--rounds N]
"""

import argparse
import re
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.support.captures import SERVER, write_capture
from benchmarks.support.pinned import HOPLENS, cpu_seconds, on_core, running, two_cores
from hoplens_collectors.publish.recording import read_recording
from hoplens_schemas.records.connections import CAPTURES
from tests.support.network import Network

OURS, PEER = "`hoplens collect packets`", "`tcpdump -w /dev/null`"
RING_MB = 64
FIRST_RATE = 200_000
MOST_PACKETS = 5_000_000
_HALVINGS = 2
# tcpdump takes a block that is not full after a second.
_SETTLE_S = 1.5


@dataclass(frozen=True)
class Trial:
    rate: float
    """As sent."""
    lost: int
    core_share: float


class Bench:
    def __init__(self, network: Network, folder: Path, cores: tuple[int, int], seconds: float) -> None:
        self._network, self._cores, self._seconds = network, cores, seconds
        self._traffic, self._rows = folder / "traffic.pcap", folder / "rows"
        write_capture(self._traffic, 5000, MOST_PACKETS, tls=True)

    def trial(self, tool: str, rate: int) -> Trial:
        self._rows.unlink(missing_ok=True)
        command, ready = (
            ["tcpdump", "-n", "-i", "edge", "-B", RING_MB << 10, "-w", "/dev/null"],
            "listening on",
        )
        if tool == OURS:
            command = [*HOPLENS, "collect", "packets", "--tap", "edge=edge", "--ring-mb", RING_MB]
            command += ["--server", SERVER, "--link-rate", "100Gbit", "--out", self._rows]
            ready = "capturing on"
        with running([*self._network.prefix("switch"), *on_core(self._cores[1], *command)], ready) as process:
            # The collector's first rows load more of its libraries.
            self._send(1000, 1000)
            began_s = cpu_seconds(process)
            sent, seconds = self._send(rate, min(int(rate * self._seconds), MOST_PACKETS))
            time.sleep(_SETTLE_S)
            used_s = cpu_seconds(process) - began_s
            process.terminate()
            said = process.stderr.read()
        seen = (
            self._frames_published() if tool == OURS else int(re.search(r"(\d+) packets captured", said)[1])
        )
        trial = Trial(sent / seconds, sent + 1000 - seen, used_s / seconds)
        print(
            f"| {tool} | {rate:,} | {trial.rate:,.0f} | {trial.lost:,} | {trial.core_share:.0%} |", flush=True
        )
        return trial

    def _send(self, rate: int, count: int) -> tuple[int, float]:
        options = [f"--pps={rate}", f"--pps-multi={rate // 1000}", f"--limit={count}", "--no-flow-stats"]
        replay = on_core(self._cores[0], "tcpreplay", "-i", "eth0", *options, self._traffic)
        said = subprocess.check_output([*self._network.prefix("client"), *replay], text=True)
        sent, seconds = re.search(r"Actual: (\d+) packets .* in ([\d.]+) seconds", said).groups()
        return int(sent), float(seconds)

    def _frames_published(self) -> int:
        batches = (message.batch for message in read_recording(self._rows) if message.batch)
        return sum(sum(batch.table["frames"].to_pylist()) for batch in batches if batch.record is CAPTURES)


def search(bench: Bench, rounds: int) -> dict[str, tuple[float, str]]:
    """For each tool, the best rate at which no round lost a frame, and what ended the search."""
    best = dict.fromkeys((OURS, PEER), (0.0, ""))
    rates, passed, failed = dict.fromkeys(best, FIRST_RATE), dict.fromkeys(best, 0), {}
    halvings = dict.fromkeys(best, _HALVINGS)
    while rates:
        results = [{tool: bench.trial(tool, rate) for tool, rate in rates.items()} for _ in range(rounds)]
        for tool, rate in list(rates.items()):
            reached = min(result[tool].rate for result in results)
            if any(result[tool].lost for result in results):
                failed[tool] = rate
            else:
                passed[tool], best[tool] = rate, (max(reached, best[tool][0]), "")
            halvings[tool] -= tool in failed
            rates[tool] = (passed[tool] + failed[tool]) // 2 if tool in failed else 2 * rate
            if halvings[tool] < 0 or (tool not in failed and reached < 0.9 * rate):
                best[tool] = best[tool][0], "Lost frames" if tool in failed else "The sender can do no more"
                del rates[tool]
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=6, help="of each trial")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    cores = two_cores("tcpreplay", "tcpdump")
    with tempfile.TemporaryDirectory() as folder, Network() as network:
        for role in ("client", "switch"):
            # Else the ends would send frames of their own.
            quiet = "echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6"
            subprocess.run([*network.prefix(role), "sh", "-c", quiet], check=True)
        print("| Tool | Packets a second asked | Sent | Lost | Its core's use |\n|---|---|---|---|---|")
        best = search(Bench(network, Path(folder), cores, args.seconds), args.rounds)
    print("\n| Tool | Highest rate without a loss | Above it |\n|---|---|---|")
    for tool, (rate, reason) in best.items():
        print(f"| {tool} | {rate:,.0f} | {reason} |")


if __name__ == "__main__":
    main()
