"""What the simulation hands to the wire: who said how much to whom, and when. Times are in seconds."""

from dataclasses import dataclass
from typing import Final, Literal, NamedTuple

TAPS: Final = ("edge", "cluster", "storage")
RETRANSMIT_S: Final = 0.2
"""Linux's least retransmission time-out."""


class Path(NamedTuple):
    """client, near tap, far tap, server. Loss happens between the taps."""

    near: str | None
    far: str | None
    client_s: float
    between_s: float
    server_s: float
    bytes_per_s: float
    segment_bytes: int = 1448
    loss: float = 0
    """Of the answer's segments."""
    request_lost: bool = False
    """Whether the request's last segment is lost once."""
    far_tap_loss: float = 0

    @property
    def one_way_s(self) -> float:
        return self.client_s + self.between_s + self.server_s

    def transfer_s(self, body_bytes: int) -> float:
        """From the first byte sent to the last received, with room for headers and framing."""
        return (body_bytes + 300) * 1.002 / self.bytes_per_s + self.one_way_s


@dataclass(eq=False)
class Connection:
    client: tuple[str, int]
    server: tuple[str, int]
    tls: bool
    sequence: list[int]
    """The next sequence number of the client and of the server."""
    last: "Call | None" = None
    """The call after which it is closed."""


@dataclass(eq=False)
class Call:
    """One request and its answer."""

    connection: Connection
    path: Path
    kind: Literal["stream", "whole", "media", "probe", "get", "put", "bulk"]
    sent_s: float
    """The request's first byte leaves the client."""
    request_bytes: int
    opens: bool = False
    """Whether handshakes come first. They end at `sent_s`."""
    received_s: float = 0
    """The server has all of the request."""
    first_s: float | None = None
    """The server sends the first content. None if it never answers."""
    last_s: float = 0
    answer_bytes: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    status: int = 200
    closed_s: float = 0
    """When the client closes the connection, if this is its last call."""
    jitter_seed: int = 0

    @property
    def begin_s(self) -> float:
        return self.sent_s - (handshake_s(self.path, self.connection.tls) if self.opens else 0)


TCP_TURN_S: Final = 0.00005
TLS_TURN_S: Final = 0.0008


def handshake_s(path: Path, tls: bool) -> float:
    tcp_s = 2 * (path.one_way_s + TCP_TURN_S)
    return tcp_s + (2 * (path.one_way_s + TLS_TURN_S) + 4000 / path.bytes_per_s if tls else 0)
