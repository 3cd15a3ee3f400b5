"""What the enrich stage is made of."""

from abc import ABC, abstractmethod
from collections import Counter
from typing import ClassVar

import pyarrow as pa

from hoplens_schemas.record import Batch, Record
from hoplens_schemas.site import Site
from hoplens_streams.stage import State


class Join(ABC):
    """Remembers one layer of each node, and adds its columns to requests. The rules of a stage apply."""

    name: ClassVar[str]
    inputs: ClassVar[tuple[Record, ...]]
    """Each has the fields `time` and `node`."""

    def __init__(self, site: Site, counters: Counter[str]) -> None:
        self.site = site
        self.counters = counters

    @abstractmethod
    def feed(self, batch: Batch) -> None:
        """Take rows of one of `inputs`."""

    @abstractmethod
    def join(self, requests: pa.Table) -> pa.Table:
        """Return `matched_requests` rows, in the same order, with this layer's columns added.

        They come with the hashes `node_key` and `replica_key`.
        Every row with a `time` up to a request's own has been fed. Later rows may or may not have been,
        so they must not affect the result.
        """

    @abstractmethod
    def advance(self, watermark_ns: int) -> list[Batch]:
        """Forget what no request from the watermark on can need, and return the rows to be stored."""

    @abstractmethod
    def save(self) -> State: ...

    @abstractmethod
    def restore(self, state: State) -> None: ...
