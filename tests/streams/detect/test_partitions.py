"""The same rows, however the input is cut, ordered, partitioned and interrupted."""

import random

import numpy as np
import pytest

from benchmarks.support.fleet import rows, telemetry, trials
from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.gpu import GPU_EVENTS, GPU_SAMPLES
from hoplens_schemas.records.requests import ATTEMPTS
from hoplens_schemas.site import Site
from hoplens_streams.columns import integers
from hoplens_streams.detect.windows.stages import NodeWindows
from hoplens_streams.pipeline import STAGES, next_stage
from hoplens_streams.worker import snapshot
from tests.support import needs
from tests.support.detect import MIDNIGHT, at, batch, during, requests, rows_of, samples

SITE = Site.model_validate({"services": {"web": {"endpoints": "10.0.0.1", "objectives": {"ttft_ms": 500}}}})
FIRST = STAGES.index(NodeWindows)


@pytest.fixture(scope="module")
def given(request):
    needs.shared("public", "traces")
    trial = trials.make("Prefill twice as slow", 0, 0, replicas=4, start_s=200, kind=request.param)
    if request.param == "agents":
        trial.cluster.later_s = 200, 320
    hung = trial.cluster.replicas[min({0, 1} - trial.faulty)]
    hung.broken, hung.broken_s = "hangs", (330, 380)
    served = rows.batches(trial.cluster.serve(trial.requests), trial.cluster.replicas, True, 450, 0)
    served += telemetry.batches(trial.cluster.attempts, trial.cluster.replicas, 450, dcgm=True)
    busy = during(100, 170, {"utilization": 1}, "a", otherwise={"utilization": 0.2})
    slow = during(100, 170, {"cluster_ms": 900, "switch_ms": 70}, "a")
    assert rows.EPOCH_NS == MIDNIGHT
    return [
        *(
            Batch(ATTEMPTS, ATTEMPTS.conform(b.table)) if b.record.name == "matched_attempts" else b
            for b in served
        ),
        requests(300, lambda t, node: slow(t, node) | {"service": "web"}, nodes="ab", every_s=0.25),
        samples(GPU_SAMPLES, 300, lambda t, node: None if node == "b" and t > 200 else busy(t, node), "ab"),
        batch(GPU_EVENTS, [{"time": 50, "node": "b", "action": "reset_gpu", "onset_known": True}]),
    ]


class Partitioned:
    def __init__(self, count):
        self.stages = {
            index: [kind(SITE) for _ in range(count)] for index, kind in enumerate(STAGES) if index >= FIRST
        }
        self.stored = []

    def route(self, one, after=FIRST - 1):
        if (index := next_stage(one.record, after)) is not None:
            own = self.stages[index]
            places = own[0].keys(one) % len(own)
            for number, stage in enumerate(own):
                stage.feed(Batch(one.record, one.table.filter(places == number)))

    def advance(self, watermark_ns):
        for index, own in self.stages.items():
            for one in [one for stage in own for one in stage.advance(watermark_ns)]:
                self.route(one, index)
                self.stored += [one] * one.record.stored

    def restart(self):
        for index, own in self.stages.items():
            for number, stage in enumerate(own):
                own[number] = STAGES[index](SITE)
                own[number].restore(snapshot.unpack(snapshot.pack({}, stage.save()))[1])

    def rows(self):
        return {
            name: sorted(map(repr, rows_of(name, self.stored)))
            for name in ("incidents", "baselines", "burn_rates", "gpu_events")
        }


@pytest.mark.parametrize(
    ("given", "seed", "partitions"), [("chat", 0, 1), ("chat", 1, 3), ("agents", 2, 2)], indirect=["given"]
)
def test_rows_do_not_depend_on_order_batches_watermark_steps_partitions_or_restarts(given, seed, partitions):
    whole, cut, rng, sent = Partitioned(1), Partitioned(partitions), random.Random(seed), 0
    for one in given:
        whole.route(one)
    whole.advance(END)
    for watermark in [*sorted(at(rng.uniform(0, 480)) for _ in range(14)), END]:
        horizon = max(min(watermark + rng.randrange(20 * SECOND), END), sent)
        for one in rng.sample(given, len(given)):
            time = integers(one.table, "time")
            due = np.random.default_rng(seed).permutation(np.flatnonzero((time >= sent) & (time < horizon)))
            for part in np.array_split(due, 2):
                cut.route(Batch(one.record, one.table.take(part)))
        cut.restart()
        cut.advance(watermark)
        sent = horizon
    found = {row["cause"] for row in rows_of("incidents", whole.stored)}
    assert found >= {
        "slow_replica",
        "hung_replica",
        "xid",
        "switch_delay",
        "gpu_saturation",
        "dead_collector",
    }
    assert cut.rows() == whole.rows()
