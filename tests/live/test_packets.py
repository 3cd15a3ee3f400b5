"""An incident's and a request's packets, from a live collector's ring through Kafka to a file."""

import time

from hoplens_schemas import incident_json, topics
from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.incidents import INCIDENTS
from tests.support import needs, tshark
from tests.support.captures import incident
from tests.support.network import PORT, SERVER
from tests.support.stack import wait_for


def test_packets_of_an_incident_and_of_a_request_come_from_every_tap(stack, network, tmp_path):
    needs.program("curl")
    network.start(delay_ms=1, think_ms=50)
    network.relay(stack.broker.port)
    worker = stack.run("worker").healthy()
    collector = stack.run(
        "collect",
        "packets",
        "--tap",
        "edge=edge",
        "--tap",
        "cluster=cluster",
        prefix=network.prefix("switch"),
    )
    wait_for(lambda: collector.alive() and "capturing on" in collector.output, "the capture")
    start_ns = time.time_ns() - 10 * SECOND
    ports = [str(network.ask()) for _ in range(3)]
    opened = incident(start_ns, time.time_ns(), revision=1, replicas=[f"{SERVER}:{PORT}"])
    wait_for(lambda: worker.alive() and stack.count("requests") == 3, "the requests")
    later_port = str(network.ask())
    stack.store.insert(Batch(INCIDENTS, opened))
    stack.produce(topics.SLICE_REQUESTS, b"not JSON")
    stack.produce(topics.INCIDENTS, *(value for _, value in incident_json.messages(opened)))
    wait_for(lambda: collector.alive() and stack.count("packet_slices") == 2, "the slices")

    def first_contents(wanted):
        stack.run("packets", wanted, "--out", tmp_path / "out.pcapng").finish(0)
        assert b"word" not in (tmp_path / "out.pcapng").read_bytes()
        names = "frame.interface_name", "tcp.dstport"
        return sorted(
            tshark.fields(tmp_path / "out.pcapng", 'frame.comment contains "first content"', *names)
        )

    assert first_contents(7) == sorted((tap, port) for tap in ("edge", "cluster") for port in ports)
    wait_for(lambda: stack.count("requests") == 4, "the last request")
    (later,) = stack.store.rows(f"SELECT id FROM requests WHERE client_port = {later_port}")
    assert first_contents(later["id"]) == [("cluster", later_port), ("edge", later_port)]
