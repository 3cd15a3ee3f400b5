"""The columns that come from the Ethernet driver's statistics: pauses, and the physical port's errors."""

from collections.abc import Mapping
from functools import lru_cache

from hoplens_collectors.sampling.counters import Counters
from hoplens_collectors.sampling.rows import BASELINE, Row, total

# For each column, the ways of mlx5, bnxt_en and ice to count it, with `+` between counters that add up.
# `{w}` is rx and tx, and `{p}` each priority. A driver's totals of these come last.
_NAMES = {
    "{w}_pause_frames": "{w}_prio{p}_pause+{w}_global_pause {w}_pfc_ena_frames_pri{p}+{w}_pause_frames "
    "{w}_priority_{p}_xoff.nic+link_xoff_{w}.nic {w}_pause_ctrl_phy {w}_pfc_frames+{w}_pause_frames",
    "{w}_pause_us": "{w}_prio{p}_pause_duration+{w}_global_pause_duration pfc_pri{p}_{w}_duration_us",
    "{w}_discards": "{w}_discards_phy {w}_stat_discard",
    "rx_errors": "rx_crc_errors_phy rx_fcs_err_frames",
    "symbol_errors": "rx_symbol_err_phy rx_pcs_symbol_err_phy rx_pcs_symbol_err",
    "link_downs": "link_down_events_phy link_down_events",
}
_TRAFFIC = {"{w}_bytes": "{w}_bytes_phy", "{w}_packets": "{w}_packets_phy"}


def _ways(names: Mapping[str, str]) -> dict[str, list[set[str]]]:
    return {
        column.format(w=w): [
            {name.format(w=w, p=p) for name in way.split("+") for p in range(8)} for way in ways.split()
        ]
        for column, ways in names.items()
        for w in ("rx", "tx")
    }


STATISTICS = frozenset(name for ways in _ways(_NAMES).values() for way in ways for name in way)
TRAFFIC = frozenset(name for ways in _ways(_TRAFFIC).values() for way in ways for name in way)
"""All that passed the port. Where the RDMA device's counters are there too, these would count it again."""
_WAYS = _ways(_NAMES | _TRAFFIC)


def link_row(
    counters: Counters, device: str, port: int, readings: Mapping[tuple[str, str], float | None]
) -> Row:
    """From the statistics of a port's interfaces, by interface and name."""
    change = counters.change((device, port), readings)
    row: Row = {"device": device, "port": port, "interval_s": change.seconds, BASELINE: change.first}
    for column, keys in _plan(tuple(readings)).items():
        parts = list(map(change.count, keys))
        row[column] = total(parts)
        # Priorities are paused at the same time, so their times do not add up.
        if column.endswith("_us") and row[column]:
            row[column] = max(filter(None, parts))
    return row


@lru_cache(maxsize=256)
def _plan(present: tuple[tuple[str, str], ...]) -> dict[str, list[tuple[str, str]]]:
    """For each column, the way of which the most counters are there."""
    return {
        column: keys
        for column, ways in _WAYS.items()
        if (keys := max(([key for key in present if key[1] in way] for way in ways), key=len))
    }
