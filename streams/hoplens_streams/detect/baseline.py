"""What is usual for one series: its latest normal samples, and its level at each hour of the day."""

from dataclasses import dataclass, field
from statistics import median

LEAST_SAMPLES = 12
MAX_SAMPLES = 240
SIGMAS_PER_JITTER = 1.4826
"""A normal distribution's standard deviation, over its median absolute deviation."""
_LEAST_FOR_AN_HOUR = 60
_LEAST_FOR_A_TAIL = 36
"""Among fewer, a fault that began while they were learned would pass for the tail."""


def quantile(values: list[float], share: float) -> float:
    return sorted(values)[int(share * (len(values) - 1))]


@dataclass(slots=True)
class Baseline:
    """A latency is a straight line in the size of the request, and its scatter is a share of that line."""

    values: list[float] = field(default_factory=list)
    sizes: list[float] = field(default_factory=list)
    hours: dict[int, float] = field(default_factory=dict)
    """The median at the end of each hour of the day (UTC), as a running mean over days."""
    hour: int = 0
    """Of the latest sample, since the epoch."""
    unfitted: int = 0
    median: float = 0
    tail: float = 0
    jitter: float = 0
    intercept: float = 0
    slope: float = 0
    large: float = 0
    """The 90th percentile of size. Little is known of larger requests."""
    relative_jitter: float = 0
    relative_tail: float = 1

    @property
    def ready(self) -> bool:
        return len(self.values) >= LEAST_SAMPLES

    def learn(self, value: float, size: float, hour: int) -> None:
        if hour != self.hour and len(self.values) >= _LEAST_FOR_AN_HOUR:
            self.hours[self.hour % 24] = (self.hours.get(self.hour % 24, self.median) + self.median) / 2
        self.hour = hour
        self.values.append(value)
        self.sizes.append(size)
        self.unfitted += 1
        if self.ready and self.unfitted * 8 >= len(self.values):
            del self.values[:-MAX_SAMPLES], self.sizes[:-MAX_SAMPLES]
            self._fit()

    def daily_rise(self, hour: int) -> float:
        """How far above its present median the series has been at this hour on earlier days."""
        return max(self.hours.get(hour % 24, self.median) - self.median, 0)

    def expected(self, size: float, hour: int) -> float:
        return self.intercept + self.slope * size + self.daily_rise(hour)

    def _fit(self) -> None:
        self.unfitted, self.median, self.tail = 0, median(self.values), quantile(self.values, 0.95)
        self.jitter = median(abs(value - self.median) for value in self.values)
        if not self.median and not self.tail and not any(self.sizes):
            self.intercept = 0
            return
        pairs = sorted(zip(self.sizes, self.values, strict=True))
        # A line through the medians of the smaller half and of the largest few, which outliers do not move.
        low, high = pairs[: len(pairs) // 2], pairs[-max(len(pairs) // 8, 3) :]
        run, climb = (median(p[n] for p in high) - median(p[n] for p in low) for n in (0, 1))
        self.slope = max(climb / run, 0) if run > 0 else 0
        self.intercept = max(median(value - self.slope * size for size, value in pairs), 0)
        self.large = quantile(self.sizes, 0.9)
        ratios = [value / line for size, value in pairs if (line := self.intercept + self.slope * size) > 0]
        self.relative_jitter = median(abs(ratio - 1) for ratio in ratios or [1])
        self.relative_tail = quantile(ratios, 0.75) if len(ratios) >= _LEAST_FOR_A_TAIL else 1
