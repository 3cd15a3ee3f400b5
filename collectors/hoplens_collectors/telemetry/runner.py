"""A source on a thread of its own, so that it can fail or hang alone."""

import logging
import queue
import threading
import time
from dataclasses import dataclass

from hoplens_collectors.sampling.rows import AbsentError, Rows, Source

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    status: str
    rows: Rows
    error: str | None
    duration_s: float


class Runner:
    """A call that hangs keeps its thread, and no other is started: a driver's lock would hang that too."""

    def __init__(self, name: str, source: Source, period_s: float = 0, *, apart: bool = False) -> None:
        self.name = name
        self.period_s = period_s
        """The least time between samples."""
        self.apart = apart
        """Its rows stay its own. Merged into a more frequent source's, its values would come and go."""
        self.started: float | None = None
        """When its latest sample began, on the monotonic clock."""
        self.busy = False
        self._source = source
        self._orders: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def start(self) -> None:
        self.started, self.busy = time.monotonic(), True
        self._orders.put(True)

    def wait(self, seconds: float) -> Outcome | None:
        try:
            outcome = self._outcomes.get(timeout=max(seconds, 0))
        except queue.Empty:
            return None
        self.busy = False
        return outcome

    def close(self) -> None:
        self._orders.put(False)

    def _serve(self) -> None:
        while self._orders.get():
            began = time.monotonic()
            rows: Rows = []
            status, problem = "ok", None
            try:
                rows = self._source()
            except AbsentError as error:
                status, problem = "absent", str(error)
            except TimeoutError:
                status, problem = "timeout", "no answer in time"
            except Exception as error:
                _log.debug("%s failed", self.name, exc_info=True)
                expected = isinstance(error, OSError | ValueError)
                status, problem = "failed", (str(error) if expected else repr(error))[:300]
            self._outcomes.put(Outcome(status, rows, problem, time.monotonic() - began))
