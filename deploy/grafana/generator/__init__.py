"""Writes the dashboards and alert rules: `python -m deploy.grafana.generator`."""

import json
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from deploy.grafana.generator import alerts, health, machines, serving, traffic

FOLDER = Path(__file__).parent.parent


def files() -> dict[Path, str]:
    boards = [serving.overview(), serving.replicas(), traffic.hops(), traffic.workloads()]
    boards += [machines.gpu(), machines.fabric(), machines.storage(), health.pipeline()]
    documents: dict[str, object] = {f"dashboards/{board.uid}.json": board for board in boards}
    documents["provisioning/alerting/hoplens.json"] = alerts.provisioning()
    return {FOLDER / name: _compact(document) for name, document in documents.items()}


def _compact(document: object) -> str:
    """One line for each panel, variable or rule, so that a diff shows which of them changed."""
    text = json.dumps(document, cls=JSONEncoder, separators=(",", ":"))
    for opening in ('{"type":', '{"uid":'):
        text = text.replace(f"}},{opening}", f"}},\n{opening}")
    return text + "\n"
