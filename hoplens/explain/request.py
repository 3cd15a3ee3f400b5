"""The parts of a request's story."""

from collections.abc import Iterator
from dataclasses import dataclass

from hoplens.explain.incident import packets_of
from hoplens.explain.table import Row, Table
from hoplens.prose import counted, milliseconds
from hoplens_schemas.clock import MILLISECOND
from hoplens_sql.terms import PARTS

_NOTABLY_LONGER = 1.2
_OUTCOMES = {
    "ok": "It succeeded",
    "client_error": "The server refused it as the client's mistake",
    "client_left": "The client hung up before the end",
    "rejected": "It failed: the server turned it away as one too many",
    "server_error": "It failed: the server answered with an error",
    "cut_off": "It failed: its answer broke off",
    "refused": "It failed: it got no connection",
    "timeout": "It failed: it timed out with no output",
    "unknown": "Whether it succeeded is unknown",
}


@dataclass(frozen=True)
class Request:
    row: Row
    attempts: list[Row]
    incidents: list[Row]
    """Those that it fell into."""
    usual: Row
    """The medians of `n` earlier answers of its kind on its node. All None with too few."""

    @property
    def answered(self) -> bool:
        return self.row["wait_ms"] is not None and not self.is_error

    @property
    def is_error(self) -> bool:
        return bool(self.row["failed"]) or self.row["outcome"] == "client_error"

    def own(self, part: str) -> str:
        return milliseconds(self.row[f"{part}_ms"], self._inferred(part))

    def typical(self, part: str) -> str:
        """The earlier requests were measured in the same way as this one."""
        return milliseconds(self.usual[part], self._inferred(part))

    def _inferred(self, part: str) -> bool:
        return part == "queue" or f"{part}_ms" in self.row["estimated"]

    def outcome(self) -> str:
        row = self.row
        notes = [f"status {row['status']}"] * bool(row["status"])
        notes += [f"gRPC status {row['grpc_status']}"] * bool(row["grpc_status"])
        notes += ["inferred, not read"] * ("outcome" in row["estimated"])
        text = _OUTCOMES[row["outcome"] or "unknown"] + f" ({'; '.join(notes)})" * bool(notes)
        tries = f" It took {row['attempts']} attempts." if (row["attempts"] or 0) > 1 else ""
        return f"{text}. It ended after {milliseconds(row['duration_ms'])}.{tries}"

    def wait(self) -> str:
        if not self.answered:
            return "It has no wait to compare: " + (
                "it ended in an error." if self.is_error else "no content was seen."
            )
        awaited = "first token" if self.row["kind"] == "stream" else "answer"
        text = f"It waited {self.own('wait')} for its {awaited}"
        if self.usual["wait"] is None:
            largest = max(PARTS, key=lambda part: self.row[f"{part}_ms"] or 0)
            return f"{text}, of which {self.own(largest)} was the {largest.replace('_', ' ')} hop."
        added = "".join(f"; {part.replace('_', ' ')} added {milliseconds(ms)}" for ms, part in self._added())
        return f"{text}, where {self.typical('wait')} is usual{added}."

    def _added(self) -> list[tuple[float, str]]:
        own, usual = self.row["wait_ms"], self.usual["wait"]
        if own <= _NOTABLY_LONGER * usual:
            return []
        known = (part for part in PARTS if None not in (self.row[f"{part}_ms"], self.usual[part]))
        added = sorted(((self.row[f"{part}_ms"] - self.usual[part], part) for part in known), reverse=True)
        return [(ms, part) for ms, part in added if ms > max((own - usual) / 5, usual / 10)]

    def facts(self) -> Iterator[str]:
        row = self.row
        who = row["client_id"] + (f" (tenant {row['tenant']})" if row["tenant"] else "")
        route = f"{row['method']} {row['route']}, " if row["route"] else ""
        yield f"{who} sent {route}{row['request_bytes']:,} bytes, to {row['service']} over {row['protocol']}."
        names = ("replica", "node", "model", "version")
        yield "It went to: " + ", ".join(f"{name} {row[name]}" for name in names if row[name]) + "."
        yield from [f"Trace: {row['trace_id']}"] * bool(row["trace_id"])
        tokens = f", {counted(row['output_tokens'], 'token')}" if row["output_tokens"] else ""
        yield f"Answer: {row['kind']}, {row['response_bytes']:,} bytes{tokens}; ending: {row['ending']}."
        if row["retransmits"]:
            yield f"{counted(row['retransmits'], 'segment')} had to be sent again while it ran."
        if row["microburst"]:
            yield f"A microburst at {row['microburst']:%H:%M:%S} held up one of its packets."
        if row["jobs"]:
            yield f"Jobs on its node: {', '.join(row['jobs'])}"

    def packets(self, db_option: str = "") -> Iterator[tuple[str, str]]:
        """The command for its packets, or else for those of its incident, if any are kept."""
        if any(one["kept_from_ns"] <= self.row["start_ns"] < one["kept_to_ns"] for one in self.incidents):
            yield "Its packets", f"hoplens packets {db_option}{self.row['id']} --out request.pcapng"
        else:
            for one in self.incidents:
                yield from packets_of(one, db_option)

    def attempts_table(self) -> Table | None:
        cells = [
            (
                f"{number}. {one['replica'] or 'unknown'}",
                "≈ " * ("outcome" in one["estimated"]) + (one["outcome"] or "unknown"),
                f"+{milliseconds((one['start_ns'] - self.attempts[0]['start_ns']) / MILLISECOND)}",
                "none" if one["failed"] else milliseconds(one["wait_ms"], "wait_ms" in one["estimated"]),
                milliseconds(one["queue_ms"], True),
                milliseconds(one["duration_ms"]),
            )
            for number, one in enumerate(self.attempts, 1)
        ]
        headings = ("Replica", "Outcome", "Began", "Wait", "In queue", "Lasted")
        return Table("Its attempts", headings, cells) if cells else None

    def hops_table(self) -> Table | None:
        if not self.answered:
            return None
        absent = "switch" if self.row["gateway_ms"] is not None else "gateway"
        labels = {part: part for part in PARTS if part != absent}
        labels |= {"queue": "of that, in queue"} if self.row["queue_ms"] is not None else {}
        cells = [
            (name, self.own(part), self.typical(part)) for part, name in (labels | {"wait": "wait"}).items()
        ]
        caption = "Its wait by hop"
        if self.usual["n"]:
            caption += (
                f", against the median of {self.usual['n']:,} earlier requests of its kind on that node"
            )
        return Table(caption, ("Hop", "This request", "Usual"), cells)
