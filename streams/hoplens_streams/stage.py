"""What every stage is: batches and a watermark in, batches out, and state that can be saved.

A stage does no I/O and reads no clock. As long as no row is late, its output rows depend only on its
input rows: not on how they were cut into batches, on the steps of the watermark, or on which other keys
share its partition. That is why `analyze` and the workers give the same rows.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hoplens_schemas.record import Batch, Record
from hoplens_schemas.site import Site

State = Mapping[str, pa.Table]


class Stage(ABC):
    name: ClassVar[str]
    inputs: ClassVar[tuple[Record, ...]]
    broadcast: ClassVar[tuple[Record, ...]] = ()
    """Small records that `feed` gets whole in every partition. The runner stores them, not the stage."""
    shares_key: ClassVar[bool] = False
    """Whether it can take the previous stage's output in the partition where that arises.

    The two then share one trip through Kafka, and `keys` only places the rows that come from elsewhere.
    """

    period_ns: ClassVar[int] = 0
    """If not 0, a worker may put off this stage, and those that share its key, until the watermark passes a
    multiple of this. Of what they give meanwhile, no later stage takes anything.
    """

    def __init__(self, site: Site) -> None:
        self.site = site
        self.counters: Counter[str] = Counter()
        """What was late, repeated or dropped since this object was made. Not part of the state."""

    @abstractmethod
    def keys(self, batch: Batch) -> NDArray[np.uint64]:
        """A hash per row. Rows with the same hash must meet in one partition. Uses no state."""

    @abstractmethod
    def feed(self, batch: Batch) -> None:
        """Take rows of one of `inputs`."""

    @abstractmethod
    def advance(self, watermark_ns: int) -> list[Batch]:
        """Return all that is complete, given that no row to come has a `time` before the watermark.

        No row returned by a later call has a `time` before it either, so the next stage gets the same
        watermark. A lower watermark than before is ignored. `END` closes every window; the stage then
        starts over, and takes rows of any time.
        """

    @abstractmethod
    def save(self) -> State:
        """All state, rows that were fed since the last `advance` included."""

    @abstractmethod
    def restore(self, state: State) -> None:
        """Continue from what `save` returned, perhaps under another site file."""
