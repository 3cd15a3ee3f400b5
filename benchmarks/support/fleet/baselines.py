"""What sites use today, on the same attempts: an alert on p95, and Envoy's outlier detection."""

from collections import defaultdict

import numpy as np

from benchmarks.support.fleet.traffic import Request

Alerts = list[tuple[float, int]]
"""When each fired, and for which replica."""

_LEARNED_S, _WINDOW_S, _EVERY_S, _FOR = 400, 300, 15, 4
_SAME_ALERT_S = 300
_ERRORS = ("refused", "server_error", "cut_off", "timeout")


def p95_threshold(attempts: list[Request], until_s: float) -> Alerts:
    """For a minute, a replica's p95 of TTFT over 5 minutes is above twice the fleet's of the first 400 s."""
    rows = np.array([(a.end_s, a.replica, a.first_s - a.start_s) for a in attempts if a.stream and a.first_s])
    rows = rows[rows[:, 0].argsort()]
    limit, alerts = 2 * np.quantile(rows[rows[:, 0] < _LEARNED_S, 2], 0.95), []
    times = np.arange(_LEARNED_S, until_s, _EVERY_S)
    for replica in np.unique(rows[:, 1]):
        ends, _, waits = rows[rows[:, 1] == replica].T
        late, (begin, end) = (
            np.append(0, (waits > limit).cumsum()),
            ends.searchsorted((times - _WINDOW_S, times)),
        )
        over = late[end] - late[begin] > 0.05 * (end - begin)
        firing = np.convolve(over, np.ones(_FOR))[: len(times)] >= _FOR
        alerts += [(time, int(replica)) for time in times[firing].tolist()]
    return _grouped(alerts)


def envoy(attempts: list[Request], until_s: float) -> Alerts:
    """Its defaults eject after 5 failures in a row. Its success rates need 100 requests to a host in 10 s."""
    streaks, alerts = defaultdict[int, int](int), []
    for attempt in sorted(attempts, key=lambda own: own.end_s):
        streaks[attempt.replica] = (streaks[attempt.replica] + 1) * (attempt.outcome in _ERRORS)
        if streaks[attempt.replica] >= 5 and attempt.end_s < until_s:
            alerts.append((attempt.end_s, attempt.replica))
    return _grouped(alerts)


def _grouped(alerts: Alerts) -> Alerts:
    """One that fires again soon for the same replica is the same alert."""
    last, firsts = dict[int, float](), []
    for time, replica in sorted(alerts):
        if time - last.get(replica, -np.inf) > _SAME_ALERT_S:
            firsts.append((time, replica))
        last[replica] = time
    return firsts
