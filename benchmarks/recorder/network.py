"""Network namespaces: client -[edge]- switch -[cluster]- server, and switch -[storage]- store."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

TAPS = {"client": "edge", "server": "cluster", "store": "storage"}


class Network(ExitStack):
    def __init__(self, work: Path, ipv6: bool) -> None:
        super().__init__()
        self.work, self.ipv6 = work, ipv6
        self._taps: dict[str, subprocess.Popen[str]] = {}

    def address(self, host: str, number: int = 10) -> str:
        net = list(TAPS).index(host) + 1
        return f"fd00:30:{net}::{number}" if self.ipv6 else f"10.30.{net}.{number}"

    def endpoint(self, host: str, port: int, number: int = 10) -> str:
        address = self.address(host, number)
        return f"[{address}]:{port}" if self.ipv6 else f"{address}:{port}"

    def build(self, clients: int) -> None:
        for host in ("switch", *TAPS):
            subprocess.run(["ip", "netns", "add", self._name(host)], check=True)
            self.callback(subprocess.run, ["ip", "netns", "del", self._name(host)])
            self.run(host, "ip link set lo up")
            self.run(host, f"sysctl -q net.ipv6.conf.default.disable_ipv6={int(not self.ipv6)}")
            self.run(host, "sysctl -q net.ipv6.conf.default.accept_dad=0")
        self.run("switch", "sysctl -q net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1")
        prefix = 64 if self.ipv6 else 24
        for host, tap in TAPS.items():
            self.run("switch", f"ip link add {tap} up type veth peer name eth0 netns {self._name(host)}")
            self.run("switch", f"ip addr add {self.address(host, 1)}/{prefix} dev {tap}")
            for number in range(clients if host == "client" else 1):
                self.run(host, f"ip addr add {self.address(host, 10 + number)}/{prefix} dev eth0")
            self.run(host, "ip link set eth0 up")
            self.run(host, f"ip route add default via {self.address(host, 1)}")

    def run(self, host: str, command: str, stdin: str | None = None) -> str:
        done = subprocess.run(
            self._inside(host, command.split()), input=stdin, text=True, check=True, stdout=subprocess.PIPE
        )
        return done.stdout

    def start(self, host: str, command: Sequence[object], **options: Any) -> "subprocess.Popen[str]":
        log = self.enter_context((self.work / f"{host}.log").open("a"))
        options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | options
        process = subprocess.Popen(self._inside(host, command), cwd=self.work, text=True, **options)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def script(self, host: str, name: str, *arguments: object, **options: Any) -> "subprocess.Popen[str]":
        return self.start(
            host, [sys.executable, Path(__file__).with_name(f"{name}.py"), *arguments], **options
        )

    def await_port(self, host: str, port: int) -> None:
        for _ in range(600):
            if self.run(host, f"ss -Hltn sport = :{port}"):
                return
            time.sleep(0.1)
        raise TimeoutError(f"nothing listens on {host}:{port}; see {self.work}/{host}.log")

    def delay_between_taps(self, delay_ms: int) -> None:
        """The delay holds, each way, while the file `fault` exists."""
        line = self.script("switch", "delay", "slow", delay_ms, stdout=subprocess.PIPE)
        assert line.stdout and line.stdout.readline()  # noqa: PT018
        ip = "ip -6" if self.ipv6 else "ip"
        self.run("switch", "ip link set slow up")
        self.run("switch", f"{ip} route add default dev slow table 100")
        for tap in ("edge", "cluster"):
            self.run("switch", f"{ip} rule add iif {tap} lookup 100")

    def capture(self, tap: str) -> None:
        command = f"tcpdump -n -i {tap} -B 65536 -Z root --time-stamp-precision=nano -w {tap}.pcap tcp"
        process = self._taps[tap] = self.start("switch", command.split(), stderr=subprocess.PIPE)
        assert process.stderr and "listening" in process.stderr.readline()  # noqa: PT018

    def end_captures(self) -> dict[str, dict[str, int]]:
        """tcpdump's own counts for each tap."""
        time.sleep(1.5)
        counts = {}
        for tap, process in self._taps.items():
            process.terminate()
            counts[tap] = {
                word: int(n) for n, word in re.findall(r"(\d+) packets? (\w+)", process.communicate()[1])
            }
        return counts

    def _name(self, host: str) -> str:
        return f"hoplens-record-{os.getpid()}-{host}"

    def _inside(self, host: str, command: Sequence[object]) -> list[str]:
        return ["ip", "netns", "exec", self._name(host), *map(str, command)]
