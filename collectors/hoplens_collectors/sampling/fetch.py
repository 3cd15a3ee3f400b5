"""One HTTP GET, bounded in time and size. It goes to the named server only: no proxy, no redirect."""

import time
from urllib.parse import urlsplit

from hoplens_schemas.site.telemetry import Server

MAX_BYTES = 32 << 20


def fetch(server: Server, timeout_s: float, path: str = "") -> str:
    """The body at the server's URL with `path` added. Raises OSError with the cause."""
    import http.client
    import ssl

    url = urlsplit(server.url.rstrip("/") + path if path else server.url)
    headers = {"User-Agent": "hoplens"}
    if server.token_file:
        token = server.token_file.read_text(encoding="ascii", errors="replace").strip()
        if not (token.isascii() and token.isprintable()):
            raise OSError(f"{server.token_file} does not hold a token on one line")
        headers["Authorization"] = f"Bearer {token}"
    connection = http.client.HTTPConnection(url.netloc, timeout=timeout_s)
    if url.scheme == "https":
        context = ssl.create_default_context(cafile=server.ca_file)
        connection = http.client.HTTPSConnection(url.netloc, timeout=timeout_s, context=context)
    deadline = time.monotonic() + timeout_s
    body = bytearray()
    try:
        target = (url.path or "/metrics") + (f"?{url.query}" if url.query else "")
        connection.request("GET", target, headers=headers)
        response = connection.getresponse()
        if response.status != 200:
            raise OSError(f"{url.netloc} answered {response.status} {response.reason}")
        while block := response.read1(1 << 18):
            body += block
            if len(body) > MAX_BYTES:
                raise OSError(f"{url.netloc} sent over {MAX_BYTES >> 20} MiB")
            if time.monotonic() > deadline:
                raise TimeoutError
        if response.length:
            raise OSError(f"{url.netloc} closed the connection in mid-answer")
    except http.client.HTTPException as error:
        raise OSError(f"{url.netloc} gave no valid HTTP answer: {type(error).__name__}") from error
    finally:
        connection.close()
    return body.decode(errors="replace")
