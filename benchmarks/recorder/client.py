"""The measuring clients: a thread each, one JSON line per request.

Its one argument is a JSON object of settings.
Every time is from this process's clock. Nothing here reads a capture.
"""

import http.client
import json
import random
import socket
import ssl
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import httpx

SETTINGS = json.loads(sys.argv[1])
PATH = "/v1/chat/completions"
TOPICS = ("river deltas", "bread", "tides", "bees", "bicycles", "autumn leaves")


def context(version: str) -> ssl.SSLContext:
    tls = ssl.create_default_context(cafile="cert.pem")
    tls.maximum_version = ssl.TLSVersion.TLSv1_2 if version == "1.2" else ssl.TLSVersion.TLSv1_3
    return tls


def token_times(lines: Iterable[str]) -> list[int]:
    times = []
    for line in lines:
        now = time.time_ns()
        if line.startswith("data: {") and any(
            c["delta"].get("content") for c in json.loads(line[6:])["choices"]
        ):
            times.append(now)
    return times


class Http1:
    def __init__(self, number: int) -> None:
        self.address = SETTINGS["sources"][number]
        version = SETTINGS["tls"][number % len(SETTINGS["tls"])]
        self.tls = context(version) if version else None
        self.session: ssl.SSLSession | None = None
        self.connection = http.client.HTTPConnection("inference.test")

    def ask(self, body: dict[str, Any]) -> tuple[dict[str, Any], list[int]]:
        if self.connection.sock is None:
            link = socket.create_connection((SETTINGS["host"], SETTINGS["port"]), 60, (self.address, 0))
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self.tls:
                link = self.tls.wrap_socket(link, server_hostname="inference.test", session=self.session)
            self.connection.sock = link
        link = self.connection.sock
        facts = {
            "client_ip": self.address,
            "client_port": link.getsockname()[1],
            "resumed": getattr(link, "session_reused", False),
        }
        data = json.dumps(body).encode()
        facts["start_ns"] = time.time_ns()
        self.connection.request("POST", PATH, data, {"Content-Type": "application/json"})
        times = token_times(line.decode() for line in self.connection.getresponse())
        if SETTINGS.get("resume"):
            self.session = link.session
            self.connection.close()
        return facts, times


class Http2:
    """All clients share one connection."""

    def __init__(self) -> None:
        self.http = httpx.Client(verify=context("1.3"), http2=True, trust_env=False, timeout=60)

    def ask(self, body: dict[str, Any]) -> tuple[dict[str, Any], list[int]]:
        facts = {}

        def trace(name: str, _: object) -> None:
            if name.endswith("send_request_headers.started"):
                facts["start_ns"] = time.time_ns()

        url, extensions = (
            f"https://{SETTINGS['host']}:{SETTINGS['port']}{PATH}",
            {"trace": trace, "sni_hostname": "inference.test"},
        )
        with self.http.stream("POST", url, json=body, extensions=extensions) as response:
            return facts, token_times(response.iter_lines())


class Grpc:
    """All clients share one channel."""

    def __init__(self) -> None:
        channel = grpc.insecure_channel(
            f"{SETTINGS['host']}:{SETTINGS['port']}", [("grpc.enable_http_proxy", 0)]
        )
        grpc.channel_ready_future(channel).result(30)
        self.generate = channel.unary_stream("/paced.Model/Generate")

    def ask(self, body: dict[str, Any]) -> tuple[dict[str, Any], list[int]]:
        data, facts = json.dumps(body).encode(), {"start_ns": time.time_ns()}
        return facts, [time.time_ns() for _ in self.generate(data)]


def converse(number: int, client: Http1 | Http2 | Grpc, half: int) -> list[dict[str, Any]]:
    rng, records = random.Random(f"{SETTINGS['seed']}/{number}/{half}"), []
    for turn in range(SETTINGS["turns"]):
        time.sleep(rng.uniform(0.02, 0.4))
        body = {
            "user": f"{half}-{number}-{turn}",
            "messages": [
                {"role": "user", "content": f"Tell me about {rng.choice(TOPICS)}." * rng.randint(1, 3)}
            ],
            "stream": True,
            "max_tokens": rng.choice([6, 10, 14, 20]),
            "prefill_ms": rng.uniform(25, 350),
            "framing": rng.choice(SETTINGS["framings"]),
        }
        facts, times = client.ask(body)
        token_ms = [round((at - facts["start_ns"]) / 1e6, 3) for at in times]
        records.append(
            facts
            | {
                "id": body["user"],
                "kind": "stream",
                "framing": body["framing"],
                "ttft_ms": token_ms[0],
                "token_ms": token_ms,
            }
        )
    return records


def main() -> None:
    # A thread that has data must not wait 5 ms for its turn.
    sys.setswitchinterval(0.0002)
    count = len(SETTINGS["sources"])
    shared = {"http2": Http2, "grpc": Grpc}.get(SETTINGS["client"])
    clients = [shared()] * count if shared else [Http1(number) for number in range(count)]
    with ThreadPoolExecutor(count) as pool:
        for half in (0, 1):
            if half and SETTINGS["fault"]:
                with open("fault", "w") as file:
                    print(time.time_ns(), file=file)
            for records in pool.map(converse, range(count), clients, [half] * count):
                print(*map(json.dumps, records), sep="\n")


if __name__ == "__main__":
    main()
