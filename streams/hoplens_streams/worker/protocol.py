"""What the routers and the last stage tell the coordinator, and its answer.

A collector's messages are spread over many partitions, and its watermark holds only once all earlier ones
have been read. So the routers report the headers, and the coordinator, which sees no rows, orders them.
"""

from typing import Any, NamedTuple

from pydantic import TypeAdapter

from hoplens_streams.worker.messages import Partition, Watermark
from hoplens_streams.worker.timelines import Labels

_FORMAT = 2
UNREADABLE = -1

Header = tuple[int, int, int, int, int, int, int, int | None, int, int]
"""Indexes into `Offer.partitions` and `Offer.sources` (or UNREADABLE), the message's offset and the next,
its append time, sequence number, watermark, latest time, age in ms, and the rows that a stage will take."""


class Offer(NamedTuple):
    """The messages that a router has read and not yet routed, in order of append time."""

    router: int
    partitions: list[Partition]
    sources: list[tuple[str, Labels]]
    headers: list[Header]
    more: bool
    """Whether its partitions hold further messages."""
    age_ms: int
    """How long ago it asked where they end."""


class Done(NamedTuple):
    """A partition of the last stage has finished a step."""

    number: int
    step: int


class Run(NamedTuple):
    """Neighbouring messages that go to one timeline, or to none if they are repeats or unreadable."""

    first: int
    end: int
    timeline: str | None


class Plan(NamedTuple):
    """One router's part of a step."""

    step: int
    runs: list[tuple[Partition, list[Run]]]
    offsets: list[tuple[Partition, int]]
    """Where the next step begins."""
    watermarks: dict[str, Watermark]
    more: bool
    """Whether there is a backlog, so that the next offer should follow at once."""


_JSON: TypeAdapter[Any] = TypeAdapter(Any)
_KINDS: dict[str, TypeAdapter[Offer | Done | Plan]] = {
    kind.__name__: TypeAdapter(kind) for kind in (Offer, Done, Plan)
}


def encode(content: Offer | Done | Plan) -> bytes:
    return _JSON.dump_json({"format": _FORMAT, "kind": type(content).__name__, "fields": content})


def decode(data: bytes) -> Offer | Done | Plan | None:
    """None for format 1, in which release 0.1 noted how far the public topics reached."""
    whole = _JSON.validate_json(data)
    return None if whole["format"] == 1 else _KINDS[whole["kind"]].validate_python(whole["fields"])
