"""What users send and get back is in nothing that hoplens keeps, sends or prints.

The secret is a short plain word, which looks like no id. A second such word is planted where it is
meant to be kept, so a search that cannot see into some place fails too.
"""

import base64
import contextlib
import os
import signal
import struct

from hoplens_collectors.publish.recording import read_frames
from hoplens_schemas import wire
from hoplens_schemas.errors import InputError
from hoplens_schemas.ipc import write_table
from hoplens_streams.worker import snapshot
from tests.collectors.packets.test_http2 import GRPC, SSE, Talk
from tests.support import packets
from tests.support.packets import CLIENT, SERVER, Connection, chunk, delta, post, whole
from tests.support.stack import wait_for

SECRET, KEPT = "qzxhush", "qzxkept"
LOGIN = base64.b64encode(f"user:{SECRET}".encode()).decode()
STORE = "10.0.3.7"
PATH = f"/v1/{KEPT}/completions"
TARGETS = [
    f"{PATH}?key={SECRET}",
    f"{PATH}?next=/{SECRET}/{SECRET}",
    f"{PATH}#/{SECRET}",
    f"{PATH};session={SECRET}",
    f"http://{SECRET}:{SECRET}@llm{PATH}?{SECRET}",
    f"http://llm?next=/{SECRET}",
    f"/{SECRET}{PATH}",
]
HEADERS = [
    ("authorization", f"Bearer {SECRET}"),
    ("proxy-authorization", f"Basic {LOGIN}"),
    ("cookie", f"session={SECRET}"),
    ("x-api-key", SECRET),
    ("x-request-id", SECRET),
    ("x-forwarded-for", SECRET),
    ("referer", f"https://llm/{SECRET}"),
    ("user-agent", f"{SECRET}/8.5 ({SECRET})"),
]
LINES = "".join(f"{name}: {value}\r\n" for name, value in HEADERS)
# It also reads as a request, for a parser that has lost its place.
PROMPT = f'{{"model": "{SECRET}", "prompt": "{SECRET}"}}\r\nGET /{SECRET} HTTP/1.1\r\n\r\n'.encode()
ANSWER = f'{{"text": "{SECRET}"}}'.encode()


def http1():
    streamed = packets.SSE_HEAD + chunk(delta(content=SECRET)) + packets.LAST_CHUNK
    for target, mss in zip(TARGETS, (1400, 7, 1400, 1400, 30, 1400, 1400), strict=True):
        yield Connection().open().ask(0, post(target, PROMPT, LINES), mss).say(50, streamed).close(90)
    refused = whole(ANSWER, f"401 {SECRET}\r\nSet-Cookie: {SECRET}", f"text/{SECRET}")
    yield Connection().open().ask(0, post(PATH, PROMPT, LINES)).say(50, refused).close(90)
    yield Connection().open().ask(0, SECRET.encode() * 9).say(50, SECRET.encode() * 9).close(90)


def http2():
    for target in TARGETS[:2]:
        talk = Talk().request(0, 1, target, HEADERS, PROMPT).do(40, SERVER, "send_headers", 1, SSE)
        yield talk.do(50, SERVER, "send_data", 1, delta(content=SECRET), end_stream=True).close(90)
    framed = struct.pack(">BI", 0, len(ANSWER)) + ANSWER
    talk = Talk().request(0, 1, f"/{SECRET}.Chat/{SECRET}", [*HEADERS, *GRPC], framed)
    talk.do(40, SERVER, "send_headers", 1, [(":status", "200"), *GRPC]).do(50, SERVER, "send_data", 1, framed)
    trailers = [("grpc-status", "3"), ("grpc-message", SECRET)]
    yield talk.do(60, SERVER, "send_headers", 1, trailers, end_stream=True).close(90)


def websocket():
    upgrade = f"Upgrade: websocket\r\nSec-WebSocket-Protocol: {SECRET}\r\n{LINES}\r\n"
    talk = Connection().open().ask(0, f"GET /ws?token={SECRET} HTTP/1.1\r\n{upgrade}".encode())
    talk.say(15, f"HTTP/1.1 101 Switching Protocols\r\n{upgrade}".encode())
    # A mask of zeros leaves the text as it is.
    talk.ask(30, bytes([0x81, 0x80 | len(ANSWER), 0, 0, 0, 0]) + ANSWER)
    yield talk.say(50, bytes([0x81, len(ANSWER)]) + ANSWER).close(90, CLIENT)


def storage():
    get = f"GET /kv/{SECRET}?X-Amz-Signature={SECRET} HTTP/1.1\r\n{LINES}\r\n".encode()
    yield Connection("10.0.2.5", STORE, (40000, 9000)).open().ask(0, get).say(20, whole(ANSWER)).close(90)
    get, value = f"*2\r\n$3\r\nGET\r\n$7\r\n{SECRET}\r\n".encode(), f"$7\r\n{SECRET}\r\n".encode()
    yield Connection("10.0.2.5", STORE, (40000, 6379)).open().ask(0, get).say(20, value).close(90)


def frames(first_second):
    """One connection after another, since they have the same ports."""
    connections = [*http1(), *http2(), *websocket(), *storage()]
    return [
        (time + first_second * 10**9 + number * 200_000_000, _moved(frame, first_second * 100 + number))
        for number, connection in enumerate(connections)
        for time, frame in packets.in_order(connection)
    ]


def _moved(frame, step):
    ports = (port + step if port == 40000 else port for port in struct.unpack_from(">HH", frame, 34))
    return frame[:34] + struct.pack(">HH", *ports) + frame[38:]


def message_text(value):
    """Arrow may have compressed its columns."""
    batch = wire.decode(value).batch if value.startswith(b"\xff" * 4) else None
    return value + (write_table(batch.table) if batch else b"")


def checkpoint_text(stack):
    states = stack.store.client.query_arrow("SELECT state FROM checkpoints", use_strings=False)["state"]
    unpacked = [snapshot.unpack(state) for state in states.to_pylist()]
    return b"".join(repr(values).encode() + b"".join(map(write_table, t.values())) for values, t in unpacked)


def test_secret_is_in_no_topic_table_spool_checkpoint_recording_report_or_log(stack, tmp_path):
    first, second, places = frames(0), frames(4), {}
    (cluster := tmp_path / "cluster.pcap").write_bytes(packets.pcap(first))
    assert cluster.read_bytes().count(SECRET.encode()) > 100
    os.mkfifo(edge := tmp_path / "edge")
    spool, options = tmp_path / KEPT, ("--storage", STORE, "--tap", f"cluster={cluster}")
    worker = stack.run("worker", "--storage", STORE, "--config", stack.site(idle_s=600))
    (site := tmp_path / "routes.toml").write_text(f'[capture]\nroutes = ["{PATH}"]\n')
    options += ("--config", site)
    recorder = stack.run("collect", "packets", *options, "--out", tmp_path / "rows")
    env = {"HOPLENS_SPOOL_DIR": str(spool)}
    collector = stack.run("collect", "packets", *options, "--tap", f"edge={edge}", env=env)

    def spooled():
        assert collector.alive()
        # A file may be half written, or gone.
        with contextlib.suppress(InputError):
            text = b"".join(letter for path in spool.rglob("*.spool") for letter in read_frames(path))
            return KEPT.encode() in text and text

    with os.fdopen(os.open(edge, os.O_RDWR), "wb", buffering=0) as pipe:
        pipe.write(packets.pcap(first))
        wait_for(lambda: worker.metric("hoplens_worker_rows_in_total", '"exchanges"'), "the first requests")
        stack.broker.send(signal.SIGSTOP)
        pipe.write(packets.pcap(second).removeprefix(packets.pcap([])))
        places["spool"] = wait_for(spooled, "the spool")
        stack.broker.send(signal.SIGCONT)
        # The second requests wait there for their copies from the cluster tap.
        wait_for(lambda: worker.alive() and KEPT.encode() in checkpoint_text(stack), "a checkpoint")
        places["checkpoints"] = checkpoint_text(stack)
        metrics = (collector.get("/metrics")[1] + worker.get("/metrics")[1]).encode()
    collector.finish()
    recorder.finish()
    seen = "SELECT protocol, uniqExact(client_port) AS n FROM requests GROUP BY ALL ORDER BY ALL"
    expected = {"grpc": 2, "http1": 18, "http2": 4, "tcp": 2, "websocket": 2}
    wait_for(lambda: dict(map(dict.values, stack.store.rows(seen))) == expected, "all requests")
    wait_for(lambda: stack.count("storage_ops") >= 4 and stack.count("sessions"), "the later stages")

    [request] = stack.store.rows(f"SELECT id FROM requests WHERE route = '{PATH}' LIMIT 1")
    stack.run("report", "--request", request["id"], "--out", tmp_path / "report.html").finish()
    places["report"] = (tmp_path / "report.html").read_bytes()
    names = [name for name in stack.admin().list_topics().topics if name.startswith("hoplens.")]
    messages = [message for name in names for message in stack.messages(name)]
    places["topics"] = b"".join(
        message_text(m.value()) + repr((m.key(), m.headers())).encode() for m in messages
    )
    filled = stack.store.rows("SELECT name FROM system.tables WHERE database = 'hoplens' AND total_rows > 0")
    dumps = (stack.store.client.raw_query(f"SELECT * FROM {row['name']}", fmt="RowBinary") for row in filled)
    places["tables"] = b"".join(dumps) + checkpoint_text(stack)
    places["recording"] = b"".join(map(message_text, read_frames(tmp_path / "rows")))
    logs = (child.log for child in (*stack.commands, stack.broker, stack.database))
    places["logs and metrics"] = b"".join(log.read_bytes() for log in logs) + metrics

    def holding(word):
        return {name for name, text in places.items() if word.lower().encode() in text.lower()}

    assert holding(KEPT) == places.keys()
    assert holding(SECRET) | holding(LOGIN) | holding(SECRET.encode().hex()) == set()
