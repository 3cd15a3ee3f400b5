"""One HTTP request, bounded in time and size. It goes to the named server only: no proxy, no redirect."""

import contextlib
import http.client
import socket
import ssl
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol
from urllib.parse import urlsplit

MAX_BYTES = 32 << 20


class Server(Protocol):
    url: str
    token_file: Path | None
    ca_file: Path | None


class HttpError(OSError):
    """The request may have reached the server. Messages name only the host, since a path can be a secret."""


class StatusError(HttpError):
    def __init__(self, host: str, response: http.client.HTTPResponse, body: bytes) -> None:
        super().__init__(f"{host} answered {response.status} {response.reason}")
        self.status = response.status
        self.body = body


class TooLargeError(HttpError):
    pass


class NoAnswerError(HttpError, TimeoutError):
    pass


def request(
    server: Server,
    timeout_s: float,
    method: str = "GET",
    path: str = "",
    body: bytes | None = None,
    headers: Mapping[str, str] = {},
    alpn: Sequence[str] = ("http/1.1",),
) -> bytes:
    """The body of a 2xx answer, from the server's URL with `path` added.

    Any OSError other than an HttpError means that nothing was sent.
    """
    url = urlsplit(server.url)
    target = (url.path.rstrip("/") + path if path else url.path or "/") + (url.query and f"?{url.query}")
    headers = {"User-Agent": "hoplens", **_login(server), **headers}
    connection = _connect(server, timeout_s, alpn)
    # The socket's own timeout starts again with each byte that trickles in.
    deadline = threading.Timer(timeout_s, _hang_up, [connection.sock, late := threading.Event()])
    deadline.daemon = True
    deadline.start()
    try:
        connection.request(method, target, body, headers)
        with connection.getresponse() as response:
            answer = response.read(MAX_BYTES + 1)
        if late.is_set():
            raise TimeoutError
    except (OSError, UnicodeError, http.client.HTTPException) as error:
        if late.is_set() or isinstance(error, TimeoutError):
            raise NoAnswerError(f"no answer from {url.netloc} within {timeout_s:g} s") from error
        raise HttpError(f"{url.netloc} gave no valid HTTP answer: {type(error).__name__}") from error
    finally:
        deadline.cancel()
        connection.close()
    if not 200 <= response.status < 300:
        raise StatusError(url.netloc, response, answer)
    if len(answer) > MAX_BYTES:
        raise TooLargeError(f"{url.netloc} sent over {MAX_BYTES >> 20} MiB")
    if response.length:
        raise HttpError(f"{url.netloc} closed the connection in mid-answer")
    return answer


def tls_context(ca_file: Path | None) -> ssl.SSLContext:
    """Checks the chain, the dates and the name as kubectl does.

    Python 3.13 also insists on RFC 5280's extensions, which the CAs of older EKS clusters lack.
    """
    context = ssl.create_default_context(cafile=ca_file)
    context.verify_flags = context.verify_flags & ~ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def _connect(server: Server, timeout_s: float, alpn: Sequence[str]) -> http.client.HTTPConnection:
    url = urlsplit(server.url)
    try:
        connection = http.client.HTTPConnection(url.netloc, timeout=timeout_s)
        if url.scheme == "https":
            context = tls_context(server.ca_file)
            context.set_alpn_protocols(alpn)
            connection = http.client.HTTPSConnection(url.netloc, timeout=timeout_s, context=context)
        connection.connect()
    except (OSError, UnicodeError, http.client.InvalidURL) as error:
        raise ConnectionError(f"cannot reach {url.netloc}: {error}") from error
    return connection


def _login(server: Server) -> dict[str, str]:
    if server.token_file is None:
        return {}
    token = server.token_file.read_text("utf-8-sig", "replace").strip()
    if not (token.isascii() and token.isprintable()):
        raise OSError(f"{server.token_file} does not hold a token on one line")
    return {"Authorization": f"Bearer {token}"}


def _hang_up(connected: socket.socket, late: threading.Event) -> None:
    late.set()
    with contextlib.suppress(OSError):
        connected.shutdown(socket.SHUT_RDWR)
