"""Turns the engine's addresses and captured names into text that is safe to store."""

import re
import socket
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hoplens_collectors.packets.state.exchange import ROUTE_BYTES
from hoplens_collectors.packets.state.packet import IPV4_MAPPED
from hoplens_schemas.jit import entry

MAX_ROUTES = 10_000
OTHER_ROUTES = "(other)"

_IPV4_BYTES = len("255.255.255.255")
_DIGIT_0, _DOT = b"0."
_WORD = re.compile(r"[A-Za-z0-9._:+-]{0,48}")
_SERVICE_NAME = re.compile(r"[A-Za-z][A-Za-z0-9.]{0,80}")
_ID = re.compile(r"[0-9]{4}|^[0-9]+$|[0-9a-fA-F]{12}|(?:[A-Za-z]+[0-9]+){4}")
_SCHEME_AND_HOST = re.compile(r"^[a-zA-Z]+://[^/]*")
_PROBE_ROUTE = re.compile(
    r"/(health[a-z_]*|healthz|ready[z]?|readiness|live[z]?|liveness|ping|metrics)/?$"
    r"|^/grpc\.health\.|/(ServerLive|ServerReady|ModelReady)$"
)
_PROBE_AGENTS = ("kube-probe", "Prometheus", "ELB-HealthChecker", "GoogleHC", "vm_promscrape")


def texts(raw: NDArray[Any], convert: Callable[[bytes], str | None]) -> pa.Array:
    """`convert` of each row's bytes, called once per distinct value."""
    kind, content = pa.binary(raw.nbytes // len(raw)), pa.py_buffer(np.ascontiguousarray(raw))
    encoded = pa.Array.from_buffers(kind, len(raw), [None, content]).dictionary_encode()
    return pa.array(map(convert, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


def addresses(raw: NDArray[np.void]) -> pa.Array:
    offsets, letters = np.zeros(len(raw) + 1, np.int32), np.empty(len(raw) * _IPV4_BYTES, np.uint8)
    size = _write_ipv4(raw["low"].copy(), offsets, letters)
    written = pa.StringArray.from_buffers(len(raw), pa.py_buffer(offsets), pa.py_buffer(letters[:size]))
    is_ipv6 = (raw["high"] != 0) | (raw["low"] >> 32 != IPV4_MAPPED >> 32)
    if is_ipv6.any():
        packed = np.column_stack([raw["high"], raw["low"]])[is_ipv6].astype(">i8")
        written = pc.replace_with_mask(written, pa.array(is_ipv6), texts(packed, _ipv6))
    return written


@entry
def _write_ipv4(values: NDArray[np.int64], offsets: NDArray[np.int32], letters: NDArray[np.uint8]) -> int:
    """The low 32 bits of each as a dotted quad, in Arrow's layout. Returns the number of letters."""
    at = 0
    for row in range(len(values)):
        for shift in (24, 16, 8, 0):
            number = values[row] >> shift & 0xFF
            for place in (100, 10, 1):
                if number >= place or place == 1:
                    letters[at] = _DIGIT_0 + number // place % 10
                    at += 1
            if shift != 0:
                letters[at] = _DOT
                at += 1
        offsets[row + 1] = at
    return at


@lru_cache(maxsize=65_536)
def _ipv6(packed: bytes) -> str:
    return socket.inet_ntop(socket.AF_INET6, packed)


def names(codes: NDArray[np.integer], choices: Sequence[str | None]) -> pa.Array:
    return pa.array(choices, pa.string()).take(np.ascontiguousarray(codes))


def word(raw: bytes) -> str | None:
    """A method or a product name, if it looks like one. A spreadsheet would run what begins with a sign."""
    text = raw.strip(b"\0").decode("latin-1")
    return text if text[:1].isalnum() and _WORD.fullmatch(text) else None


@lru_cache(maxsize=MAX_ROUTES)
def masked_route(raw: bytes) -> str | None:
    """A path with `*` for each part that may be an id, a key or anything else than a plain name."""
    path = raw.rstrip(b"\0").decode("latin-1")
    parts = _SCHEME_AND_HOST.sub("", path).split("/")
    if len(parts) < 2 or parts[0]:
        return None
    if len(path) == ROUTE_BYTES:
        parts[-1] = "*"
    return "/".join(part if _is_name(part) else "*" for part in parts)


def _is_name(part: str) -> bool:
    if "." in part and _SERVICE_NAME.fullmatch(part) and not _ID.search(part):
        return True
    return bool(_WORD.fullmatch(part)) and len(part) <= 32 and not _ID.search(part)


class Routes:
    """Bounds the distinct routes of a tap, so that a scanner cannot flood the store's dictionaries."""

    def __init__(self) -> None:
        self._known: set[str] = set()

    def __call__(self, raw: bytes) -> str | None:
        route = masked_route(raw)
        if route is None or route in self._known:
            return route
        if len(self._known) >= MAX_ROUTES:
            return OTHER_ROUTES
        self._known.add(route)
        return route


def are_probes(routes: pa.Array, agents: pa.Array) -> NDArray[np.bool_]:
    by_route = pc.match_substring_regex(routes, _PROBE_ROUTE.pattern).fill_null(False)
    probes: NDArray[np.bool_] = pc.or_(by_route, pc.is_in(agents, pa.array(_PROBE_AGENTS))).to_numpy(
        zero_copy_only=False
    )
    return probes
