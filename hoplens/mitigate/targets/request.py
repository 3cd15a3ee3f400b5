"""One HTTP request to the server that a rule names: no proxy, no redirect, bounded in time and size."""

import contextlib
import http.client
import socket
import ssl
import threading
from collections.abc import Mapping
from urllib.parse import urlsplit

from hoplens.mitigate.policy import Remote
from hoplens.mitigate.targets.base import TargetError
from hoplens_schemas.text import decode_text

_MAX_BYTES = 4 << 20
_PASSING = (408, 409, 425, 429)


def request(
    server: Remote,
    timeout_s: float,
    method: str,
    path: str = "",
    body: bytes | None = None,
    headers: Mapping[str, str] = {},
) -> bytes:
    """The body of a 2xx answer. Errors name only the host, since a URL's path can be a secret."""
    url = urlsplit(server.url)
    target = (url.path.rstrip("/") + path if path else url.path or "/") + (url.query and f"?{url.query}")
    try:
        sent = {"User-Agent": "hoplens", "Content-Type": "application/json", **_login(server), **headers}
        connection = http.client.HTTPConnection(url.netloc, timeout=timeout_s)
        if url.scheme == "https":
            context = ssl.create_default_context(cafile=server.ca_file)
            connection = http.client.HTTPSConnection(url.netloc, timeout=timeout_s, context=context)
        connection.connect()
    except (OSError, UnicodeError, http.client.InvalidURL) as error:
        raise TargetError(f"cannot reach {url.netloc}: {error}") from error
    # The socket's own timeout starts again with each byte that trickles in.
    deadline = threading.Timer(timeout_s, _hang_up, [connection.sock])
    deadline.start()
    writes = method != "GET"
    try:
        connection.request(method, target, body, sent)
        response = connection.getresponse()
        answer = response.read(_MAX_BYTES)
    except (http.client.InvalidURL, UnicodeError) as error:
        raise TargetError(f"the URL of {url.netloc} needs percent-encoding", retry=False) from error
    except (OSError, http.client.HTTPException) as error:
        message = f"no answer from {url.netloc} within {timeout_s:g} s: {type(error).__name__}"
        raise TargetError(message, in_doubt=writes) from error
    finally:
        deadline.cancel()
        connection.close()
    if not 200 <= response.status < 300:
        broken = response.status >= 500
        message = f"{url.netloc} answered {response.status} {response.reason}"
        raise TargetError(
            message,
            retry=broken or response.status in _PASSING,
            in_doubt=writes and response.status == 504,
            status=response.status,
        )
    return answer


def _login(server: Remote) -> dict[str, str]:
    if server.token_file is None:
        return {}
    token = decode_text(server.token_file.read_bytes()).strip()
    if not (token.isascii() and token.isprintable()):
        raise OSError(f"{server.token_file} does not hold a token on one line")
    return {"Authorization": f"Bearer {token}"}


def _hang_up(connected: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connected.shutdown(socket.SHUT_RDWR)
