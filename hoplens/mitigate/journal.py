"""The `actions` table, which is both the audit log and the mitigator's only memory."""

import hashlib
import logging
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

import pyarrow as pa
from prometheus_client import Counter

from hoplens_schemas.clock import SECOND
from hoplens_schemas.record import Batch
from hoplens_schemas.records.actions import ACTIONS
from hoplens_sql.store import Store

CHANGES = ("cordon", "drain", "command", "haproxy", "isolate")
STANDING = ("started", "retrying", "done", "uncertain", "kept", "undoing", "undo_failed")
"""States in which an action is, or may be, in effect."""
_TIMES = ("time", "started", "checked")
_LOAD = """SELECT * FROM hoplens.actions WHERE policy = {policy:String} AND dry_run = {dry_run:Bool}
AND ({everything:Bool} OR action IN ('breaker', 'release')) ORDER BY id, step DESC, time DESC LIMIT 1 BY id"""

STEPS = Counter("hoplens_mitigate_steps", "Rows written to `actions`", ["action", "state", "guard"])

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Action:
    """A row of `actions`, with times in seconds."""

    id: int
    action: str
    rule: str
    policy: str
    dry_run: bool
    time: float = 0
    step: int = 0
    state: str = "new"
    incident_id: int | None = None
    cause: str | None = None
    service: str | None = None
    node: str | None = None
    replica: str | None = None
    ejection: int | None = None
    guard: str | None = None
    attempt: int = 0
    detail: str = ""
    takes_node_out: bool = False
    in_doubt: bool = False
    started: float | None = None
    checked: float | None = None
    helped: bool | None = None
    wait_before_ms: float | None = None
    wait_after_ms: float | None = None
    incident: str | None = None

    @property
    def standing(self) -> bool:
        return self.state in STANDING

    @property
    def subject(self) -> tuple[str | None, str | None]:
        """The replica that it acts on, or else the node."""
        return (self.replica, None) if self.replica else (None, self.node)

    @property
    def is_repeat(self) -> bool:
        """Whether it takes out a replica that has failed its trial."""
        return (self.ejection or 1) > 1

    @property
    def is_change(self) -> bool:
        return self.action in CHANGES


class Journal:
    """The last step of each action of one policy. A step counts only once the store has it."""

    def __init__(
        self, store: Store, policy: str, dry_run: bool, clock: Callable[[], float] = time.time
    ) -> None:
        self.clock = clock
        self.store, self._policy, self._dry_run = store, policy, dry_run
        self.actions = self._load(everything=True)

    def get(
        self,
        action: str,
        rule: str,
        incident_id: int | None = None,
        replica: str | None = None,
        ejection: int = 1,
    ) -> Action:
        """The action of this rule for this incident, in the state `new` if it has no row."""
        key = f"{self._policy}/{self._dry_run}/{rule}/{incident_id}"
        own: dict[str, Any] = {}
        if replica is not None:
            key, own = f"{key}/{ejection}/{replica}", {"replica": replica, "ejection": ejection}
        number = int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest())
        return self.actions.get(number) or Action(
            number, action, rule, self._policy, self._dry_run, incident_id=incident_id, **own
        )

    @property
    def breaker(self) -> Action:
        return self.get("breaker", "breaker")

    def release(self, incident_id: int | None) -> Action:
        return self.get("release", "release", incident_id)

    def record(self, before: Action, state: str, detail: str = "", **changes: Any) -> Action:
        changes = {"guard": None, "time": self.clock(), "step": before.step + 1} | changes
        action = replace(before, state=state, detail=" ".join(detail.split())[:1000], **changes)
        self.rewrite([action])
        self.actions[action.id] = action
        STEPS.labels(action.action, state, action.guard or "").inc()
        worrying = state in ("failed", "uncertain", "undo_failed", "tripped")
        log.log(logging.WARNING if worrying else logging.INFO, "%s", _describe(action))
        return action

    def rewrite(self, actions: Iterable[Action]) -> None:
        """Store steps. For one that is there already, this only starts its retention again."""
        rows = [asdict(action) for action in actions]
        for row in rows:
            row |= {name: round(row[name] * 1e6) * 1000 for name in _TIMES if row[name] is not None}
        self.store.insert(Batch(ACTIONS, ACTIONS.from_rows(rows)), uuid.uuid4().hex)

    def read_orders(self) -> None:
        """Take in what a person has written from another process: a reset, or a release."""
        self.actions |= self._load(everything=False)

    def _load(self, everything: bool) -> dict[int, Action]:
        parameters = {"policy": self._policy, "dry_run": self._dry_run, "everything": everything}
        table = ACTIONS.conform(self.store.arrow(_LOAD, parameters))
        rows = table.drop_columns(_TIMES).to_pylist()
        for name in _TIMES:
            for row, time_ns in zip(rows, table[name].cast(pa.int64()).to_pylist(), strict=True):
                row[name] = None if time_ns is None else time_ns / SECOND
        return {row["id"]: Action(**row) for row in rows}


def _describe(action: Action) -> str:
    words = ["dry run:" if action.dry_run else "", action.rule, action.state]
    subject = action.replica or action.node
    words += [f"by {action.guard}" if action.guard else "", f"on {subject!r}" if subject else ""]
    words += [f"for incident {action.incident_id}" if action.incident_id is not None else ""]
    return " ".join(filter(None, words)) + (f": {action.detail!r}" if action.detail else "")
