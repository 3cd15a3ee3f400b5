"""Real Redis and nginx in a network namespace, captured with tcpdump, against their clients' own accounts."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from hoplens_collectors.packets.files import read_capture
from hoplens_schemas.site import load_site
from tests.support import needs
from tests.support.packets import collect_blocks

NGINX = """user root; daemon off; master_process off; pid nginx.pid; events {}
http { access_log off; client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
uwsgi_temp_path tmp; scgi_temp_path tmp; client_max_body_size 0;
server { listen 127.0.0.1:9000; root .; dav_methods PUT; } }"""

CLIENT = """
import http.client, json, socket, sys, time

def timed(operation, size, call):
    began = time.perf_counter()
    call()
    print(json.dumps([operation, size, (time.perf_counter() - began) * 1000]))

def connect(port):
    for _ in range(300):
        try:
            return socket.create_connection(("127.0.0.1", port))
        except OSError:
            time.sleep(0.1)

if sys.argv[1] == "redis":
    server = connect(6379).makefile("rwb")
    def call(*words):
        server.write(b"*%d\\r\\n" % len(words) + b"".join(b"$%d\\r\\n%s\\r\\n" % (len(w), w) for w in words))
        server.flush()
        head = server.readline()
        server.read(int(head[1:]) + 2 if head.startswith(b"$") else 0)
    write, read = lambda data: call(b"SET", b"block", data), lambda: call(b"GET", b"block")
else:
    server = http.client.HTTPConnection("store")
    server.sock = connect(9000)
    def call(method, body=None):
        server.request(method, "/block", body)
        server.getresponse().read()
    write, read = lambda data: call("PUT", data), lambda: call("GET")
for size in (10, 70_000, 900_000):
    timed("write", size, lambda: write(b"\\r\\n" * (size // 2)))
    timed("read", size, read)
"""


def stop(process):
    process.send_signal(signal.SIGINT)
    process.wait(30)


@pytest.mark.parametrize(("protocol", "program"), [("redis", "redis-server"), ("http", "nginx")])
def test_operations_match_the_clients_account(tmp_path, protocol, program):
    needs.root()
    ip, tcpdump, server = needs.program("ip"), needs.program("tcpdump"), needs.program(program)
    (tmp_path / "nginx.conf").write_text(NGINX)
    options = {
        "redis": ["--save", "", "--bind", "127.0.0.1"],
        "http": ["-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"],
    }
    namespace, capture = f"hoplens-store-{os.getpid()}", tmp_path / "storage.pcap"
    inside = [ip, "netns", "exec", namespace]
    with ExitStack() as stack:
        subprocess.run([ip, "netns", "add", namespace], check=True)
        stack.callback(subprocess.run, [ip, "netns", "del", namespace])
        subprocess.run([*inside, ip, "link", "set", "lo", "up"], check=True)
        stack.callback(
            stop,
            subprocess.Popen([*inside, server, *options[protocol]], cwd=tmp_path, stdout=subprocess.DEVNULL),
        )
        tap = subprocess.Popen(
            [*inside, tcpdump, "-i", "lo", "-B", "65536", "-U", "-Z", "root", "-w", capture],
            stderr=subprocess.PIPE,
        )
        stack.callback(stop, stack.enter_context(tap))
        assert b"listening" in tap.stderr.readline()
        output = subprocess.run(
            [*inside, sys.executable, "-c", CLIENT, protocol], capture_output=True, check=True
        ).stdout
        told = [json.loads(line) for line in output.splitlines()]
        for _ in range(100):
            time.sleep(0.3)
            seen = (
                capture.stat().st_size
                and collect_blocks(read_capture(str(capture)), load_site(), "storage")["storage_exchanges"]
            )
            if seen and len(seen) == len(told) and seen[-1]["latency_ms"]:
                break
    assert [(row["protocol"], row["operation"], row["bytes"], row["failed"]) for row in seen] == [
        (protocol, operation, size, False) for operation, size, _ in told
    ]
    assert all(0 < row["latency_ms"] <= client_ms for row, (_, _, client_ms) in zip(seen, told, strict=True))
