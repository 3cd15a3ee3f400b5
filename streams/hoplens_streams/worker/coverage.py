"""Finding the spans in which a tap was not watched, from when its collectors come and go."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from hoplens_schemas.clock import SECOND

MAX_WATCHERS = 20_000
_REPORT_NS = 30 * SECOND
"""A gap that goes on is told in pieces of this length, so that no row needs to be revised."""
_AHEAD_NS = 10 * SECOND
"""A clock that was further ahead than this would hide a gap, so Kafka's tells when that began."""
_ALONE_NS = 86_400 * SECOND
_AMONG_OTHERS_NS = 600 * SECOND
"""For so long a collector is missed, if none or if others have its tap. If it returns, the rest is told."""


@dataclass
class Watcher:
    """One run of a collector, at one tap."""

    source: str
    tap: str
    host: str
    began_ns: int
    until_ns: int
    """On its own clock. Up to here it has watched, or a gap has been told."""
    first_heard_ns: int
    last_heard_ns: int
    """On Kafka's clock."""
    state: str = "watching"
    """Or else ended, if it said so, or silent."""
    succeeded_another: bool = False

    @property
    def identity(self) -> tuple[str, str]:
        return self.host, self.source.rpartition("@")[0]


class Coverage:
    def __init__(self) -> None:
        self._watchers: dict[str, list[Watcher]] = {}

    def heard(self, source: str, host: str, taps: Sequence[str], time_ns: int, sent_ns: int) -> None:
        if source not in self._watchers:
            self._watchers[source] = [
                Watcher(source, t, host, time_ns, time_ns, sent_ns, sent_ns) for t in taps
            ]
            self._forget()
        for watcher in self._watchers.get(source, ()):
            watcher.until_ns, watcher.last_heard_ns = max(watcher.until_ns, time_ns), sent_ns
            watcher.state = "watching"

    def left(self, source: str, *, ended: bool) -> None:
        for watcher in self._watchers.get(source, ()):
            watcher.state = "ended" if ended else "silent"

    def gaps(self, now_ns: int) -> Iterator[tuple[str, str, int, int]]:
        """The source, tap, start and end of each span that has not been told yet."""
        by_tap: dict[str, list[Watcher]] = defaultdict(list)
        for watchers in self._watchers.values():
            for watcher in watchers:
                by_tap[watcher.tap].append(watcher)
        for watchers in by_tap.values():
            watching = [watcher for watcher in watchers if watcher.state == "watching"]
            for gone in [watcher for watcher in watchers if watcher.state != "watching"]:
                if successor := _successor(gone, watchers, watching):
                    successor.succeeded_another, end_ns = True, successor.began_ns
                    self._drop(gone)
                    if gone.until_ns > max(end_ns, gone.last_heard_ns + _AHEAD_NS):
                        gone.until_ns = gone.last_heard_ns
                elif _is_missed(gone, bool(watching), now_ns) and now_ns - gone.until_ns >= _REPORT_NS:
                    end_ns = now_ns
                else:
                    continue
                if end_ns > gone.until_ns:
                    yield gone.source, gone.tap, gone.until_ns, end_ns
                    gone.until_ns = end_ns

    def save(self) -> dict[str, list[dict[str, Any]]]:
        return {source: [vars(watcher) for watcher in own] for source, own in self._watchers.items()}

    def restore(self, saved: object) -> None:
        self._watchers = TypeAdapter(dict[str, list[Watcher]]).validate_python(saved)

    def _drop(self, watcher: Watcher) -> None:
        self._watchers[watcher.source].remove(watcher)
        if not self._watchers[watcher.source]:
            del self._watchers[watcher.source]

    def _forget(self) -> None:
        while sum(map(len, self._watchers.values())) > MAX_WATCHERS:
            del self._watchers[
                min(self._watchers, key=lambda source: self._watchers[source][0].last_heard_ns)
            ]


def _successor(gone: Watcher, watchers: list[Watcher], watching: list[Watcher]) -> Watcher | None:
    """The same collector's next run. If the tap had no other collector, any that came later will do."""
    alone = not any(other.first_heard_ns < gone.last_heard_ns for other in watching)
    later = (w for w in watchers if w.first_heard_ns > gone.last_heard_ns and not w.succeeded_another)
    same = [w for w in later if alone or w.identity == gone.identity]
    return min(same, key=lambda w: (w.identity != gone.identity, w.first_heard_ns), default=None)


def _is_missed(gone: Watcher, others_watch: bool, now_ns: int) -> bool:
    """One that ends in good order while others have its tap is taken to be retired, as with its node."""
    if others_watch and gone.state == "ended":
        return False
    return now_ns - gone.last_heard_ns < (_AMONG_OTHERS_NS if others_watch else _ALONE_NS)
