"""Workers with all stages on, from the real Kafka to ClickHouse, beside a Faust agent that decodes JSON.

python -m benchmarks.worker [backlog] [paced] [four] [proxy] [scale] [--nodes 32] [--save costs.json]

Workers are warmed up, frozen while the rest of the cluster's time is published, and measured until all is
stored. Their time is that of the whole process. The peer runs right after each load.
"""

import argparse
import contextlib
import itertools
import json
import operator
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from confluent_kafka import Producer

from benchmarks.support.mix import TURNS_PER_S, Mix
from benchmarks.support.pinned import cpu_seconds, peak_bytes
from hoplens_collectors.publish.outlet import Letter
from hoplens_schemas import topics, wire
from hoplens_schemas.clock import MILLISECOND
from hoplens_schemas.kafka import Kafka, create_topics
from hoplens_schemas.records.exchanges import EXCHANGES
from hoplens_schemas.site.worker import Worker
from hoplens_streams.worker.messages import INTERNAL
from hoplens_streams.worker.shuffle import groups
from tests.support.stack import Command, Stack, wait_for

PARTS = ("backlog", "paced", "four", "proxy", "scale")
BACKLOG, LARGER, PACED = "backlog", "backlog, ten times the cluster", "at the cluster's pace"
FOUR, PROXIED = "backlog, four workers", "backlog, through a proxy"
UNITS = ("coordinator", "route", *(group.name for group in groups()))

_WARM_UP_S = 25
_PACED_S = 40
_PEER_RECORDS = 15_000
_PATIENCE_S = 3000
_STORED = """SELECT sum(bytes_on_disk) AS n FROM system.parts
WHERE active AND database = 'hoplens' AND table != 'checkpoints'"""


@dataclass
class Run:
    """What a load cost. Lists have an item for each worker."""

    rows: int
    nodes: int
    seconds: float
    """Of the cluster's time."""
    messages: int
    wall_s: float
    worker_s: list[float]
    unit_s: list[dict[str, list[float]]]
    """By kind of task, the CPU time of each partition."""
    clickhouse_s: float
    broker_s: float
    peak_mb: list[int]
    public_bytes: int
    internal_bytes: int
    stored_bytes: int
    peer_rate: float = 0

    @property
    def rate(self) -> float:
        return self.rows / sum(self.worker_s)


def run(stack: Stack, mix: Mix, turns: Iterable[list[Letter]], workers: int = 1, paced: float = 0) -> Run:
    """If `paced`, a second of the cluster and of the workers' intervals takes so many."""
    stack.reset()
    site = stack.folder / "site.toml"
    # The group must not give up on a frozen worker.
    settings = {name: getattr(Worker(), name) * (paced or 1) for name in ("step_s", "checkpoint_s")}
    settings["takeover_s"] = 300
    site.write_text(mix.site + "[worker]\n" + "".join(f"{name} = {s}\n" for name, s in settings.items()))
    started = [stack.run("worker", "--config", site) for _ in range(workers)]
    everything = 1 + Worker().partitions * (len(UNITS) - 1)

    def shared() -> bool:
        counts = [worker.healthy().metric("hoplens_worker_partitions") for worker in started]
        return all(counts) and sum(counts) == everything

    wait_for(shared, "a share each")
    turns = iter(turns)
    warm, _ = _publish(stack, itertools.islice(turns, _WARM_UP_S * TURNS_PER_S))
    wait_for(lambda: _total(started, "rows_in", '"route"') == warm and stack.count("sessions"), "the warm-up")
    units_before, sizes_before = [_unit_s(worker) for worker in started], _disk_bytes(stack)
    if not paced:
        with _frozen(started):
            rows, messages = _publish(stack, turns)
    measured = (*started, stack.database, stack.broker)
    before, began = [cpu_seconds(child.pid) for child in measured], time.monotonic()
    if paced:
        rows, messages = _publish(stack, _paced(itertools.islice(turns, _PACED_S * TURNS_PER_S), paced))
        # One that fell behind would take fewer and larger steps, and seem cheap.
        patience_s = 2 * settings["step_s"]
        wait_for(lambda: _total(started, "rows_in", '"route"') == warm + rows, "it to keep up", patience_s)
        time.sleep(settings["step_s"] / 2)
    else:
        # Asking the workers every second or two would add a tenth to their time.
        wait_for(lambda: time.sleep(1) or stack.count("requests_data") >= mix.requests, "them", _PATIENCE_S)
    *worker_s, clickhouse_s, broker_s = (
        cpu_seconds(c.pid) - s for c, s in zip(measured, before, strict=True)
    )
    wall_s = time.monotonic() - began
    assert paced or stack.count("requests") == mix.requests, "requests were lost or doubled"
    assert not any(w.metric("hoplens_worker_dead_letters_total") for w in started), "messages were set aside"
    units = [
        {name: list(map(operator.sub, seconds, earlier[name])) for name, seconds in _unit_s(worker).items()}
        for worker, earlier in zip(started, units_before, strict=True)
    ]
    sizes = (now - then for now, then in zip(_disk_bytes(stack), sizes_before, strict=True))
    load = rows, mix.nodes, _PACED_S if paced else mix.seconds - _WARM_UP_S, messages
    peaks = [peak_bytes(worker.pid) >> 20 for worker in started]
    return Run(*load, wall_s, worker_s, units, clickhouse_s, broker_s, peaks, *sizes)


def peer_rate(stack: Stack, turns: list[list[Letter]]) -> float:
    """The peer gets the mix's `exchanges`, from a producer that batches them."""
    stack.reset()
    topic, producer = "hoplens.peer", Producer(Kafka(stack.kafka).settings())
    create_topics(stack.admin(), {topic: 1}, Worker())
    batches = (wire.decode(letter.value).batch for turn in turns for letter in turn)
    rows = (row for b in batches if b and b.record is EXCHANGES for row in b.table.to_pylist())
    for row in itertools.islice(itertools.cycle(itertools.islice(rows, 1000)), _PEER_RECORDS):
        producer.produce(topic, json.dumps(row, default=lambda time: time.value).encode())
    producer.flush()
    command = [sys.executable, "-m", "benchmarks.support.json_agent", stack.kafka, topic, str(_PEER_RECORDS)]
    return float(subprocess.run(command, capture_output=True, check=True, timeout=_PATIENCE_S).stdout)


def _publish(stack: Stack, turns: Iterable[list[Letter]]) -> tuple[int, int]:
    """As collectors do. Each is a producer of its own, so no two messages share a batch."""
    settings = {"compression.type": "zstd", "batch.num.messages": 1, "partitioner": "murmur2_random"}
    producer = Producer(Kafka(stack.kafka).settings() | settings | {"message.max.bytes": 2_000_000})
    rows = messages = 0
    for number, turn in enumerate(turns):
        for letter in turn:
            age = topics.AGE_HEADER, b"%d" % ((time.time_ns() - letter.created_ns) // MILLISECOND)
            producer.produce(letter.topic, letter.value, letter.source.encode(), headers=[age])
        if number % TURNS_PER_S == 0:
            producer.flush()
        rows, messages = rows + sum(letter.rows for letter in turn), messages + len(turn)
    producer.flush()
    return rows, messages


def _paced(turns: Iterable[list[Letter]], second_s: float) -> Iterator[list[Letter]]:
    began = time.monotonic()
    for number, turn in enumerate(turns, 1):
        time.sleep(max(began + number * second_s / TURNS_PER_S - time.monotonic(), 0))
        yield turn


@contextlib.contextmanager
def _frozen(workers: list[Command]) -> Iterator[None]:
    for worker in workers:
        worker.send(signal.SIGSTOP)
    yield
    for worker in workers:
        worker.send(signal.SIGCONT)


def _total(workers: list[Command], counter: str, label: str) -> float:
    time.sleep(2)
    return sum(worker.metric(f"hoplens_worker_{counter}_total", label) for worker in workers)


def _unit_s(worker: Command) -> dict[str, list[float]]:
    series = r'(?m)^hoplens_worker_stage_seconds_total\{partition="(\d+)",stage="(\w+)"\} (\S+)$'
    units = {name: [0.0] * Worker().partitions for name in UNITS}
    for partition, name, seconds in re.findall(series, worker.get("/metrics")[1]):
        units[name][int(partition)] = float(seconds)
    return units


def _disk_bytes(stack: Stack) -> tuple[int, int, int]:
    """Of the collectors' topics, of the workers' own, and of the results in ClickHouse."""
    # The folders of deleted topics end otherwise, and may vanish meanwhile.
    files = list((stack.folder / "kafka").glob("hoplens.*[0-9]/*.log"))
    internal = sum(file.stat().st_size for file in files if file.parent.name.startswith(INTERNAL))
    return (
        sum(file.stat().st_size for file in files) - internal,
        internal,
        int(stack.store.rows(_STORED)[0]["n"]),
    )


def print_table(heads: list[str], rows: Iterable[list[str]]) -> None:
    print(
        "", *(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows)), sep="\n", flush=True
    )


def _show(runs: dict[str, Run]) -> None:
    def line(name: str, run: Run) -> list[str]:
        ratio = f"{run.rate / run.peer_rate:.1f}"
        others = (f"{seconds / run.rows * 1e6:.1f}" for seconds in (run.clickhouse_s, run.broker_s))
        sizes = f"{run.public_bytes / run.rows:.0f} + {run.internal_bytes / run.rows:.0f}"
        cost = f"{run.rate:,.0f}", ratio, f"{1e6 / run.rate:.1f}"
        return [name, f"{run.rows:,}", *cost, *others, sizes, str(max(run.peak_mb))]

    heads = ["Load", "Rows", "Rows per CPU-second", "Times the peer", "Workers, µs a row", "ClickHouse, µs"]
    print_table(
        [*heads, "Broker, µs", "Kafka bytes a row", "Peak MiB"], itertools.starmap(line, runs.items())
    )
    shares = []
    for name, run in runs.items():
        for number, (seconds, units) in enumerate(zip(run.worker_s, run.unit_s, strict=True), 1):
            tasks = [sum(partitions) for partitions in units.values()]
            parts = (*tasks, seconds - sum(tasks), seconds)
            shares.append([name, str(number), *(f"{part / sum(run.worker_s):.0%}" for part in parts)])
    print_table(["Load", "Worker", *UNITS, "Kafka, inserts, checkpoints", "All"], shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--nodes", type=int, default=32)
    parser.add_argument("--seconds", type=int, default=180, help="of the cluster's time")
    parser.add_argument("--slow", type=float, default=1, help="stretch `paced` so, on a busy machine")
    parser.add_argument("--save", type=Path, help="write the runs here, for benchmarks.sizing")
    arguments = parser.parse_args()
    parts, mix = arguments.parts or PARTS, Mix(arguments.nodes, arguments.seconds)
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no part is called {min(unknown)}")
    turns, runs = list(mix.letters()), dict[str, Run]()
    total = mix.rows.total()
    print_table(
        ["Record", "Share of rows"], ([name, f"{n / total:.1%}"] for name, n in mix.rows.most_common())
    )
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Stack(Path(folder))) as stack:
        larger, proxied = Mix(10 * mix.nodes, mix.seconds), Mix(mix.nodes, mix.seconds, proxied=True)
        loads = {
            "backlog": (BACKLOG, lambda: run(stack, mix, turns)),
            "paced": (PACED, lambda: run(stack, mix, turns, paced=arguments.slow)),
            "four": (FOUR, lambda: run(stack, mix, turns, workers=4)),
            "proxy": (PROXIED, lambda: run(stack, proxied, proxied.letters())),
            "scale": (LARGER, lambda: run(stack, larger, larger.letters())),
        }
        for name, measure in (loads[part] for part in parts):
            runs[name] = measure()
            runs[name].peer_rate = peer_rate(stack, turns)
            print(f"{name}: {runs[name].rate / runs[name].peer_rate:.1f} times the peer", file=sys.stderr)
            if arguments.save:
                arguments.save.write_text(json.dumps({name: asdict(one) for name, one in runs.items()}))
    _show(runs)


if __name__ == "__main__":
    main()
