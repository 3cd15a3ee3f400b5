"""The chart, installed on a real API server whose controllers place its pods."""

import re

import pytest

from hoplens.mitigate.policy import Policy
from hoplens_collectors.service import DEFAULT_PORTS
from hoplens_schemas.site import load_site
from hoplens_schemas.site.load import load_toml
from tests.support.cli import parse
from tests.support.kubernetes import CHART, MITIGATE, helm, rendered
from tests.support.stack import wait_for

CLIENT = "nvidia.com/gpu.deploy.client"
PRESENT = {"nvidia.com/gpu.present": "true"}


@pytest.fixture(scope="module")
def default():
    return rendered("--api-versions", "monitoring.coreos.com/v1/PodMonitor", mitigate=MITIGATE)


def templates(documents):
    return {
        name: doc["spec"]["template"]
        for (kind, name), doc in documents.items()
        if "template" in doc.get("spec", {})
    }


def arguments(template, **variables):
    """With the variables filled in, as the kubelet does."""
    (container,) = template["spec"]["containers"]
    assert variables.keys() <= {variable["name"] for variable in container["env"]}
    return parse(
        [re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], word) for word in container["args"]]
    )


def pods_for(kubernetes, node):
    pods = (pod for pod in kubernetes.pods("hoplens").values() if pod["spec"].get("hostNetwork"))
    mine = (pod for pod in pods if f"'values': ['{node}']" in str(pod["spec"]["affinity"]))
    return [pod["metadata"] for pod in mine if "deletionTimestamp" not in pod["metadata"]]


def placed(kubernetes, node):
    """The chart's DaemonSets that the controller has given a pod on this node."""
    return sorted(
        pod["ownerReferences"][0]["name"].removeprefix("hoplens-") for pod in pods_for(kubernetes, node)
    )


def test_every_node_is_captured_and_each_gpu_node_has_one_host_collector(kubernetes):
    tainted = {"spec": {"taints": [{"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}]}}
    expected = {
        kubernetes.add("plain"): ["packets"],
        kubernetes.add("operated", PRESENT | {CLIENT: "true"}, **tainted): ["host", "packets"],
        kubernetes.add("older", PRESENT, **tainted): ["host-unmanaged", "packets"],
        kubernetes.add("upgrading", PRESENT | {CLIENT: "paused-for-driver-upgrade"}): ["packets"],
        kubernetes.add(
            "reshaping", PRESENT | {"nvidia.com/gpu.deploy.dcgm-exporter": "paused-for-mig-change"}
        ): ["packets"],
    }
    wait_for(lambda: {node: placed(kubernetes, node) for node in expected} == expected, "the pods")
    for pod in pods_for(kubernetes, "operated"):
        kubernetes.run_pod("hoplens", pod["name"], "operated", "192.0.2.9")
    kubernetes.call(
        "/api/v1/nodes/operated", "PATCH", {"metadata": {"labels": {CLIENT: "paused-for-driver-upgrade"}}}
    )
    wait_for(lambda: placed(kubernetes, "operated") == ["packets"], "the host collector to leave")


def test_operator_finds_the_host_collector_by_its_node_selector_and_no_runtime_class_is_assumed(default):
    host = templates(default)["hoplens-host"]["spec"]
    assert host["nodeSelector"] == {CLIENT: "true"}
    assert "runtimeClassName" not in host


def test_each_pod_has_a_command_that_hoplens_accepts_and_is_scraped_where_it_listens(default):
    ports = DEFAULT_PORTS | {"discovery": DEFAULT_PORTS["kubernetes"]}
    selector = default["PodMonitor", "hoplens"]["spec"]["selector"]["matchLabels"]
    assert len(templates(default)) == 6
    for template in templates(default).values():
        pod, (container,) = template["spec"], template["spec"]["containers"]
        port, host = ports[container["name"]], "[192.0.2.7]" if pod.get("hostNetwork") else "0.0.0.0"
        assert arguments(template, POD_IP="192.0.2.7", HOPLENS_NODE="gpu-1")["listen"] == f"{host}:{port}"
        assert container["ports"] == [{"name": "metrics", "containerPort": port}]
        assert template["metadata"]["annotations"]["prometheus.io/port"] == str(port)
        assert selector.items() <= template["metadata"]["labels"].items()
        secrets = {source["secretRef"]["name"] for source in container["envFrom"]}
        assert ("hoplens-db" in secrets) == (container["name"] in ("worker", "mitigate"))


def test_default_needs_no_address_and_only_pretends_to_act(default, tmp_path, kubernetes):
    (tmp_path / "site.toml").write_text(default["ConfigMap", "hoplens-site"]["data"]["site.toml"])
    (tap,) = arguments(templates(default)["hoplens-packets"], POD_IP="::1", HOPLENS_NODE="a.example.com")[
        "taps"
    ]
    assert tap == "node.a.example.com=any"
    assert load_site(tmp_path / "site.toml").role_of(tap.partition("=")[0]) == "cluster"
    text = default["ConfigMap", "hoplens-policy"]["data"]["policy.toml"]
    (tmp_path / "policy.toml").write_text(
        text.replace("/var/run/secrets/kubernetes.io/serviceaccount", str(kubernetes.folder))
    )
    assert load_toml(Policy, tmp_path / "policy.toml").dry_run


def test_other_values_give_pods_that_the_server_accepts(kubernetes):
    documents = rendered(
        packets={"taps": {"edge": "eth1", "cluster": "eth2"}, "nodeSelector": {"hoplens/taps": "true"}},
        host={"runtimeClassName": "nvidia", "mig": True, "priorityClassName": "monitoring"},
        worker={"env": {"HOPLENS_DB_CA_FILE": "/etc/hoplens-certificates/ca.crt"}, "tolerations": []},
        metrics={"onNodeAddress": False},
        otlp={"endpoint": "http://traces:4318", "share": 0.25},
        certificates="authorities",
        site='[services."a b"]\nendpoints = [":8000"]  # {{ stays text }}\n',
    )
    for (kind, _), document in documents.items():
        if kind in ("DaemonSet", "Deployment"):
            kubernetes.create(document, "serving", dry_run=True)
    assert "{{ stays text }}" in documents["ConfigMap", "hoplens-site"]["data"]["site.toml"]
    pods = templates(documents)
    packets = arguments(pods["hoplens-packets"])
    assert (list(packets["taps"]), packets["listen"]) == (["cluster=eth2", "edge=eth1"], "127.0.0.1:9742")
    worker = arguments(pods["hoplens-worker"])
    assert (worker["otlp"], worker["otlp_share"]) == ("http://traces:4318", 0.25)
    assert "hoplens-otlp" in str(pods["hoplens-worker"]["spec"]["containers"][0]["envFrom"])
    rights = pods["hoplens-host"]["spec"]["containers"][0]["securityContext"]
    assert (rights.get("privileged"), rights["capabilities"]) == (
        None,
        {"drop": ["ALL"], "add": ["SYS_ADMIN"]},
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"kafka": {}}, "set kafka.address"),
        ({"clickhouse": {"url": "http://me:secret@db:8123"}}, "may not hold a login"),
        ({"packets": {"taps": {"edge": "eth1"}}}, "needs packets.nodeSelector"),
    ],
)
def test_missing_or_unsafe_value_is_named(values, message):
    assert message in helm("template", CHART, **values).stderr


def test_discovery_can_only_list_and_watch(kubernetes):
    def refusal(*request):
        return kubernetes.refusal("hoplens-discovery", *request)

    assert refusal("/api/v1/pods?limit=1") == ""
    for request in (("/api/v1/secrets",), ("/api/v1/configmaps",), ("/api/v1/nodes/probe", "PATCH", {})):
        assert "forbidden" in refusal(*request)


def test_mitigator_can_cordon_and_isolate_and_nothing_else(kubernetes):
    kubernetes.deploy("serving", "guarded", "engine:1")
    node = f"/api/v1/nodes/{kubernetes.add('guarded')}"
    name = wait_for(
        lambda: next((name for name in kubernetes.pods("serving") if "guarded" in name), None), "a pod"
    )
    pod = f"/api/v1/namespaces/serving/pods/{name}"

    def patched(path, **parts):
        return kubernetes.refusal("hoplens-mitigate", f"{path}?dryRun=All", "PATCH", parts)

    # The server takes a moment to enforce a new policy.
    wait_for(
        lambda: "only cordon" in patched(node, metadata={"labels": {"gpu": "yes"}}), "the admission policy"
    )
    assert "only cordon" in patched(node, spec={"taints": [{"key": "k", "effect": "NoExecute"}]})
    assert (
        patched(node, metadata={"annotations": {"hoplens/action": "1"}}, spec={"unschedulable": True}) == ""
    )
    assert patched(pod, metadata={"labels": {"serve": "isolated-by-hoplens"}}) == ""
    for labels in ({"serve": "other"}, {"serve": None}, {"app": "isolated-by-hoplens"}, {"new": "x"}):
        assert "only isolate" in patched(pod, metadata={"labels": labels})
    assert "only isolate" in patched(pod, spec={"activeDeadlineSeconds": 1})
    assert "owners" in patched(pod, metadata={"ownerReferences": None})
    for path in (node, pod):
        assert "own annotations" in patched(path, metadata={"annotations": {"other": "x"}})
        assert "forbidden" in kubernetes.refusal("hoplens-mitigate", path, "DELETE")
    for path in ("/api/v1/nodes", "/api/v1/secrets", "/api/v1/namespaces/hoplens/pods/any"):
        assert "forbidden" in kubernetes.refusal("hoplens-mitigate", path)
