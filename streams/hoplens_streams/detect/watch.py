"""One signal in one place: how much speaks for its being abnormal, and the evidence."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import median

from hoplens_streams.detect.readings import key_of
from hoplens_streams.detect.signals import SIGNALS, TICK_NS, Signal, amount

MAX_CLIENTS = 1000
SUSPECT = 3
"""The score from which a latency is an incident if another layer confirms it."""
_OVERLOAD = 72
"""The strain at which load is no excuse any more: three minutes in which most requests were slow."""
_RECENT = 9
_MOST_LOST = 3
_HEADROOM = 2
"""The score stops this far above the one that fires, so that a long fault ends as fast as a short one."""


@dataclass(slots=True)
class Watch:
    """The score gains with abnormal samples and loses with normal ones. A run lasts while it is above 0."""

    name: str
    node: str
    subject: str
    score: int = 0
    strain: int = 0
    """What the score would have gained while a surge of requests explained the latency."""
    streak: int = 0
    """Steps in a row in which abnormal samples were the majority."""
    firing: bool = False
    seen: int = 0
    """The step of its latest sample."""
    first_ns: int = 0
    last_ns: int = 0
    """The first and the latest abnormal sample of the run."""
    note: str = ""
    recent: list[tuple[int, float, float]] = field(default_factory=list)
    """The time, value and usual value of the latest samples that are evidence."""
    pending: list[tuple[str, float, float, str]] = field(default_factory=list)
    """The kind, value, size and workload of samples that are learned if the run comes to nothing."""
    events: list[tuple[int, float, float]] = field(default_factory=list)
    """The step, amount and total of an event's window."""
    hit: dict[str, float] = field(default_factory=dict)
    """Requests by client that no incident has counted yet."""

    @property
    def signal(self) -> Signal:
        return SIGNALS[self.name]

    @property
    def key(self) -> str:
        return key_of(self.name, self.node, self.subject)

    def keep(self, *entries: tuple[int, float, float]) -> None:
        self.recent = [*self.recent, *entries][-_RECENT:]

    def abnormal(self, at: int, value: float, usual: float, note: str) -> None:
        self.first_ns, self.last_ns, self.note = self.first_ns or at, max(self.last_ns, at), note
        self.keep((at, value, usual))

    def count(self, client: str, requests: float) -> None:
        client = client if client in self.hit or len(self.hit) < MAX_CLIENTS else ""
        self.hit[client] = self.hit.get(client, 0) + requests

    def vote(self, votes: int, may_fire: bool = True, excused: bool = False) -> None:
        """Add one step's abnormal samples less its normal ones."""
        signal = self.signal
        change = max(min(votes, signal.gain), -_MOST_LOST)
        self.streak = self.streak + 1 if change > 0 else 0
        if change < 0:
            self.strain = max(self.strain + 2 * change, 0)
        elif change and excused and not self.firing and self.strain < _OVERLOAD:
            self.strain, change = self.strain + change, 0
        self.score = max(min(self.score + change, signal.needs + _HEADROOM), int(self.strain > 0))
        self.firing |= may_fire and self.score >= signal.needs
        if not self.score:
            self.clear()

    def add_event(self, tick: int, count: float, among: float) -> None:
        _, before, others = self.events.pop() if self.events and self.events[-1][0] == tick else (tick, 0, 0)
        self.events.append((tick, before + count, others + among))

    def weigh_events(self, tick: int, may_clear: bool) -> None:
        signal = self.signal
        while self.events and (tick - self.events[0][0]) * TICK_NS >= signal.window_s * 10**9:
            del self.events[0]
        if not self.first_ns and not self.firing:
            return  # Nothing has happened, and only the totals are being kept.
        total, among = sum(event[1] for event in self.events), sum(event[2] for event in self.events)
        steps = len({step for step, count, _ in self.events if count})
        if total >= max(signal.rise, signal.share * among) and steps >= signal.needs:
            self.firing, self.score, self.recent = True, 1, [(self.last_ns, total, 0)]
        elif self.firing and not may_clear:
            return
        elif self.firing or not total:
            self.clear()

    def clear(self) -> None:
        self.score = self.strain = self.streak = self.first_ns = self.last_ns = 0
        self.firing, self.recent, self.hit = False, [], {}

    def take_hit(self) -> Counter[str]:
        whole = Counter({client: round(count) for client, count in self.hit.items()})
        self.hit = {}
        return whole

    def evidence(self) -> str:
        signal = self.signal
        now, usual = (amount(median(entry[n] for entry in self.recent), signal.unit) for n in (1, 2))
        return signal.text.format(now=now, usual=usual, subject=self.subject, note=self.note)
