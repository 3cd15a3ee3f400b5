"""What the coordinator remembers of one collector."""

from dataclasses import dataclass, field

from hoplens_schemas.clock import BEGINNING

_MAX_AHEAD = 10_000
_MAX_HOLES = 64


@dataclass
class Source:
    """A collector's messages come through several topics, so they arrive out of order, and perhaps twice.

    A watermark counts only once every message before it has arrived or been given up.
    """

    watermark_ns: int = BEGINNING
    expected: int = 0
    """The lowest sequence number that has neither arrived nor been given up."""
    ahead: dict[str, int] = field(default_factory=dict)
    """The watermarks of the messages beyond that one, by sequence number as JSON spells it."""
    holes: list[tuple[int, int]] = field(default_factory=list)
    """Ranges [first, end) that were given up. Their messages are still taken if they come."""
    moved_at: int = 0
    """The coordinator's clock when the watermark last rose, or the source joined its timeline."""
    waiting_since: int = 0
    timeline: str | None = None

    def take(self, sequence: int, watermark_ns: int, clock: int) -> bool:
        """Note a message. False if it is a repeat."""
        if sequence < self.expected:
            return self._fill(sequence)
        if sequence == self.expected:
            self._count(watermark_ns, clock)
            if self.ahead:
                self._close_up(clock)
            return True
        if str(sequence) in self.ahead:
            return False
        if not self.ahead:
            self.waiting_since = clock
        self.ahead[str(sequence)] = watermark_ns
        return True

    def give_up(self, clock: int, patience_ns: int) -> list[range]:
        """Stop waiting for messages that are overdue, and return their numbers."""
        if not self.ahead or (clock - self.waiting_since < patience_ns and len(self.ahead) < _MAX_AHEAD):
            return []
        lost = []
        for sequence in sorted(map(int, self.ahead)):
            if sequence > self.expected:
                lost.append(range(self.expected, sequence))
                self.expected = sequence
                self._close_up(clock)
        self.holes = [*self.holes, *((hole.start, hole.stop) for hole in lost)][-_MAX_HOLES:]
        return lost

    def _close_up(self, clock: int) -> None:
        while (watermark_ns := self.ahead.pop(str(self.expected), None)) is not None:
            self._count(watermark_ns, clock)

    def _count(self, watermark_ns: int, clock: int) -> None:
        """The expected message has come."""
        self.expected += 1
        self.waiting_since = clock
        if watermark_ns > self.watermark_ns:
            self.watermark_ns, self.moved_at = watermark_ns, clock

    def _fill(self, sequence: int) -> bool:
        for index, (first, end) in enumerate(self.holes):
            if first <= sequence < end:
                rest = (first, sequence), (sequence + 1, end)
                self.holes[index : index + 1] = [hole for hole in rest if hole[0] < hole[1]]
                del self.holes[:-_MAX_HOLES]
                return True
        return False
