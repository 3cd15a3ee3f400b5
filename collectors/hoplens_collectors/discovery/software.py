"""What a pod runs: an engine, a gateway or something else, which model, and where its metrics are.

Images and arguments are looked at and forgotten. Of them, only a model's name and a port are kept.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

Json = Mapping[str, Any]


class _Engine(NamedTuple):
    pattern: str
    """Found in the container's image or command."""
    port: int
    metrics_path: str = "/metrics"
    metrics_port: int | None = None


_ENGINES = (
    _Engine(r"nvcr\.io/nim/", 8000, "/v1/metrics"),
    _Engine(r"tritonserver", 8000, metrics_port=8002),
    _Engine(r"\bdynamo\.(vllm|sglang|trtllm|mocker)\b", 9090),
    _Engine(r"trtllm-serve", 8000, "/prometheus/metrics"),
    _Engine(r"sglang", 30000),
    _Engine(r"vllm|llm-d-(cuda|rocm|cpu|inference-sim)", 8000),
    _Engine(r"text-(generation|embeddings)-(inference|launcher|router)", 80),
    _Engine(r"huggingfaceserver|llama\.cpp|llama-server", 8080),
    _Engine(r"ollama/ollama", 11434),
)
_UNKNOWN_ENGINE = _Engine("", 8000)
_ROUTERS = re.compile(
    r"(sglang|vllm|lmstack)[-_]router|sgl-model-gateway|dynamo[.-]frontend|litellm|agentgateway|kubeai:"
)
"""Some are started from an engine's image."""
_PROXIES = re.compile(r"nginx|openresty|haproxy|traefik|envoy|proxyv2|kong|apisix|caddy")
_SIDECARS = ("istio-proxy", "linkerd-proxy", "queue-proxy", "routing-proxy", "envoy-sidecar")
_NOT_SERVING = re.compile(r"jupyter|notebook|\bbench(mark)?\b|benchmark_serving|operator|exporter")
_SERVING_OWNERS = (None, "ReplicaSet", "StatefulSet", "PodClique", "RayCluster")

_NAME = r"""[ =]+["']?([\w./][\w./:+-]{0,127})(?=["'\s]|$)"""
_MODEL_ARGUMENTS = [
    re.compile(rf"(?:^|\s){flag}{_NAME}")
    for flag in ("--served[-_]model[-_]name", "--model[-_]name", "--model(?:-path|-id)?", r"\S*serve")
]
_MODEL_LABELS = ("llm-d.ai/model", "model.aibrix.ai/name", "serving.kserve.io/inferenceservice")
_PORT = re.compile(r"(?:^|\s)--(?:http-)?port[ =]+([0-9]+)\b")
_PATH = re.compile(r"/[\w./-]{0,127}", re.ASCII)


class Software(NamedTuple):
    role: str
    model: str | None = None
    port: int | None = None
    """Where an engine serves requests."""
    metrics: tuple[int, str] | None = None
    """The port and path of an engine's metrics."""


def software_of(metadata: Json, containers: list[Json], owner: str | None, gpus: int) -> Software:
    """A label or annotation `hoplens/role` or `hoplens/model` wins over what is recognised."""
    said = (metadata.get("annotations") or {}) | (metadata.get("labels") or {})
    main = [c for c in containers if c.get("name") not in _SIDECARS] or containers or [{}]
    found = ((c, e) for c in main for e in _ENGINES if re.search(e.pattern, _program(c)))
    container, engine = next(found, (main[0], _UNKNOWN_ENGINE))
    role = said.get("hoplens/role")
    if role not in ("engine", "gateway", "other"):
        serves = owner != "Job" if engine.pattern else bool(gpus) and owner in _SERVING_OWNERS
        role = _role(container, serves)
    if role != "engine":
        return Software(role)
    ports = {p.get("name", ""): p.get("containerPort") for p in reversed(container.get("ports") or ())}
    for_metrics = [port for name, port in ports.items() if "metrics" in name or name == "system"]
    serving = [port for port in reversed(ports.values()) if port not in for_metrics]
    port = _first_port(*_PORT.findall(_command(container)), *serving) or engine.port
    metrics_port = _first_port(said.get("prometheus.io/port"), *for_metrics, engine.metrics_port) or port
    path = said.get("prometheus.io/path", "")
    metrics = metrics_port, path if _PATH.fullmatch(path) else engine.metrics_path
    scraped = said.get("hoplens/scrape") != "false"
    return Software(role, _model(said, container), port, metrics if scraped else None)


def _role(container: Json, serves: bool) -> str:
    program = _program(container)
    if _NOT_SERVING.search(program):
        return "other"
    if _ROUTERS.search(program):
        return "gateway"
    return "engine" if serves else "gateway" if _PROXIES.search(container.get("image", "")) else "other"


def _model(said: Json, container: Json) -> str | None:
    """The name that the engine gives in its answers, where its arguments show it."""
    command = _command(container)
    given = (found[1] for pattern in _MODEL_ARGUMENTS if (found := pattern.search(command)))
    names = (said.get("hoplens/model"), next(given, None), *map(said.get, _MODEL_LABELS))
    return next((name[:128] for name in names if name and "://" not in name), None)


def _command(container: Json) -> str:
    return " ".join([*(container.get("command") or ()), *(container.get("args") or ())])


def _program(container: Json) -> str:
    """The image, and the command up to its first long option, whose value may name any program."""
    return f"{container.get('image', '')} {_command(container)}".partition(" --")[0]


def _first_port(*values: object) -> int | None:
    texts = (str(value) for value in values)
    return next((int(t) for t in texts if re.fullmatch(r"[0-9]{1,5}", t) and 0 < int(t) < 65536), None)
