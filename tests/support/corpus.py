"""The recordings in ../shared/corpus and tests/recordings, set against the client's own timings."""

import json
import math
import statistics
from functools import cache, partial

import pyarrow as pa

from hoplens_collectors.merge import merge
from hoplens_collectors.packets.collector import collect_frames
from hoplens_collectors.packets.files import read_capture
from hoplens_schemas.records import all_records
from hoplens_schemas.site import load_site
from hoplens_streams.pipeline import Pipeline
from tests.support import needs

SCENARIOS = (
    "stream-plain",
    "stream-tls",
    "stream-h2",
    "slow-switch",
    "slow-client",
    "slow-storage",
    "slow-cluster",
    "lossy",
    "incast",
)


RECORDINGS = needs.ROOT / "tests" / "recordings"
BUSY_SCENARIOS = ("concurrent", "proxy", "nat", "resumption", "ipv6", "fast-tokens", "grpc")


def plain_rows(tables):
    """Rows as dicts, with times as nanoseconds."""
    table = pa.concat_tables(tables)
    fields = [f.with_type(pa.int64()) if pa.types.is_timestamp(f.type) else f for f in table.schema]
    return table.cast(pa.schema(fields)).to_pylist()


def by_record(batches):
    """Each record's rows. A stored row replaces an earlier one with its key, as in the database."""
    batches = list(batches)
    result = {}
    for name, record in all_records().items():
        rows = plain_rows([record.empty(), *(batch.table for batch in batches if batch.record is record)])
        if record.stored:
            rows = [row for _, row in sorted({tuple(r[k] for k in record.key): r for r in rows}.items())]
        result[name] = rows
    return result


def run_stages(taps, site):
    """What `analyze` would store, without a database. `taps` maps names to paths or to blocks of frames."""
    blocks = {tap: read_capture(str(at)) if not isinstance(at, list) else at for tap, at in taps.items()}
    pipeline = Pipeline(site)
    reports = merge(collect_frames(tap, frames, site) for tap, frames in blocks.items())
    return by_record(
        batch for report in reports for batch in pipeline.step(report.batches, report.watermark_ns)
    )


def recording(folder):
    """A recording's truth, its taps' files and its site."""
    truth = json.loads((folder / "truth.json").read_text())
    taps = {tap: next(folder.glob(f"{tap}.pcap.*")) for tap in truth["tcpdump"]}
    config = folder / "site.toml"
    return truth, taps, load_site(config if config.exists() else None, truth["servers"], truth["storage"])


def folder_of(scenario):
    return needs.shared("corpus", scenario) if scenario in SCENARIOS else RECORDINGS / scenario


@cache
def analyzed(scenario):
    truth, taps, site = recording(folder_of(scenario))
    return truth, run_stages(taps, site)


def paired_with_truth(truth, requests):
    """Each true request, with the row on its client port that starts nearest to it.

    Of streams that start together on one connection, the number of tokens tells which is which.
    """

    def distance(true, row):
        other_length = "client_port" not in true and row["chunks"] != len(true["token_ms"])
        return abs(row["start"] - true["start_ns"]) + other_length * 3_000_000

    pairs = []
    for true in truth["requests"]:
        same_port = [
            row for row in requests if row["client_port"] == true.get("client_port", row["client_port"])
        ]
        pairs.append((true, min(same_port, key=partial(distance, true), default=None)))
    return pairs


def ttft_errors(truth, requests):
    """A stream that was not found, or got no TTFT, has an infinite error."""
    streams = [(true, row) for true, row in paired_with_truth(truth, requests) if true["kind"] == "stream"]
    return [
        abs(row["ttft_ms"] - true["ttft_ms"]) if row and row["ttft_ms"] else math.inf for true, row in streams
    ]


def hop_changes(truth, requests):
    """How far the fault moved the median of each known hop."""
    changes = {}
    for hop in ("client_network", "upload", "switch", "gateway", "storage", "cluster"):
        halves = [[], []]
        for true, row in paired_with_truth(truth, requests):
            if row[f"{hop}_ms"] is not None:
                halves[true["start_ns"] >= truth["fault"]["start_ns"]].append(row[f"{hop}_ms"])
        if all(halves):
            changes[hop] = statistics.median(halves[1]) - statistics.median(halves[0])
    return changes
