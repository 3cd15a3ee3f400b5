"""Connects to a replica, and asks it for one token through the OpenAI API."""

import json
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from hoplens_collectors import http_client
from hoplens_collectors.probes.results import FAULTS, Result, twins_median

MARK = "hoplens-probe"
"""The User-Agent, and under TLS one of the offered protocols. Packet collectors know a probe by it."""
_SLOW_FACTOR, _SLOW_MS = 3, 100
_NO_SUCH_API = (400, 404, 405)


@dataclass
class Replica:
    name: str
    url: str
    model: str | None = None
    """Without it, the first that the replica lists."""
    token_file: Path | None = None
    ca_file: Path | None = None


def probe(replica: Replica, timeout_s: float) -> Result:
    result, url = Result("token", replica.name), urlsplit(replica.url)
    try:
        began = time.monotonic()
        socket.create_connection(
            (url.hostname, url.port or (443 if url.scheme == "https" else 80)), timeout_s
        ).close()
        result.connect_ms = 1000 * (time.monotonic() - began)
        replica.model = replica.model or str(_ask(replica, timeout_s, "/v1/models")["data"][0]["id"])
        result.latency_ms = _one_token_ms(replica, timeout_s)
    except http_client.StatusError as error:
        # A missing key says nothing of the replica's health.
        result.blame("skipped" if error.status in (401, 403) else "failed", str(error))
    except OSError as error:
        result.blame("failed", f"no connection: {error}" if result.connect_ms is None else str(error))
    except (ValueError, LookupError, TypeError):
        result.blame("failed", "its answer holds no output in the OpenAI API's form")
    return result


def compare(results: Sequence[Result], replicas: Sequence[Replica]) -> Iterator[tuple[str, str]]:
    """Mark those that are far slower than the others of their model, and give the findings."""
    for result, replica in zip(results, replicas, strict=True):
        twins = [other for other, own in zip(results, replicas, strict=True) if own.model == replica.model]
        usual_ms = twins_median(result, twins, lambda twin: twin.latency_ms)
        if usual_ms and result.latency_ms and result.latency_ms > _SLOW_FACTOR * usual_ms + _SLOW_MS:
            result.blame(
                "slow", f"one token took {result.latency_ms:.0f} ms, and {usual_ms:.0f} ms on its peers"
            )
        if result.verdict in FAULTS:
            yield result.target, f"a probe of {result.target}: {result.detail}"


def _one_token_ms(replica: Replica, timeout_s: float) -> float:
    def timed(path: str, **prompt: Any) -> float:
        began = time.monotonic()
        if not _ask(replica, timeout_s, path, {"model": replica.model, "max_tokens": 1, **prompt})["choices"]:
            raise ValueError
        return 1000 * (time.monotonic() - began)

    try:
        return timed("/v1/completions", prompt="Hi")
    except http_client.StatusError as error:
        if error.status not in _NO_SUCH_API:
            raise
    return timed("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}])


def _ask(replica: Replica, timeout_s: float, path: str, body: dict[str, Any] | None = None) -> Any:
    method, data = ("POST", json.dumps(body).encode()) if body else ("GET", None)
    headers = {"User-Agent": MARK, "Content-Type": "application/json"}
    return json.loads(
        http_client.request(replica, timeout_s, method, path, data, headers, ("http/1.1", MARK))
    )
