"""A client, a switch that delays frames, and a streaming server, each in a network namespace of its own.

    client --[edge] switch [cluster]-- server

The switch and the server run as `python -m tests.support.network ROLE`. The client is curl.
"""

import asyncio
import contextlib
import ctypes
import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

from tests.support.needs import ROOT

CLIENT, SERVER, PORT = "192.0.2.1", "192.0.2.2", 8000
TOKENS = 8
_SOL_PACKET, _PACKET_VNET_HDR, _ETH_P_ALL = 263, 15, 3


class Network(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.names = {role: f"hoplens-{role}-{os.getpid()}" for role in ("client", "switch", "server")}

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            for role, name in self.names.items():
                subprocess.run(["ip", "netns", "add", name], check=True)
                undo.callback(subprocess.run, ["ip", "netns", "delete", name])
                self.ip(role, "link set lo up")
            for tap, role, address in (("edge", "client", CLIENT), ("cluster", "server", SERVER)):
                self.ip("switch", f"link add {tap} type veth peer name eth0 netns {self.names[role]}")
                self.ip("switch", f"link set {tap} up")
                self.ip(role, f"address add {address}/24 dev eth0")
                self.ip(role, "link set eth0 up")
            self.push(undo.pop_all())
        return self

    def ip(self, role, command):
        subprocess.run(["ip", "-n", self.names[role], *command.split()], check=True)

    def prefix(self, role):
        return ["ip", "netns", "exec", self.names[role]]

    def start(self, *, delay_ms, think_ms):
        """Forward with `delay_ms` each way, and answer after `think_ms`."""
        for role, ms in (("switch", delay_ms), ("server", think_ms)):
            command = [*self.prefix(role), sys.executable, "-m", __name__, role, str(ms)]
            process = self.enter_context(subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE))
            self.callback(process.kill)
            assert process.stdout.readline() == b"ready\n"

    def ask(self):
        """One streamed request. Returns the client's port."""
        curl = ["curl", "-sSfN", "--noproxy", "*", "-m", "60", "-o", os.devnull, "-w", "%{local_port}"]
        request = ["--json", '{"stream": true}', f"http://{SERVER}:{PORT}/v1/completions"]
        return int(
            subprocess.run([*self.prefix("client"), *curl, *request], check=True, capture_output=True).stdout
        )

    def send(self, frames):
        """Put raw frames on the client's link."""
        with self.inside("client", lambda: socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)) as port:
            port.bind(("eth0", 0))
            for frame in frames:
                port.send(frame)

    def inside(self, role, make):
        """What `make` returns when it runs in a namespace. Sockets stay where they were made."""

        def enter_and_make():
            with open(f"/run/netns/{self.names[role]}") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            return make()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter_and_make).result()

    def relay(self, port):
        """Let the switch's namespace reach this machine's loopback port, under the same address."""
        # Where 127.0.0.1 is the only IPv4 address, getaddrinfo refuses librdkafka every IPv4 address.
        self.ip("switch", "address add 127.0.0.2/8 dev lo")
        listener = self.enter_context(
            self.inside("switch", lambda: socket.create_server(("127.0.0.1", port)))
        )
        self.callback(listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=_relay, args=(listener, port), daemon=True).start()


def _relay(listener, port):
    def copy(source, target):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with source, contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    with contextlib.suppress(OSError):
        while True:
            near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for pair in ((near, far), (far, near)):
                threading.Thread(target=copy, args=pair, daemon=True).start()


async def _switch(delay_s):
    loop, ports = asyncio.get_running_loop(), []
    for name in ("edge", "cluster"):
        port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
        # Keeps the note that a checksum was left to the hardware, without which the frame is dropped.
        port.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
        port.bind((name, _ETH_P_ALL))
        ports.append(port)

    def forward(source, target):
        frame, address = source.recvfrom(1 << 17)
        if address[2] != socket.PACKET_OUTGOING:
            loop.call_later(delay_s, target.send, frame)

    for source, target in (ports, ports[::-1]):
        loop.add_reader(source, forward, source, target)


async def _server(think_s):
    async def complete(request):
        await request.read()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await asyncio.sleep(think_s)
        for number in range(TOKENS):
            await response.write(f"data: {json.dumps({'choices': [{'text': f'word{number}'}]})}\n\n".encode())
            await asyncio.sleep(0.02)
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    app = web.Application()
    app.router.add_post("/v1/completions", complete)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, SERVER, PORT).start()


async def _main(role, ms):
    await {"switch": _switch, "server": _server}[role](float(ms) / 1000)
    print("ready", flush=True)
    await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
