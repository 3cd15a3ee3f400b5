"""When the router waits for the stages. It decides how fast the log is written, never what a step holds."""

import asyncio
import time
from collections.abc import Mapping
from functools import partial

from hoplens_streams.worker.effects import TICKS, Place
from hoplens_streams.worker.layout import stage_topics
from hoplens_streams.worker.logs import Logs
from hoplens_streams.worker.threads import in_thread

WINDOW_PER_SENDER = 40
"""A commit is due after this many messages from each sender. A lag of twice that holds the router."""
MAX_TICKS_QUEUED = 4
MAX_TICK_S = 1.5
"""A step costs much the same however few its rows, so a busy worker puts the next tick off for up to this."""
BUSY_SHARE = 0.5
_LOOK_S = 0.4


class Throttle:
    def __init__(self, logs: Logs, partitions: int) -> None:
        self._logs = logs
        self._ticked_s = self._ticked_cpu_s = 0.0
        self.windows: Mapping[Place, int] = {
            Place(topic, number): WINDOW_PER_SENDER * (partitions if index else 1)
            for index, topic in enumerate(stage_topics())
            for number in range(partitions)
        }

    def may_tick(self, *, stages_behind: bool) -> bool:
        now_s, cpu_s = time.monotonic(), time.process_time()
        passed_s = now_s - self._ticked_s
        if passed_s < MAX_TICK_S and (stages_behind or cpu_s - self._ticked_cpu_s > BUSY_SHARE * passed_s):
            return False
        self._ticked_s, self._ticked_cpu_s = now_s, cpu_s
        return True

    async def wait(self, tick_offset: int) -> None:
        """On a backlog, keep the rows that pass over a stage from running far ahead of those that do not."""
        while True:
            ends = await in_thread(partial(self._logs.ends, [TICKS, *self.windows]))
            committed = await in_thread(self._logs.committed)
            behind = any(ends.get(p, 0) - committed.get(p, 0) >= 2 * most for p, most in self.windows.items())
            # Queued ticks can fill the agent's buffer, and Faust then feeds the stages nothing.
            if not behind or ends.get(TICKS, 0) - tick_offset > MAX_TICKS_QUEUED:
                return
            await asyncio.sleep(_LOOK_S)
