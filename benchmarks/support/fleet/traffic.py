"""Requests from public traces, at any rate and for any length of time.

Each trace is cut in two. Part 0 was used to tune detection, and part 1 is reported.
"""

import lzma
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd

from benchmarks.support.vllm_runs import TRACES

KINDS = ("chat", "agents", "conv", "code", "mooncake")
"""Mooncake's chats, coding agents, Azure's conversations and its bursty completions, and Mooncake's mix."""
BLOCK_TOKENS = 512

_MOST_TOKENS = 120_000
_CHAT_CLOCK_S = 3
"""Mooncake's clock moves in such steps, so that its requests come in clumps."""


@dataclass(slots=True)
class Request:
    arrival_s: float
    prompt: int
    output: int
    session: int
    prefix: tuple[int, ...] = ()
    """Its prompt's blocks. Requests that share leading blocks share that part of their prompts."""
    stream: bool = True
    patience_s: float = 600
    # The rest is filled in as it is served.
    replica: int = -1
    start_s: float = 0
    queued_s: float = 0
    begun_s: float = 0
    """When it joined the engine's queue, and left it."""
    first_s: float | None = None
    last_s: float | None = None
    end_s: float = 0
    tokens: int = 0
    outcome: str = ""
    retried: bool = False
    left: float = 0
    """Prompt tokens that are still to be computed."""


def draw(
    kind: str, part: int, per_s: float, since_s: float, until_s: float, rng: np.random.Generator
) -> list[Request]:
    requests = (_sessions if kind in ("chat", "agents") else _replayed)(
        kind, part, per_s, until_s - since_s, rng
    )
    for request in requests:
        request.arrival_s += since_s
    return requests


@cache
def _trace(kind: str, part: int) -> pd.DataFrame:
    if kind == "mooncake":
        with lzma.open(TRACES / "mooncake_synthetic.jsonl.xz") as lines:
            rows = pd.read_json(lines, lines=True, convert_dates=False)
        # It is too short to cut, so it is only reported.
        rows = rows.set_axis(["s", "prompt", "output", "prefix"], axis=1)
        return rows.assign(s=rows["s"] / 1000)
    rows = pd.read_csv(TRACES / f"azure_2023_{kind}_hour.csv.xz", parse_dates=[0])
    rows = rows.set_axis(["s", "prompt", "output"], axis=1)
    rows["s"] = (rows["s"] - rows["s"].iloc[0]).dt.total_seconds() - 1750 * part
    return rows[rows["s"].between(0, 1750)].assign(prefix=None)


def _replayed(kind: str, part: int, per_s: float, seconds: float, rng: np.random.Generator) -> list[Request]:
    """Copies of the trace, each from a random point on and round again, and thinned at random."""
    rows = _trace(kind, part)
    times, length = rows["s"].to_numpy(), rows["s"].max() + 1
    prompts, outputs, prefixes = (rows[name].tolist() for name in ("prompt", "output", "prefix"))
    share = per_s * length / len(rows)
    copies, requests = max(round(share), 1), []
    speed = max(share / copies, 1)
    for _ in range(copies):
        offset = rng.uniform(0, length) * (kind != "mooncake")
        for turn in range(int((seconds * speed + offset) / length) + 1):
            at, base = (times + turn * length - offset) / speed, int(rng.integers(1 << 40)) << 20
            for row in np.flatnonzero(
                (at >= 0) & (at < seconds) & (rng.random(len(at)) < share / copies)
            ).tolist():
                prefix = tuple(base + block for block in prefixes[row] or ())
                session = prefix[min(len(prefix) - 1, 1)] if prefix else base + row
                requests.append(
                    Request(at[row], min(prompts[row], _MOST_TOKENS), max(outputs[row], 1), session, prefix)
                )
    return requests


@cache
def _conversations(kind: str, part: int) -> list[list[tuple[float, int, int]]]:
    rows = pd.read_csv(TRACES / "sessions.csv")
    rows = rows[rows["source"] == {"chat": "chat", "agents": "coding-agent"}[kind]]
    sessions = [own for _, own in rows.groupby("session")][part::2]
    columns = (
        (own["start_s"] - own["start_s"].min(), own["input_tokens"], own["output_tokens"]) for own in sessions
    )
    return [list(zip(*(column.tolist() for column in own), strict=True)) for own in columns]


def _sessions(kind: str, part: int, per_s: float, seconds: float, rng: np.random.Generator) -> list[Request]:
    """Real conversations that begin at random. Most chats are cut to one turn, as the file has none."""
    sessions, whole = _conversations(kind, part), 1 if kind == "agents" else 0.15
    turns = whole * np.mean([sum(turn[0] < 1200 for turn in own) for own in sessions]) + 1 - whole
    requests = []
    for begin in rng.uniform(-1200, seconds, rng.poisson(per_s / turns * (seconds + 1200))).tolist():
        own, scale = sessions[rng.integers(len(sessions))], rng.lognormal(0, 0.25)
        session, before, version = int(rng.integers(1 << 40)) << 20, 0, 0
        for after, prompt, output in own if rng.random() < whole else own[:1]:
            tokens = int(min(max(prompt * scale, 2), _MOST_TOKENS))
            # A prompt that has shrunk was rewritten.
            version, before, at = version + (tokens < before), tokens, begin + after
            if kind == "chat":
                at = at // _CHAT_CLOCK_S * _CHAT_CLOCK_S + rng.uniform(0, 0.3)
            if 0 <= at < seconds and after < 1200:
                prefix = tuple(
                    range(session + 1000 * version, session + 1000 * version + tokens // BLOCK_TOKENS)
                )
                requests.append(Request(at, tokens, min(max(output, 1), 2000), session, prefix))
    return requests
