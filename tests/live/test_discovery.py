"""`collect kubernetes` on a real API server, with the chart's account."""

import threading
from collections import defaultdict

import pytest

from hoplens_collectors.discovery import api, collector
from hoplens_collectors.discovery.api import ApiError, Watcher, log_in
from hoplens_collectors.discovery.collector import DiscoveryCollector
from hoplens_schemas.errors import InputError
from tests.support.kubernetes import now
from tests.support.stack import wait_for

ARGUMENTS = ("--model", "/weights", "--served-model-name", "llama", "--api-key", "secret-in-an-argument")


class Watching:
    """The collector, stepped by the test. It scrapes nothing, since these pods' addresses are made up."""

    def __init__(self, kubeconfig):
        self.stop, self.rows = threading.Event(), defaultdict(list)
        self.collector = DiscoveryCollector(log_in(kubeconfig, None), None, self.stop)
        self._reports = self.collector.reports()

    def until(self, record, **values):
        """The first row with these values."""

        def found():
            for batch in next(self._reports).batches:
                plain = [
                    name
                    for name in batch.table.column_names
                    if name not in ("start", "time", "expires", "last_seen", "end")
                ]
                ends = batch.table["end"].is_valid().to_pylist() if "end" in batch.table.column_names else []
                for at, row in enumerate(batch.table.select(plain).to_pylist()):
                    self.rows[batch.record.name].append(row | {"ended": bool(ends and ends[at])})
            return next((row for row in self.rows[record] if values.items() <= row.items()), None)

        return wait_for(found, f"{record} with {values}")

    def events(self, replica):
        return [row["event"] for row in self.rows["pod_events"] if row["replica"] == replica]


@pytest.fixture
def watching(kubernetes, monkeypatch):
    monkeypatch.setattr(collector, "STEP_S", 0)
    monkeypatch.setattr(api, "PAGE", 3)
    monkeypatch.setattr(api, "WATCH_S", 1)
    started = Watching(kubernetes.kubeconfig_of("hoplens-discovery"))
    started.until("endpoints", name="default/kubernetes")
    yield started
    started.stop.set()


def start_pod(kubernetes, namespace, address, node="probe"):
    (name,) = wait_for(lambda: kubernetes.waiting(namespace), "a new pod")
    kubernetes.run_pod(namespace, name, node, address)
    return name


def test_rolling_deploy_shows_as_addresses_and_orderly_events(kubernetes, watching):
    space = kubernetes.namespace("rolling")
    status = {
        "addresses": [{"type": "InternalIP", "address": "192.0.2.1"}],
        "capacity": {"nvidia.com/gpu": "8"},
    }
    node = kubernetes.add("h100-1", {"nvidia.com/gpu.product": "NVIDIA-H100"}, status=status)
    service = kubernetes.deploy(space, "chat", "vllm/vllm-openai:1", ARGUMENTS, gpus=2)
    old = start_pod(kubernetes, space, "198.51.100.1", node)
    first = watching.until("endpoints", name=f"rolling/{old}", state="ready", gpu_kind="NVIDIA-H100")
    assert first == {
        "address": "198.51.100.1",
        "port": 0,
        "name": f"rolling/{old}",
        "role": "engine",
        "state": "ready",
        "node": "h100-1",
        "namespace": "rolling",
        "workload": "rolling/chat",
        "service": "rolling/chat",
        "version": old.split("-")[1],
        "model": "llama",
        "gpu_kind": "NVIDIA-H100",
        "gpus": 2,
        "ended": False,
    }
    watching.until("endpoints", address=service["spec"]["clusterIP"], port=80, service="rolling/chat")
    watching.until("endpoints", address="192.0.2.1", role="node", name="h100-1", gpus=8)

    stop = {"terminated": {"exitCode": 137, "reason": "OOMKilled", "finishedAt": now()}}
    container = {
        "name": "main",
        "image": "i",
        "imageID": "",
        "ready": True,
        "restartCount": 1,
        "lastState": stop,
    }
    kubernetes.set_status(space, old, containerStatuses=[container])
    watching.until("pod_events", event="oom_killed", detail="container main exited with 137")

    kubernetes.change(space, "chat", image="vllm/vllm-openai:2")
    new = start_pod(kubernetes, space, "198.51.100.2", node)
    watching.until(
        "pod_events", event="rollout", version=new.split("-")[1], previous_version=first["version"]
    )
    watching.until("endpoints", name=f"rolling/{old}", state="terminating")
    kubernetes.remove_pod(space, old)
    watching.until("endpoints", name=f"rolling/{old}", ended=True)
    assert watching.events(f"rolling/{old}") == ["ready", "oom_killed", "terminating", "ended"]
    assert "secret" not in repr(watching.rows)


def test_changes_are_caught_up_after_the_api_server_restarts(kubernetes, watching):
    space = kubernetes.namespace("restart")
    for name in ("old", "new"):
        spec = {"containers": [{"name": "main", "image": "lmsysorg/sglang"}]}
        kubernetes.create(
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}, space
        )
    kubernetes.run_pod(space, "old", "probe", "198.51.100.9")
    watching.until("endpoints", name="restart/old")
    with kubernetes.away():
        wait_for(watching.collector.problem, "the collector to say so")
    kubernetes.remove_pod(space, "old")
    kubernetes.run_pod(space, "new", "probe", "198.51.100.9")
    watching.until("endpoints", name="restart/new", address="198.51.100.9")
    watching.until("endpoints", name="restart/old", ended=True)
    wait_for(lambda: not watching.collector.problem(), "the collector to recover")

    # The new server's history begins at its start, so it has no version as old as the first.
    class Stale(Watcher):
        def _list(self):
            versions.append(super()._list())
            return "1" if len(versions) == 1 else versions[-1]

    versions = []
    stale = Stale(log_in(kubernetes.kubeconfig, None), "Pod", lambda _: None, watching.stop)
    with pytest.raises(ApiError, match="410"):
        stale._watch("1")
    stale.start()
    wait_for(lambda: len(versions) > 1, "a new list")
    assert stale.problem is None


def test_account_without_the_rights_is_told_which(kubernetes):
    refused = Watching(kubernetes.kubeconfig_of("hoplens-mitigate"))
    with pytest.raises(InputError, match=r"403.*must list and watch pods"):
        refused.until("endpoints")
    refused.stop.set()


def test_bad_kubeconfig_is_named_and_not_quoted(tmp_path):
    (tmp_path / "config").write_text("users: [{token: secret\n")
    with pytest.raises(InputError, match=r"config: not a valid kubeconfig$"):
        log_in(tmp_path / "config", None)
    with pytest.raises(InputError, match="missing"):
        log_in(tmp_path / "missing", None)
