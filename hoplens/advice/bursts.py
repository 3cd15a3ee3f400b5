"""Buffer and ECN thresholds for a switch port, from its measured bursts."""

import math
from collections.abc import Iterator

from hoplens.advice.data import IN_RANGE, Advice, Scope
from hoplens_sql.store import Store

_LEAST_BURSTS = 5
_HEADROOM = 1.25

# Several taps may see one port. The one with the deepest queue is the one before the switch smoothed it.
_PORTS = f"""
SELECT
    port, tap, count() AS bursts, countIf(incast) AS incasts, max(rate_bps) AS rate,
    quantileExact(0.5)(peak_queue_bytes) AS median, quantileExact(0.99)(peak_queue_bytes) AS p99,
    quantileExact(0.5)(duration_us) AS length_us,
    countIf(retransmits > 0) AS lossy, minIf(peak_queue_bytes, retransmits > 0) AS least_lossy
FROM microbursts
WHERE {IN_RANGE}
GROUP BY port, tap
HAVING bursts >= {_LEAST_BURSTS}
ORDER BY port, p99 DESC, tap
LIMIT 1 BY port
"""


def buffers(store: Store, scope: Scope) -> Iterator[Advice]:
    """Marking is certain at half the buffer, which leaves the other half for what is sent before the senders
    slow down. It starts at the usual burst's peak, or lower if that leaves no room for the ramp.
    """
    for row in store.rows(_PORTS, scope.parameters):
        buffer_kb = math.ceil(_HEADROOM * row["p99"] / 1000)
        high_kb = max(buffer_kb // 2, 2)
        low_kb = max(min(row["median"] // 1000, high_kb // 4), 1)
        text = (
            f"Give this port a buffer of {buffer_kb} kB. Start ECN marking at {low_kb} kB "
            f"and mark every packet "
            f"from {high_kb} kB."
        )
        evidence = [
            f"{row['bursts']} bursts at the {row['tap']} tap, {row['incasts']} of them incast: peak queue "
            f"{row['median'] / 1000:.0f} kB at the median and {row['p99'] / 1000:.0f} kB at p99",
            f"a full buffer adds {8e6 * buffer_kb / row['rate']:.2f} ms at {row['rate'] / 1e9:g} Gbit/s",
            f"the median burst lasts {row['length_us']:.0f} µs; ECN only helps if a round trip is shorter",
        ]
        if row["lossy"]:
            evidence.append(
                f"{row['lossy']} came with retransmissions, the smallest at "
                f"{row['least_lossy'] / 1000:.0f} kB"
            )
        sizes = {"buffer_bytes": buffer_kb, "ecn_min_bytes": low_kb, "ecn_max_bytes": high_kb}
        yield Advice("buffers", row["port"], text, evidence, {name: 1000 * kb for name, kb in sizes.items()})
