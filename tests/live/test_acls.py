"""Every client, logged in by OAUTHBEARER, with only the rights that docs/kafka.md lists."""

import base64
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)

from hoplens.doctor import examine
from hoplens_collectors.publish import open_publisher
from hoplens_collectors.publish.command import publish_command
from hoplens_schemas import topics
from hoplens_schemas.errors import InputError
from hoplens_schemas.kafka import Kafka
from hoplens_schemas.record import Report
from hoplens_schemas.records import all_records
from hoplens_schemas.records.controls import INCIDENT_CONTROLS
from hoplens_schemas.site import Site
from tests.formats.sets import sample
from tests.live.checks import one_message, publish
from tests.support import needs
from tests.support.incidents import incident_message
from tests.support.stack import wait_for
from tests.support.traffic import START_NS, reports

ROWS = re.findall(
    r"(?m)^\| (\w+) \| ([\w, ]+) \| (topic|group) \| (.*) \|$", (needs.ROOT / "docs/kafka.md").read_text()
)
RIGHTS = [
    (account, operation, resource, name)
    for account, operations, resource, names in ROWS
    for operation in operations.split(", ")
    for name in re.findall("`(.*?)`", names)
]


def token(account):
    parts = {"alg": "none"}, {"sub": account, "iat": time.time(), "exp": time.time() + 3600}
    return "".join(base64.urlsafe_b64encode(json.dumps(p).encode()).decode().rstrip("=") + "." for p in parts)


def binding(account, operation, resource, name):
    pattern = ResourcePatternType["PREFIXED" if name.endswith("*") else "LITERAL"]
    right = AclOperation[re.sub(r"\B(?=[A-Z])", "_", operation).upper()], AclPermissionType.ALLOW
    return AclBinding(
        ResourceType[resource.upper()], name.rstrip("*"), pattern, f"User:{account}", "*", *right
    )


@pytest.fixture
def issuer():
    """An OAuth token endpoint that knows the worker. Its tokens ask to be renewed after a second."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            form = self.rfile.read(int(self.headers["Content-Length"]))
            known = self.headers["Authorization"] == "Basic " + base64.b64encode(b"worker:s%3Acret").decode()
            self.send_response(200 if known and form == b"grant_type=client_credentials" else 401)
            self.end_headers()
            answer = {"access_token": token("worker"), "expires_in": 2} if known else {}
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/token"
        server.shutdown()


@pytest.fixture
def login(stack, certificates, tmp_path, monkeypatch):
    """Grants the documented rights. `login(account)` makes this process and later commands that account."""
    admin = stack.admin()
    for made in admin.create_acls([binding(*right) for right in RIGHTS]).values():
        made.result()
    every = AclBindingFilter(
        ResourceType.ANY, None, ResourcePatternType.ANY, None, None, AclOperation.ANY, AclPermissionType.ANY
    )
    wait_for(lambda: len(admin.describe_acls(every).result()) == len(RIGHTS), "the rights to apply")

    def set_file(name, path):
        monkeypatch.setenv(f"HOPLENS_KAFKA_{name}_FILE", str(path))
        monkeypatch.setitem(stack.env, f"HOPLENS_KAFKA_{name}_FILE", str(path))

    for name, file in (("CA", "server.crt"), ("CERT", "client.crt"), ("KEY", "client.key")):
        set_file(name, certificates / file)

    def switch(account):
        (tmp_path / account).write_text(token(account) + "\n")
        set_file("TOKEN", tmp_path / account)
        return f"127.0.0.1:{stack.broker.secure_port}"

    return switch


def test_every_public_topic_has_a_documented_writer():
    written = {name for _, operation, _, name in RIGHTS if operation == "Write"}
    assert written >= {*topics.collector_topics(), topics.SLICE_REQUESTS}


def test_documented_rights_are_enough_for_every_client(stack, login, issuer, tmp_path):
    kafka = login("nobody")
    client = {"TOKEN_URL": issuer, "USERNAME": "worker", "PASSWORD": "s:cret"}
    env = {f"HOPLENS_KAFKA_{name}": value for name, value in client.items()}
    refused = stack.run("worker", "--kafka", kafka, env=env | {"HOPLENS_KAFKA_PASSWORD": "hunter2"})
    worker = stack.run("worker", "--kafka", kafka, "--config", stack.site(idle_s=600), env=env).healthy()
    assert "gave no token to 'worker', and the status 401" in one_message(refused.finish(2))

    host = stack.run("collect", "host", "--count", 2, "--interval", 0.1, "--kafka", login("host"))
    (policy := tmp_path / "policy.toml").write_text(
        '[command.note]\nrun = ["/bin/true"]\ntakes_node_out = false\n'
    )
    mitigator = stack.run("mitigate", "--policy", policy, "--kafka", login("mitigator"))
    stack.produce(topics.INCIDENTS, b"not JSON", incident_message(1))
    for tap in ("edge", "cluster"):
        publish(stack, tap, reports(tap, 50, steps=2), kafka=login("packets"))
    for account in ("packets", "host", "discovery", "probe"):
        own = {name for who, operation, _, name in RIGHTS if (who, operation) == (account, "Write")}
        with open_publisher(account, kafka=login(account), out=None, recording="all") as publisher:
            publisher.publish(Report([sample(r) for r in all_records().values() if r.topic in own], START_NS))
    publish_command(sample(INCIDENT_CONTROLS), login("operator"), Site().worker)
    host.finish()
    for view in ("requests", "incident_controls", "actions"):
        wait_for(lambda view=view: worker.alive() and mitigator.alive() and stack.count(view), view)
    wait_for(
        lambda: b"not JSON" in [m.value() for m in stack.messages(topics.DEAD_LETTERS)], "its dead letter"
    )
    findings = list(examine(Site(), kafka=login("operator"), db=stack.database.url))
    assert {"topics", "workers"} <= {finding.step for finding in findings}
    assert not [finding for finding in findings if re.search("(?i)authoriz|cannot be read", finding.text)]
    assert "Retrying" not in worker.output + mitigator.output + host.output

    with pytest.raises(InputError, match=r"no right to the topic hoplens\.controls"):
        publish_command(sample(INCIDENT_CONTROLS), login("host"), Site().worker)


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        (
            {"SASL_MECHANISM": "OAUTHBEARER", "SECURITY_PROTOCOL": "SASL_SSL"},
            "needs HOPLENS_KAFKA_TOKEN_FILE",
        ),
        ({"TOKEN_URL": "http://issuer.invalid/token"}, "must be an https:// URL"),
        ({"TOKEN_URL": "https://issuer.invalid/token"}, "needs the client's id and secret"),
    ],
)
def test_incomplete_login_is_refused_before_anything_is_sent(monkeypatch, variables, complaint):
    for name, value in variables.items():
        monkeypatch.setenv(f"HOPLENS_KAFKA_{name}", value)
    with pytest.raises(InputError, match=complaint):
        Kafka.at("127.0.0.1:9092")
