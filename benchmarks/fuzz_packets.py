"""Fuzzes the capture readers and the compiled packet engine. The same seed and case give the same input.

The inputs of tests/collectors/packets, which cover each format and protocol, are what it mutates. A find is a
crash, a hang, a reach out of bounds, an exception other than InputError, a leaked row or a frame not counted.

Run: python -m benchmarks.fuzz_packets [captures | protocols] [--minutes M] [--seed N] [--case N]
"""

import argparse
import contextlib
import io
import logging
import multiprocessing
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from benchmarks.support import mutations
from benchmarks.support.mutations import Frame
from hoplens_collectors.packets import files
from hoplens_collectors.packets.collector import PacketCollector
from hoplens_collectors.packets.files.steps import SteadyClock
from hoplens_collectors.packets.frames import FRAME, NO_VLAN, Frames
from hoplens_schemas import wire
from hoplens_schemas.errors import InputError
from hoplens_schemas.site import Site
from tests.support import needs

TESTS = Path(__file__).parents[1] / "tests" / "collectors" / "packets"
PARTS = ("wire", "tcp", "http1", "http2", "tls", "tls_http2", "dynamo", "failures", "names")
PARTS += ("storage", "roce", "bursts", "files")
INPUTS_PER_CASE = 32
"""They share an engine, so each also meets the state that those before it left."""
HANG_CPU_S = 20
MOST_MEGABYTES = 2000
_SEED_FRAMES, _SEED_BYTES = 150, 100_000
SITES = (
    Site(),
    Site(capture={"tenant_header": "x-tenant"}),
    Site(link_rate="1Mbit"),
    Site(link_rate="1Mbit", capture={"max_flows": 2, "stall_s": 3, "answer_s": 3}),
    Site(storage_servers=["0.0.0.0/0", "::/0"]),
    *(Site(taps={"edge": {"timestamps": kind}}) for kind in ("arista", "metamako")),
)


class Seeds:
    """A pytest plugin that keeps the frames that tests feed to an engine, and the files that they read."""

    def __init__(self) -> None:
        self.traffic: dict[str, list[list[Frame]]] = defaultdict(list)
        self.files: list[bytes] = []

    @pytest.fixture(autouse=True)
    def keep_inputs(self, request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
        feed, open_file = PacketCollector.feed, files.capture._open

        def keep_frames(collector: PacketCollector, frames: Frames) -> object:
            kept = [
                Frame(ns, frames.data[at : at + size].tobytes(), length - size, link_type)
                for ns, at, size, length, link_type, _ in frames.index[:_SEED_FRAMES].tolist()
            ]
            if kept and sum(len(frame.data) for frame in kept) < _SEED_BYTES:
                self.traffic[request.path.stem].append(kept)
            return feed(collector, frames)

        def keep_file(location: str, *arguments: object, **options: object) -> object:
            path = Path(location)
            if path.is_file() and path.stat().st_size < _SEED_BYTES:
                content = path.read_bytes()
                if mutations.is_plain_capture(content) and content not in self.files:
                    self.files.append(content)
            return open_file(location, *arguments, **options)

        monkeypatch.setattr(PacketCollector, "feed", keep_frames)
        monkeypatch.setattr(files.capture, "_open", keep_file)

    def gather(self) -> None:
        # Inputs from outside the repository would make a seed mean something else where they are missing.
        needs.shared = lambda *parts: pytest.skip("not in the repository")
        arguments = ["-q", *(str(TESTS / f"test_{part}.py") for part in PARTS)]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            if pytest.main(arguments, [self]):
                raise SystemExit(output.getvalue())

    def pick(self, rng: random.Random) -> list[Frame]:
        return rng.choice(rng.choice(list(self.traffic.values())))


def as_block(frames: list[Frame]) -> Frames:
    index, at = [], 0
    for frame in frames:
        size = len(frame.data)
        index.append((frame.time, at, size, min(size + frame.missing, 2**31 - 1), frame.link_type, NO_VLAN))
        at += size
    return Frames(np.frombuffer(bytearray().join(f.data for f in frames), np.uint8), np.array(index, FRAME))


def protocols(seeds: Seeds, rng: random.Random, folder: Path):
    frames, offset = [], 0
    for _ in range(INPUTS_PER_CASE):
        traffic = mutations.of_traffic(seeds.pick(rng), seeds.pick(rng), rng)
        frames += [frame._replace(time=frame.time + offset) for frame in traffic]
        offset += rng.choice([0, 10**9, 10**10, 2 * 10**11])
    yield as_block(frames)


def captures(seeds: Seeds, rng: random.Random, folder: Path):
    for _ in range(INPUTS_PER_CASE):
        paths = [folder / name for name in rng.choice([["input"], ["rx", "tx"]])]
        for path in paths:
            path.write_bytes(mutations.of_file(rng.choice(seeds.files), rng.choice(seeds.files), rng))
        with contextlib.suppress(InputError):
            for frames in SteadyClock(files.Capture(tuple(map(str, paths))), [], lambda *_: None).blocks():
                ends = frames.index["offset"] + frames.index["captured"]
                assert (frames.index["captured"] >= 0).all() and (ends <= len(frames.data)).all()  # noqa: PT018
                yield frames


TARGETS = {"captures": captures, "protocols": protocols}


def run_case(target: str, seeds: Seeds, seed: int, case: int, folder: Path) -> int:
    """Returns the number of frames."""
    rng = random.Random(f"{target} {seed} {case}")
    collector, fed = PacketCollector("edge", rng.choice(SITES), headers_mb=1), 0
    for frames in TARGETS[target](seeds, rng, folder):
        fed += len(frames.index)
        collector.absorb(frames)
    batches = collector.finish().batches
    assert not collector.faults, "the engine reached out of bounds"
    for pool in ("flows", "exchanges", "blocks", "header_tables", "bursts"):
        assert not collector._engine[pool]["live"], f"rows of {pool} leaked"
    counts = [batch.table["frames"].to_numpy().sum() for batch in batches if batch.record.name == "captures"]
    assert sum(counts) == fed, "frames went uncounted"
    for batch in batches:
        wire.decode(wire.encode(wire.Message("fuzz", 0, 0, batch)))
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < MOST_MEGABYTES << 10, (
        "it took too much memory"
    )
    return fed


def fuzz(target: str, seeds: Seeds, seed: int, minutes: float, folder: Path) -> tuple[float, int, int, int]:
    """The CPU minutes, inputs, frames and finds. Cases run in a child, and Ctrl-C stops early."""
    context = multiprocessing.get_context("fork")
    case, frames, spent_s = context.RawValue("q"), context.RawValue("q"), context.RawValue("d")

    stopped = context.RawValue("b")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(stopped, "value", 1))

    def going() -> bool:
        return spent_s.value < 60 * minutes and not stopped.value

    def work() -> None:
        while going():
            began = time.process_time()
            signal.setitimer(signal.ITIMER_VIRTUAL, HANG_CPU_S)
            try:
                frames.value += run_case(target, seeds, seed, case.value, folder)
            except Exception:
                traceback.print_exc(limit=-3)
                raise SystemExit(1) from None
            finally:
                spent_s.value += time.process_time() - began
            case.value += 1

    finds = 0
    while going():
        child = context.Process(target=work, daemon=True)
        child.start()
        child.join()
        if child.exitcode:
            cause = signal.Signals(-child.exitcode).name if child.exitcode < 0 else "see above"
            print(f"find: {target} --seed {seed} --case {case.value} ({cause})", file=sys.stderr, flush=True)
            spent_s.value += HANG_CPU_S if child.exitcode == -signal.SIGVTALRM else 0
            case.value += 1
            finds += 1
    return spent_s.value / 60, case.value * INPUTS_PER_CASE, frames.value, finds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", choices=TARGETS)
    parser.add_argument("--minutes", type=float, default=2, help="of CPU time, for each target")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--case", type=int, help="run this case alone")
    args = parser.parse_args()
    seeds, targets = Seeds(), [args.target] if args.target else list(TARGETS)
    seeds.gather()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        if args.case is not None:
            for target in targets:
                run_case(target, seeds, args.seed, args.case, Path(folder))
            return
        print("| Parsers of | Seed | CPU minutes | Inputs | Frames | Finds |\n|---|---|---|---|---|---|")
        found = 0
        for target in targets:
            minutes, inputs, frames, finds = fuzz(target, seeds, args.seed, args.minutes, Path(folder))
            print(
                f"| {target} | {args.seed} | {minutes:.1f} | {inputs:,} | {frames:,} | {finds} |", flush=True
            )
            found += finds
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
