"""The ring of recent packet headers."""

from typing import Annotated, Final

import numpy as np

from hoplens_collectors.packets.jit.structs import Int8, Int32, Struct, Table, accessor

PAGE_BYTES: Final = 1 << 18
MAX_HEADER_BYTES: Final = 255


class Prefix(Struct):
    """What stands before each packet's headers, in the ring and in stored slices."""

    time: int
    length: Int32
    """Of the whole frame on the wire."""
    link_type: Annotated[int, np.int16]
    kept: Annotated[int, np.uint8]
    """How many of its bytes follow."""
    resent: bool


class Page(Struct):
    first: int
    last: int
    """The least and the greatest time of its packets."""
    used: int
    data: Annotated[list[Int8], PAGE_BYTES]


class Ring(Struct):
    pages: Table
    """Without any, no headers are kept. `count` is the number of pages begun so far."""
    current: int


page_at = accessor(Page)
