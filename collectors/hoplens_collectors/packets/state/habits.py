"""What a server's earlier streams showed of how it opens an answer. It serves where text cannot be read."""

from typing import Annotated, Final

from hoplens_collectors.packets.jit.structs import Int32, Struct, accessor

HEADER_SIZES: Final = 8
PREAMBLES: Final = 8


class Preamble(Struct):
    """A size that the first write after the headers has had."""

    size: Int32
    with_token: Int32
    """How often a token followed it at once, which shows that it held none itself."""
    alone: Int32


class Habits(Struct):
    server: int
    """A digest of its address and port."""
    streams: Int32
    """In a row whose headers were understood."""
    ticket_size: Int32
    next_header: Int32
    headers: Annotated[list[Int32], HEADER_SIZES]
    """The latest distinct sizes of headers that came before any output."""
    preambles: Annotated[list[Preamble], PREAMBLES]


habits_at = accessor(Habits)
