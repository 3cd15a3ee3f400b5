"""`hoplens incident` on a running worker and mitigator, which are killed in between."""

import signal
import time

import numpy as np
import pyarrow as pa

from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Batch, Report
from hoplens_schemas.records.exchanges import EXCHANGES
from hoplens_streams.columns import equals, integers, with_columns
from tests.live.checks import tap_publisher
from tests.support import traffic
from tests.support.stack import wait_for
from tests.support.targets import Alertmanager

REPLICA = "10.250.0.3:8000"
POLICY = """dry_run = false
alertmanager.oncall.url = "{url}"

[command.pool]
run = ["/bin/sh", "-c", "echo out $0 >>{calls}", "{{replica}}"]
undo = ["/bin/sh", "-c", "echo in $0 >>{calls}", "{{replica}}"]
causes = ["errors"]
min_confidence = 0.5
"""


def failing_replica():
    """The last 200 s of eight replicas. For half of them, one has answered every other request with a 500."""
    began_ns = time.time_ns() - 200 * SECOND
    table = traffic.exchanges("cluster", 1600, start_ns=began_ns)
    fails = equals(table, "server_ip", "10.250.0.3") & (integers(table, "start") > began_ns + 100 * SECOND)
    status = pa.array(np.where(fails & (integers(table, "seq") % 2 == 0), 500, 200), pa.uint16())
    return Report([Batch(EXCHANGES, with_columns(table, status=status))], began_ns + 200 * SECOND)


def test_silence_ack_and_accept_act_at_once_are_stored_and_survive_restarts(stack, tmp_path):
    site, calls, running = stack.site("[taps.cluster]", idle_s=3600), tmp_path / "calls", {}

    def start(name, *flags):
        running[name] = stack.run(name, "--config", site, *flags)

    def say(*words):
        stack.run("incident", *words, "--config", site).finish()

    def until(condition, what):
        return wait_for(lambda: all(part.alive() for part in running.values()) and condition(), what)

    def incidents(where):
        return stack.store.rows(f"SELECT id, replicas FROM incidents WHERE {where}")

    with Alertmanager(tmp_path) as alertmanager, tap_publisher(stack, "cluster") as tap:
        (policy := tmp_path / "policy.toml").write_text(
            POLICY.format(url=alertmanager.launch().url, calls=calls)
        )
        start("worker")
        start("mitigate", "--policy", policy)
        running["worker"].healthy()
        say("silence", "--replica", REPLICA, "--why", "new driver", "--by", "kim")
        tap.publish(failing_replica())
        (incident,) = until(lambda: incidents("silenced_until > now()"), "a silenced incident")
        assert incident["replicas"] == [REPLICA]
        until(lambda: stack.count("(SELECT 1 FROM actions WHERE guard = 'silenced')") == 2, "both rules")

        running["worker"].stop(signal.SIGKILL)
        start("worker")
        say("ack", incident["id"], "--by", "lee")
        until(lambda: incidents("acknowledged_by = 'lee' AND silenced_until > now()"), "the ack")
        until(lambda: running["worker"].metric("hoplens_incident_silenced") == 1, "the gauge")
        assert (alertmanager.firing(), calls.exists()) == ([], False)

        running["worker"].stop()
        start("worker")
        say("silence", "--replica", REPLICA, "--for", "0", "--why", "it did not help", "--by", "kim")
        (alert,) = until(alertmanager.firing, "the page")
        assert (alert["labels"]["replica"], alert["annotations"]["acknowledged_by"]) == (REPLICA, "lee")
        until(calls.exists, "the ejection")

        say("accept", incident["id"], "--why", "its clients retry", "--by", "lee")
        until(lambda: incidents("resolution = 'accepted'") and not alertmanager.firing(), "the end")
        until(lambda: calls.read_text() == f"out {REPLICA}\nin {REPLICA}\n", "the undo")
    said = stack.store.rows("SELECT action, who, why FROM incident_controls ORDER BY time")
    assert [tuple(row.values()) for row in said] == [
        ("silence", "kim", "new driver"),
        ("ack", "lee", ""),
        ("silence", "kim", "it did not help"),
        ("accept", "lee", "its clients retry"),
    ]
