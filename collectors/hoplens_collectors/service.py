"""What every long-running process has: /healthz, /metrics, and a clean stop on SIGTERM."""

import logging
import re
import signal
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from types import FrameType

import prometheus_client

from hoplens_schemas.errors import InputError
from hoplens_schemas.site.values import join_endpoint

DEFAULT_PORTS = {
    "lab": 9740,
    "worker": 9741,
    "packets": 9742,
    "host": 9743,
    "mitigate": 9744,
    "kubernetes": 9745,
    "probe": 9746,
}
_LOOPBACK = "127.0.0.1"
_SIGNALS = (signal.SIGTERM, signal.SIGINT)

log = logging.getLogger(__name__)


class Service:
    """A running process. Metrics are those in prometheus_client's default registry."""

    def __init__(self) -> None:
        self.stop = threading.Event()
        """Set by SIGTERM or Ctrl-C. A second signal ends the process at once."""
        self.checks: list[Callable[[], str | None]] = []
        """Each says what is wrong, if anything is. /healthz then answers 503 with that text."""
        self.address = ""

    def problems(self) -> list[str]:
        return [problem for check in self.checks if (problem := check())]


@contextmanager
def run_service(name: str, listen: str | None = None) -> Iterator[Service]:
    """Serve on `listen` ([HOST:]PORT). Without it: on loopback, at `name`'s port or else at a free one."""
    service = Service()
    server = _bind(name, listen)
    server.service = service
    service.address = join_endpoint(str(server.server_address[0]), server.server_address[1])
    log.info("/healthz and /metrics are at http://%s", service.address)

    def on_signal(_number: int, _frame: FrameType | None) -> None:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        # The interrupted code may hold the event's lock.
        threading.Thread(target=service.stop.set).start()

    on_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, on_signal) for number in _SIGNALS if on_main}
    threading.Thread(target=server.serve_until_closed, name="health", daemon=True).start()
    try:
        yield service
    finally:
        server.close()
        for number, handler in before.items():
            signal.signal(number, handler)


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    service: Service

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._closed = False
        super().__init__((host, port), _Handler)

    def serve_until_closed(self) -> None:
        # Unlike serve_forever, this does not wake up to poll.
        with self:
            while not self._closed:
                self.handle_request()

    def close(self) -> None:
        self._closed = True
        self.socket.shutdown(socket.SHUT_RDWR)

    def handle_error(self, request: object, client_address: object) -> None:
        log.debug("a request for /healthz or /metrics failed", exc_info=True)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            self._reply(200, prometheus_client.generate_latest(), "text/plain; version=0.0.4; charset=utf-8")
        elif path == "/healthz":
            problems = self.server.service.problems()
            self._reply(503 if problems else 200, "\n".join([*(problems or ["ok"]), ""]).encode())
        else:
            self._reply(404, b"try /healthz or /metrics\n")

    def _reply(self, status: int, body: bytes, content_type: str = "text/plain; charset=utf-8") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass


def _bind(name: str, listen: str | None) -> _Server:
    if not listen:
        try:
            return _Server(_LOOPBACK, DEFAULT_PORTS.get(name, 0))
        except OSError:
            listen = "0"
    parts = re.fullmatch(r"(?:\[(.+)\]:|([^:]*):)?([0-9]{1,5})", listen.strip())
    if parts is None or int(parts[3]) > 65535:
        raise InputError(f"--listen: expected [HOST:]PORT, got {listen!r}")
    try:
        return _Server(parts[1] or parts[2] or _LOOPBACK, int(parts[3]))
    except OSError as error:
        raise InputError(f"--listen {listen}: {error.strerror}") from error
