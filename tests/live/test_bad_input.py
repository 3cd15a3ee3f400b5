"""Wrong messages, addresses and topics, against the real broker."""

import re
import socket
import subprocess
import sys

import pyarrow as pa
import pytest
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import ConfigResource, NewPartitions

from hoplens_schemas import topics, wire
from hoplens_schemas.clock import END
from hoplens_schemas.kafka import Kafka, create_topics
from hoplens_schemas.record import Batch
from hoplens_schemas.records.exchanges import EXCHANGES
from hoplens_schemas.site import Site
from hoplens_streams.columns import with_columns
from hoplens_streams.worker.messages import Partition
from hoplens_streams.worker.reader import MAX_BATCH_BYTES, Reader
from tests.live.checks import assert_same_rows, one_message, publish
from tests.support import needs
from tests.support.cli import query
from tests.support.stack import PATIENCE_S, wait_for
from tests.support.traffic import exchanges, reports, straight_run

TAPS = {tap: reports(tap, 200, steps=4) for tap in ("edge", "cluster")}


def publish_both(stack):
    for tap, sent in TAPS.items():
        publish(stack, tap, sent)


@pytest.fixture
def closed_port():
    """A port of our own on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_bad_messages_become_dead_letters_once_and_stop_nothing(stack):
    site = stack.site(idle_s=600)
    worker = stack.run("worker", "--config", site).healthy()
    good = wire.encode(wire.Message("x", 0, 0, Batch(EXCHANGES, exchanges("edge", 2))))
    newer = good.replace(b'"format": 1', b'"format": 2')
    stack.produce("hoplens.packets", b"junk", None, bytes(5_000_000), newer)
    stack.produce("hoplens.internal.match", b"junk")
    stack.produce("hoplens.internal.route", b"junk")
    publish_both(stack)
    assert_same_rows(stack, straight_run(Site(), *TAPS.values()), worker)
    assert worker.metric("hoplens_worker_dead_letters_total") == 6
    worker.stop()
    assert worker.exit_code == 0

    # Times at the ends of what is accepted must not leave the store refusing a batch for ever.
    worker = stack.run("worker", "--config", site)
    for time_ns in (0, 2**62):
        for tap in TAPS:
            table = with_columns(exchanges(tap, 1, seed=time_ns % 97), start=pa.array([time_ns]))
            labels = {"recorded": "true", "taps": f'["{tap}"]'}
            odd = wire.Message(f"{tap}{time_ns}", 0, END, Batch(EXCHANGES, table), labels)
            stack.produce("hoplens.packets", wire.encode(odd))
    wait_for(lambda: worker.alive() and stack.count("requests") == 202, "the odd requests")
    worker.stop()
    assert "WARNING" not in worker.output
    letters = [dict(message.headers()) for message in stack.messages(topics.DEAD_LETTERS)]
    reasons = {letter["origin"].decode(): letter["reason"].decode() for letter in letters}
    assert len(letters) == len(reasons) == 6
    assert reasons["hoplens.packets/0@2"].startswith("oversized: 5000000 bytes")
    assert reasons["hoplens.packets/0@3"].startswith("wire format 2 is unknown")


def test_any_producers_batches_are_read_in_order_and_a_bomb_is_a_dead_letter(stack):
    publish_both(stack)
    topic, sent = "hoplens.gpu", []
    create_topics(stack.admin(), {topic: 1}, Site().worker)
    for codec in ("none", "gzip", "snappy", "lz4", "zstd"):
        producer = Producer(Kafka(stack.kafka).settings() | {"compression.type": codec, "linger.ms": 200})
        producer.list_topics(topic, PATIENCE_S)
        for number in range(3):
            sent.append(f"{codec} {number} ".encode() * 5000)
            producer.produce(topic, sent[-1], partition=0)
        assert producer.flush(PATIENCE_S) == 0
    stack.produce(topic, bytes(MAX_BATCH_BYTES + 1), b"after")
    *entries, bomb, after = Reader(Kafka(stack.kafka)).read({Partition(topic, 0): range(1, 17)})
    assert [(entry.offset, entry.value) for entry in entries] == list(enumerate(sent))[1:]
    assert (bomb.offset, after.value) == (15, b"after")

    worker = stack.run("worker", "--config", stack.site(idle_s=600))
    assert_same_rows(stack, straight_run(Site(), *TAPS.values()), worker)
    letters = [dict(message.headers()) for message in stack.messages(topics.DEAD_LETTERS)]
    reasons = {letter["origin"].decode(): letter["reason"].decode() for letter in letters}
    assert len(reasons) == 17
    assert "unpacks to over 33,554,432 bytes" in reasons[f"{topic}/0@15"]


def test_messages_that_expired_unread_are_a_gap(stack):
    publish(stack, "edge", reports("edge", 50, steps=5, seed=4), recording="lost")
    (partition,) = {message.partition() for message in stack.messages("hoplens.packets")}
    (ends,) = {message.partition() for message in stack.messages(topics.WATERMARKS)}
    admin = stack.admin()
    expired = [TopicPartition("hoplens.packets", partition, 5), TopicPartition(topics.WATERMARKS, ends, 1)]
    for deleted in admin.delete_records(expired).values():
        deleted.result()
    publish_both(stack)
    worker = stack.run("worker", "--config", stack.site(idle_s=600))
    assert_same_rows(stack, straight_run(Site(), *TAPS.values()), worker)
    assert stack.store.rows("SELECT cause, place, first, messages FROM gaps ORDER BY place") == [
        {"cause": "expired", "place": f"hoplens.packets/{partition}", "first": 0, "messages": 5},
        {"cause": "expired", "place": f"hoplens.watermarks/{ends}", "first": 0, "messages": 1},
    ]
    assert worker.metric("hoplens_worker_gap_messages_total", "expired") == 6
    assert f"gap in hoplens.packets/{partition}" in worker.output


def test_worker_refuses_other_partition_counts_and_its_advice_works(stack):
    site = stack.site(idle_s=600)
    worker = stack.run("worker", "--config", site).healthy()
    worker.stop()
    admin = stack.admin()
    logs = [name for name in admin.list_topics().topics if re.match(r"hoplens\.internal\.(?!route$)", name)]
    for grown in admin.create_partitions([NewPartitions(name, 3) for name in logs]).values():
        grown.result()
    wait_for(lambda: all(len(admin.list_topics().topics[n].partitions) == 3 for n in logs), "the partitions")
    publish_both(stack)
    complaint = one_message(stack.run("worker", "--config", site).finish(2))
    assert "the checkpoints are for 2 partitions, not 3" in complaint
    assert "delete the topics hoplens.internal.*" in complaint
    stack.delete_topics("hoplens.internal.")
    assert_same_rows(stack, straight_run(Site(), *TAPS.values()), stack.run("worker", "--config", site))


def test_wrong_address_or_password_gives_one_message(stack, closed_port):
    nowhere = f"127.0.0.1:{closed_port}"
    bare_url = f"http://hoplens@127.0.0.1:{stack.database.port}"
    cases = {
        f"cannot reach Kafka at {nowhere}": stack.run("worker", "--kafka", nowhere),
        "Connection refused. Check --kafka": stack.run("collect", "host", "--count", 1, "--kafka", nowhere),
        "--kafka: expected HOST:PORT": stack.run("worker", "--kafka", "http://u:hunter2@x/"),
        f"cannot reach ClickHouse at http://{nowhere}": stack.run(
            "worker", "--db", f"http://u:hunter2@{nowhere}"
        ),
        "refused the login of 'hoplens'": stack.run(
            "sql", "--db", bare_url, "SELECT 1", env={"HOPLENS_DB_PASSWORD": "hunter2"}
        ),
        "expected a directory or a URL": stack.run("worker", "--db", nowhere),
    }
    for expected, command in cases.items():
        assert expected in one_message(command.finish(2))
        assert "hunter2" not in command.output


def test_proxy_is_not_used_for_a_database_on_loopback(stack, closed_port):
    env = {"http_proxy": f"http://127.0.0.1:{closed_port}", "no_proxy": "", "NO_PROXY": ""}
    assert query(stack.database.url, "SELECT count() AS n FROM gaps", env) == [{"n": 0}]


def test_topics_are_made_as_documented_and_the_documented_consumer_reads_them(stack):
    publish(stack, "edge", TAPS["edge"])
    used = {name for name in stack.admin().list_topics().topics if name.startswith("hoplens")}
    assert used == {"hoplens.packets", topics.WATERMARKS}
    stack.run("worker").healthy()
    admin, page = stack.admin(), (needs.ROOT / "docs/kafka.md").read_text()
    made = admin.list_topics().topics
    for name in topics.collector_topics():
        assert len(made[name].partitions) == 4
        assert name.removeprefix("hoplens") + "`" in page
    (described,) = admin.describe_configs([ConfigResource("topic", "hoplens.packets")]).values()
    assert described.result()["retention.ms"].value == str(72 * 3_600_000)
    assert described.result()["message.timestamp.type"].value == "LogAppendTime"
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert len(code.splitlines()) <= 10
    with subprocess.Popen(
        [sys.executable, "-c", code], env=stack.env, stdout=subprocess.PIPE, text=True
    ) as reader:
        lines = [reader.stdout.readline() for _ in range(4)]
        reader.kill()
    assert lines == [f"edge@a {sequence} exchanges 50\n" for sequence in range(4)]
