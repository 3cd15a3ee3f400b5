"""`hoplens doctor` finds each break as a pipeline is put together."""

import json
import time

from confluent_kafka.cimpl import NewTopic

from hoplens.doctor import examine, verdict
from hoplens_schemas import topics, wire
from hoplens_schemas.clock import END, SECOND
from hoplens_schemas.kafka import create_topics, public_topics
from hoplens_schemas.site import Site, load_site
from tests.live.checks import publish
from tests.support import needs
from tests.support.network import Network
from tests.support.stack import wait_for
from tests.support.traffic import reports


def look(stack, site):
    findings = list(examine(site, kafka=stack.kafka, db=stack.database.url))
    return verdict(findings), "\n".join(f"{f.status} {f.step}: {f.text}" for f in findings)


def beat(stack, source, ahead_s=0, *, ended=False, taps=()):
    watermark_ns = END if ended else time.time_ns() + ahead_s * SECOND
    message = wire.Message(f"{source}@1", int(ended), watermark_ns, None, {"taps": json.dumps(taps)})
    stack.produce(topics.WATERMARKS, wire.encode(message))


def test_names_the_first_break(stack):
    config = stack.site("[taps.edge]", idle_s=600)
    site = load_site(config)
    assert look(stack, site)[0].startswith("The data stops at topics: ")
    assert not [name for name in stack.admin().list_topics(timeout=60).topics if name.startswith("hoplens")]

    create_topics(stack.admin(), public_topics(site.worker), site.worker)
    wait_for(lambda: look(stack, site)[0].startswith("The data stops at collectors: no collector"), "leaders")
    publish(stack, "edge", reports("edge", 50, steps=2))
    # An earlier test's worker stays in the group until its session has run out.
    wait_for(lambda: "stops at workers: no worker is running" in look(stack, site)[0], "an empty group")

    worker = stack.run("worker", "--config", config).healthy()
    stack.produce("hoplens.packets", b"junk")
    wait_for(lambda: worker.alive() and stack.count("requests"), "the requests")
    wait_for(lambda: worker.metric("hoplens_worker_dead_letters_total"), "the dead letter")
    wait_for(lambda: "1 message set aside in the last hour, most for: " in look(stack, site)[1], "its report")
    summary, lines = look(stack, site)
    assert summary.startswith("No break found"), lines
    assert "ok workers: 1 worker" in lines
    assert "ok requests: the newest began" in lines


def test_judges_collectors_their_clocks_and_the_topics(stack):
    site = Site.model_validate({"taps": {"edge": {}, "cluster": {}}, "worker": {"idle_s": 600}})
    admin = stack.admin()
    admin.create_topics([NewTopic("hoplens.gpu", 1, 1)])["hoplens.gpu"].result()
    create_topics(admin, public_topics(site.worker), site.worker)
    beat(stack, "packets/edge", taps=["edge"])
    beat(stack, "host/gpu-1", 3600)
    beat(stack, "host/gpu-2", ended=True)
    wait_for(
        lambda: all(f"ok {step}" in look(stack, site)[1] for step in ("topics", "collectors")), "leaders"
    )
    lines = look(stack, site)[1]
    assert "warn topics: hoplens.gpu: message.timestamp.type is not LogAppendTime" in lines
    assert "ok collectors: 2 collectors live: host/gpu-1, packets/edge" in lines
    assert "warn collectors: no live collector has the tap cluster" in lines
    assert "warn collectors: host/gpu-2 stopped" in lines
    (clock,) = (line for line in lines.splitlines() if "join no others" in line)
    assert "host/gpu-1 +3" in clock
    assert "packets/edge" not in clock

    beat(stack, "packets/edge", ended=True, taps=["edge"])
    assert "fail collectors: no packet collector is live; packets/edge stopped" in look(stack, site)[1]


def test_tries_an_interface(stack):
    needs.root()
    for name in ("ip", "curl", "setpriv"):
        needs.program(name)
    alone = {"HOPLENS_KAFKA": "", "HOPLENS_DB": ""}
    with Network() as network:
        arguments = ("doctor", "--tap", "edge=edge", "--json")
        refused = stack.run(
            *arguments, env=alone, prefix=[*network.prefix("switch"), "setpriv", "--bounding-set=-all"]
        )
        assert "The data stops at taps: edge: edge: capturing needs CAP_NET_RAW" in refused.finish(1)
        network.start(delay_ms=0, think_ms=10)
        listening = stack.run(*arguments, env=alone, prefix=network.prefix("switch"))
        while listening.running:
            network.ask()
        assert '"verdict": "No break found' in listening.finish()
