"""How well real sessions get their actor, replayed as TLS packets through `analyze`.

    python -m benchmarks.traces [--traces sessions.csv]

The shipped weights were fitted to these sessions. So each is also judged with weights that were fitted
without it, in seven folds, and that is the figure to quote. Last come the weights that fit all sessions.
"""

import argparse
import ipaddress
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

import hoplens
from hoplens.simulator import Scenario, calls
from hoplens.simulator.pcap import write_captures
from hoplens_schemas.clock import END
from hoplens_schemas.record import Batch
from hoplens_schemas.records.requests import REQUESTS
from hoplens_schemas.site import Site
from hoplens_streams.sessions import pace
from hoplens_streams.sessions.classify import classify
from hoplens_streams.sessions.clients import Snapshot
from hoplens_streams.sessions.measures import Floats, measure
from hoplens_streams.sessions.stage import SessionStage

TRACES = Path(__file__).resolve().parents[2] / "shared/public/traces/sessions.csv"
ACTORS = {"chat": "user", "coding-agent": "agent"}
SCALES = ((1, 1), (4, 1), (0.25, 1), (4, 4), (0.25, 0.25))
"""Of the requests' bytes, and of the answers' tokens. An answer's length in time follows its tokens."""

_TOKEN_S = 0.02
_PREFILL_S = 0.2
_FOLDS = 7
_RIDGE = 3


class _Recorder(SessionStage):
    """Keeps the totals of the sessions that it writes."""

    def __init__(self) -> None:
        super().__init__(Site())
        self.written: list[Snapshot] = []

    def _rows(self, sessions: Snapshot, earliest_ns: int, provisional: bool = False) -> pa.Table:
        self.written.append(sessions)
        return super()._rows(sessions, earliest_ns, provisional)


def _capture(turns: pd.DataFrame, path: Path, input_scale: float, output_scale: float) -> None:
    """Each client has its own address, and each turn its own connection, whose handshake is not captured."""
    way, made = calls.Path("edge", None, 0.002, 0, 0.0001, 1e8, 16_406), []
    for number, turn in enumerate(turns.to_dict("records")):
        connection = calls.Connection(
            (turn["client_id"], 40_000 + turn["turn"]), ("10.0.2.1", 443), True, [number, 7]
        )
        call = calls.Call(
            connection, way, "stream", turn["start_s"], round(4 * turn["input_tokens"] * input_scale)
        )
        call.output_tokens = max(round(turn["output_tokens"] * output_scale), 1)
        call.received_s = call.sent_s + way.transfer_s(call.request_bytes)
        call.first_s = call.received_s + _PREFILL_S
        call.last_s = call.first_s + _TOKEN_S * (call.output_tokens - 1)
        made.append(call)
    write_captures(made, {"edge": path}, Scenario().start_ns, float("inf"), 96)


def replay(traces: Path, scales: tuple[float, float]) -> tuple[pd.DataFrame, Snapshot]:
    """Each client with the `shipped` actor of its longest session, and the totals of those sessions."""
    turns, first = pd.read_csv(traces), ipaddress.ip_address("10.64.0.1")
    turns["client_id"] = [str(first + n) for n in turns.groupby(["source", "session"]).ngroup().tolist()]
    with tempfile.TemporaryDirectory() as folder:
        _capture(turns, Path(folder, "edge.pcap"), *scales)
        analysis = hoplens.analyze(Path(folder, "edge.pcap"))
    longest = (
        analysis.frames["sessions"]
        .sort_values(["requests", "start"])
        .drop_duplicates("client_id", keep="last")
    )
    clients = turns.drop_duplicates("client_id").merge(longest[["client_id", "id", "actor"]], validate="1:1")
    assert len(clients) == turns["client_id"].nunique()

    stage = _Recorder()
    stage.feed(Batch(REQUESTS, REQUESTS.conform(pa.Table.from_pandas(analysis.requests))))
    stage.advance(END)
    tallies = np.concatenate([own.tallies for own in stage.written])
    tags = pa.concat_tables(own.tags for own in stage.written)
    rows = pd.Index(tallies["id"].astype(np.uint64)).get_indexer(pd.Index(clients["id"]))
    return clients.rename(columns={"actor": "shipped"}).assign(scales=str(scales)), Snapshot(
        tallies[rows], tags.take(rows)
    )


def fit(tallies: np.ndarray, is_user: np.ndarray) -> Floats:
    """Ridge logistic regression by Newton's method, with both classes weighing the same."""
    evidence, offsets = pace.evidence(tallies), pace.fixed_odds(tallies)
    importance = np.where(is_user, (~is_user).sum() / is_user.sum(), 1)
    weights = np.zeros(evidence.shape[1])
    for _ in range(25):
        chances = 1 / (1 + np.exp(-(evidence @ weights + offsets)))
        slope = evidence.T @ (importance * (chances - is_user)) + _RIDGE * weights
        curvature = (evidence.T * (importance * chances * (1 - chances))) @ evidence
        weights -= np.linalg.solve(curvature + _RIDGE * np.eye(len(weights)), slope)
    return weights


def evaluate(traces: Path, scales: Sequence[tuple[float, float]] = SCALES) -> tuple[pd.DataFrame, Floats]:
    """Every client at every scale with its `held_out` actor too, and the weights that fit them all."""
    frames, snapshots = zip(*(replay(traces, pair) for pair in scales), strict=True)
    clients, settings = pd.concat(frames, ignore_index=True), Site().workloads
    sessions = Snapshot(
        np.concatenate([s.tallies for s in snapshots]), pa.concat_tables(s.tags for s in snapshots)
    )
    tallies, is_user = sessions.tallies, (clients["source"] == "chat").to_numpy()
    folds, odds = clients["session"].to_numpy() % _FOLDS, pace.fixed_odds(tallies)
    for held in (folds == fold for fold in range(_FOLDS)):
        odds[held] += pace.evidence(tallies[held]) @ fit(tallies[~held], is_user[~held])
    labels = classify(tallies, measure(tallies, settings), sessions.tags, odds, settings)
    return clients.assign(held_out=labels["actor"].to_pylist()), fit(tallies, is_user)


def confusion(clients: pd.DataFrame, column: str) -> pd.DataFrame:
    groups = [clients["scales"], clients["source"]]
    counts = pd.crosstab(groups, clients[column]).reindex(columns=["user", "agent", "unknown"], fill_value=0)
    return counts.assign(right=(clients[column] == clients["source"].map(ACTORS)).groupby(groups).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path, default=TRACES)
    clients, weights = evaluate(parser.parse_args().traces)
    for column in ("held_out", "shipped"):
        print(confusion(clients, column).round(3), end="\n\n")
    print(pd.DataFrame({"shipped": pace.WEIGHTS.values(), "fitted": weights.round(2)}, list(pace.WEIGHTS)))


if __name__ == "__main__":
    main()
