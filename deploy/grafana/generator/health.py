"""The dashboard about hoplens itself."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from deploy.grafana.generator import empty
from deploy.grafana.generator.panels import board, chart, listing
from deploy.grafana.generator.sql import (
    EVERY,
    LATEST,
    NODE,
    PER_S,
    lines,
    lines_by,
)


def pipeline() -> Dashboard:
    newest = " UNION ALL ".join(
        f"SELECT '{view}' AS view, nullIf(max({time}), toDateTime64(0, 9)) AS newest FROM hoplens.{view}_data"
        for view, time in (
            ("captures", "time"),
            ("requests", "start"),
            ("sessions", "opened"),
            ("storage_ops", "start"),
            *((f"{layer}_samples", "time") for layer in ("gpu", "host", "engine", "rnic", "storage")),
        )
    )
    return board(
        "pipeline",
        "Pipeline health",
        listing(
            "Newest row of each view",
            f"SELECT view, newest, dateDiff('s', newest, now()) AS age_s FROM ({newest}) AS views "
            "ORDER BY view",
            "Whatever the range. hoplens doctor finds where data stops.",
            "Nothing is stored.",
        ),
        chart(
            "Frames by tap",
            "pps",
            lines_by("captures", f"sum(frames) {PER_S}", "tap", EVERY),
            "What each tap read.",
            empty.TAPS,
        ),
        chart(
            "Lost by the taps",
            "percentunit",
            lines_by("captures", "sum(dropped) / nullIf(sum(frames + dropped), 0)", "tap", EVERY),
            "The monitor's own loss, not the network's.",
            empty.TAPS,
        ),
        chart(
            "Packet collector's limits",
            "cps",
            lines(
                "captures",
                {
                    f"{name} a second": f"sum({name}) {PER_S}"
                    for name in ("undecoded", "evicted", "overflows", "desyncs", "bad_times")
                },
                EVERY,
            ),
            "What it could not read or keep.",
            empty.TAPS,
        ),
        chart(
            "From capture to store",
            "s",
            lines_by("captures_data", "max(dateDiff('s', time, ingested))", "tap", EVERY),
            "The pipeline's lag. For a file it is the file's age.",
            empty.TAPS,
        ).span(12),
        chart(
            "Late rows",
            "short",
            lines_by("late_records", "count()", "stage", EVERY),
            "They came after their window had closed.",
            "No row came late in this range.",
        ).span(12),
        listing(
            "Telemetry sources",
            f"""SELECT node, source, argMax(status, time) AS latest, max(time) AS last_heard,
argMax(ifNull(error, ''), time) AS why, hex(node) AS node_key FROM hoplens.telemetry_sources
WHERE $__timeFilter(time) AND {NODE} GROUP BY node, source
ORDER BY latest IN ('ok', 'absent'), last_heard, node, source LIMIT 200""",
            "Failing ones first, then the longest silent.",
            "No hoplens collect host reported in this range.",
        ),
        listing(
            "Lost messages",
            """SELECT time, cause, place, messages, tap, start, end FROM hoplens.gaps
WHERE $__timeFilter(time) ORDER BY time DESC LIMIT 100""",
            "Results lack their rows. With a tap: the span in which it was not watched.",
            "No message was lost in this range.",
        ),
        listing(
            "Clock offsets, latest 15 minutes",
            f"""SELECT tap, reference_tap, argMax(offset_ms, time) AS latest_offset_ms,
argMax(error_bound_ms, time) AS within_ms
FROM hoplens.clock_offsets WHERE time {LATEST} GROUP BY ALL ORDER BY tap""",
            "Hops need no common clock. Joins with telemetry do.",
            "It takes two taps that see the same traffic.",
        ),
    )
