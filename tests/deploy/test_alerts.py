"""The alert rules for Prometheus."""

import subprocess

import yaml

from tests.support import needs
from tests.support.kubernetes import CHART, rendered


def test_rules_pass_their_tests():
    command = [needs.program("promtool"), "test", "rules", needs.ROOT / "tests/deploy/alerts_test.yaml"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_chart_hands_the_same_rules_to_the_prometheus_operator_where_it_is_installed():
    documents = rendered("--api-versions", "monitoring.coreos.com/v1/PrometheusRule")
    rules = yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert documents["PrometheusRule", "hoplens"]["spec"] == rules
    assert ("PrometheusRule", "hoplens") not in rendered()
