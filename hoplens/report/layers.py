"""The strips of the timeline. Each aggregate must make sense for one node and for a fleet."""

from typing import Final, NamedTuple

from hoplens.report.words import BLUE, GREEN, GREY, HOPS, ORANGE, PINK, RED, SKY, VIOLET
from hoplens_sql.terms import FAILURES, if_answered


class Series(NamedTuple):
    name: str
    colour: str
    sql: str
    """`step_s` is the length of a step."""


class Strip(NamedTuple):
    title: str
    unit: str
    series: tuple[Series, ...]
    counts: bool = False
    """Whether it counts events, so that a step without a value had none. It is drawn as bars."""


class Layer(NamedTuple):
    name: str
    view: str
    time: str
    strips: tuple[Strip, ...]
    needs: str
    """What fills it."""


_LEVELS = (0.5, 0.95)


def _strip(title: str, unit: str, *series: tuple[str, str, str], counts: bool = False) -> Strip:
    return Strip(title, unit, tuple(Series(*one) for one in series), counts)


def _rate(column: str) -> str:
    return f"max({column} / nullIf(interval_s, 0))"


def _wait(level: float, column: str) -> str:
    """A column's levels share one aggregate, which ClickHouse computes once."""
    return f"quantilesExactInclusive{_LEVELS}({if_answered(column)})[{_LEVELS.index(level) + 1}]"


_HOST = "hoplens collect host"

LAYERS: Final = (
    Layer(
        "Requests",
        "requests",
        "start",
        (
            _strip(
                "First token",
                "ms",
                ("median", BLUE, _wait(0.5, "ttft_ms")),
                ("p95", RED, _wait(0.95, "ttft_ms")),
            ),
            _strip(
                "Whole answers", "ms", ("median wait", BLUE, _wait(0.5, "if(ttft_ms IS NULL, wait_ms, NULL)"))
            ),
            _strip(
                "Requests",
                "/s",
                ("all", GREY, "count() / step_s"),
                ("failed", RED, f"{FAILURES} / step_s"),
                counts=True,
            ),
            _strip(
                "Network, mean",
                "ms",
                *(
                    (hop.split("_")[0], HOPS[hop].colour, f"avg({hop}_ms)")
                    for hop in ("client_network", "switch", "gateway")
                ),
            ),
            _strip("TCP", "/s", ("segments sent again", PINK, "sum(retransmits) / step_s"), counts=True),
        ),
        "a tap that sees its traffic",
    ),
    Layer(
        "Switch",
        "switch_samples",
        "time",
        (
            _strip(
                "Switch queue", "kB", ("deepest", PINK, "max(coalesce(peak_queue_bytes, queue_bytes)) / 1000")
            ),
            _strip("Switch drops", "/s", ("worst port", RED, _rate("drops"))),
        ),
        "a switch exporter, with each port's node in the site file",
    ),
    Layer(
        "RDMA",
        "rnic_samples",
        "time",
        (
            _strip("RDMA traffic", "Gbit/s", ("in, busiest port", GREEN, f"{_rate('rx_bytes')} * 8e-9")),
            _strip(
                "RDMA",
                "/s",
                ("resent", PINK, _rate("retransmits")),
                ("CNPs", SKY, _rate("cnps_handled")),
                ("pauses", VIOLET, _rate("rx_pause_frames")),
                ("refused", RED, _rate("remote_access_errors")),
            ),
        ),
        f"{_HOST} on a node with an RDMA NIC",
    ),
    Layer(
        "Network storage",
        "storage_ops",
        "start",
        (
            _strip(
                "Storage, mean",
                "ms",
                ("reads", ORANGE, "avgIf(latency_ms, operation = 'read')"),
                ("writes", GREY, "avgIf(latency_ms, operation = 'write')"),
            ),
        ),
        HOPS["storage"].needs,
    ),
    Layer(
        "Disks",
        "storage_samples",
        "time",
        (
            _strip(
                "Slowest disk",
                "ms",
                ("reads", ORANGE, "max(read_latency_ms)"),
                ("writes", GREY, "max(write_latency_ms)"),
            ),
        ),
        f"{_HOST}, or iostat's output",
    ),
    Layer(
        "GPU",
        "gpu_samples",
        "time",
        (
            _strip(
                "GPU",
                "%",
                ("busy", BLUE, "100 * avg(utilization)"),
                ("tensor cores", GREEN, "100 * avg(tensor_active)"),
                ("throttled", RED, "100 * avg(toFloat32(throttled))"),
            ),
        ),
        f"{_HOST}, or nvidia-smi's or dcgm-exporter's output",
    ),
    Layer(
        "Engine",
        "engine_samples",
        "time",
        (
            _strip("Engine", "requests", ("running", BLUE, "avg(running)"), ("waiting", RED, "avg(waiting)")),
            _strip("KV cache", "%", ("fullest", VIOLET, "100 * max(kv_cache_usage)")),
        ),
        f"{_HOST} --scrape with the engine's metrics URL",
    ),
    Layer(
        "Host",
        "host_samples",
        "time",
        (
            _strip(
                "CPU",
                "%",
                ("busy", BLUE, "100 * avg(cpu_busy)"),
                ("pressure", RED, "100 * avg(cpu_pressure)"),
            ),
        ),
        f"{_HOST}, or the node exporter's output",
    ),
)
