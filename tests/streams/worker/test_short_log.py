"""A log that ends before what was read of it stops the worker. A broker's outage must not pass for one."""

import time
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

import pytest
from confluent_kafka import KafkaError, KafkaException

from hoplens_schemas.errors import InputError
from hoplens_schemas.kafka import Kafka
from hoplens_schemas.site import Site
from hoplens_streams.worker import cluster, loop
from hoplens_streams.worker.coordinator import Coordinator
from hoplens_streams.worker.layout import Layout
from hoplens_streams.worker.messages import COORDINATOR

READ = 50
AWAY = KafkaException(KafkaError(KafkaError._TRANSPORT))
UNKNOWN = -1


@pytest.fixture
def run(monkeypatch):
    """Steps a worker, which has read READ messages, for so many seconds while the broker gives one answer."""
    clock = SimpleNamespace(monotonic=lambda: now[0], time=lambda: now[0], time_ns=time.time_ns)
    now, admin = [1000.0], mock.Mock(**{"describe_topics.return_value": {}})
    monkeypatch.setattr(loop, "time", clock)
    monkeypatch.setattr(cluster, "Producer", mock.Mock())
    saved = Coordinator(Site(), "pipeline", 1)
    saved.offset = READ
    agents = mock.Mock(assigned=frozenset([COORDINATOR]), **{"take.return_value": []})
    sink = mock.Mock(**{"load.return_value": saved.save()})
    layout, broker = Layout({COORDINATOR.topic: "pipeline"}, 1), cluster.Cluster(Kafka("127.0.0.1:1"), admin)
    worker = loop.Worker(Site(), layout, agents, mock.Mock(), broker, sink)

    def run(seconds, end):
        answer = Future()
        answer.set_exception(end) if end is AWAY else answer.set_result(SimpleNamespace(offset=end))
        admin.list_offsets.side_effect = lambda specs, **_: dict.fromkeys(specs, answer)
        for _ in range(seconds):
            now[0] += 1
            worker.step()
        return broker.outage.problem

    return run


def test_log_that_stays_short_stops_the_worker(run):
    run(15, READ - 1)
    with pytest.raises(InputError, match="route/0 is shorter than what was read of it"):
        run(10, READ - 1)


@pytest.mark.parametrize("between", [AWAY, UNKNOWN, READ], ids=["away", "unknown", "whole"])
def test_new_leaders_that_understate_the_end_around_an_outage_do_not(run, between):
    run(15, 0)
    assert (run(120, between) is not None) == (between is AWAY)
    assert run(15, 0) is None
    with pytest.raises(InputError, match="shorter"):
        run(10, 0)
