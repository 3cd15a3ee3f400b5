"""One stage for one timeline, in one partition."""

import contextlib
import json
from typing import Any

import pyarrow as pa

from hoplens_schemas.record import Batch
from hoplens_schemas.records import all_records
from hoplens_schemas.site import Site
from hoplens_schemas.site.model import ROLES, Tap
from hoplens_streams.stage import Stage, State
from hoplens_streams.worker.effects import Mark


class Lane:
    """A stage waits for copies from the taps in its site, so it is made only when a mark names them."""

    def __init__(self, kind: type[Stage], site: Site, senders: int) -> None:
        self._kind, self._site = kind, site
        self._marks = [Mark()] * senders
        self._early: list[Batch] = []
        self.done = Mark()
        self.stage: Stage | None = None

    def feed(self, batch: Batch) -> None:
        if self.stage is None:
            self._early.append(batch)
        else:
            self.stage.feed(batch)

    def note(self, sender: int, mark: Mark) -> bool:
        """Whether every sender has now moved on."""
        self._marks[sender] = mark
        return min(self._marks) > self.done

    def advance(self) -> list[Batch]:
        before, self.done = self.done, min(self._marks)
        if self.stage is None or before.taps != self.done.taps:
            self._make_stage(None if self.stage is None else self.stage.save())
        assert self.stage is not None
        for batch in self._early:
            self.stage.feed(batch)
        self._early = []
        return self.stage.advance(self.done.watermark_ns)

    def start_over(self) -> State:
        """Drop all rows, and return them. State that is too damaged to be saved is only dropped."""
        state: State = {}
        with contextlib.suppress(Exception):
            _, state = self.save()
        self._early, self.stage = [], None
        return state

    def save(self) -> tuple[dict[str, Any], State]:
        tables = {f"early/{number}": batch.table for number, batch in enumerate(self._early)}
        if self.stage is not None:
            tables |= {f"stage/{key}": table for key, table in self.stage.save().items()}
        early = [batch.record.name for batch in self._early]
        return {"marks": self._marks, "done": self.done, "early": early, "made": bool(self.stage)}, tables

    def restore(self, values: dict[str, Any], tables: State) -> None:
        self.done = Mark(*values["done"])
        # A release that adds a stage before the first one changes the number of senders.
        if len(values["marks"]) == len(self._marks):
            self._marks = [Mark(*mark) for mark in values["marks"]]
        records = (all_records()[name] for name in values["early"])
        self._early = [Batch(r, r.conform(tables[f"early/{number}"])) for number, r in enumerate(records)]
        if values["made"]:
            self._make_stage(within("stage", tables))

    def _make_stage(self, state: State | None) -> None:
        site, taps = self._site, json.loads(self.done.taps)
        # A tap that only its collector's site file knows has no role here.
        if taps and all(tap in site.taps or tap in ROLES for tap in taps):
            site = site.model_copy(update={"taps": {tap: site.taps.get(tap, Tap()) for tap in taps}})
        stage = self._kind(site)
        if state is not None:
            stage.restore(state)
        self.stage = stage


def within(folder: str, tables: State) -> dict[str, pa.Table]:
    prefix = f"{folder}/"
    return {key.removeprefix(prefix): table for key, table in tables.items() if key.startswith(prefix)}
