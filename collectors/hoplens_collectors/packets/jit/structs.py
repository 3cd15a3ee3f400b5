"""Tables of structs, and checked access to their rows.

A sum or difference in compiled code must not overflow, since LLVM assumes that none does.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from hoplens_collectors.packets.jit.octets import WORD, Bytes, pack, primitive, require
from hoplens_schemas.structs import Int8, Int32, Struct

__all__ = ["Int8", "Int32", "Struct", "Table", "accessor", "attach", "offset_of", "row_bytes"]

S = TypeVar("S", bound="Struct")


def offset_of(struct: type[Struct], field: str) -> int:
    fields: Any = struct.dtype.fields
    return int(fields[field][1])


class Table(Struct):
    """An array of structs that Python owns."""

    address: int
    capacity: int
    stride: int
    count: int
    """Rows handed out so far. Row 0 stands for "none", and is counted."""
    free: int
    live: int


def _row_address(
    context: Any, builder: Any, table: Any, index: Any, size: int, exact: bool
) -> tuple[Any, Any]:
    words = builder.bitcast(table, WORD.as_pointer())
    address, capacity, stride = (builder.load(builder.gep(words, [WORD(i)])) for i in range(3))
    for load in (address, capacity, stride):
        # Only Python sets these, so LLVM need not read and check them again after each store.
        load.set_metadata("invariant.load", builder.module.add_metadata([]))
    require(context, builder, builder.icmp_signed("==" if exact else ">=", stride, WORD(size)))
    require(context, builder, builder.icmp_unsigned("<", index, capacity))
    stride = WORD(size) if exact else stride
    return builder.add(address, builder.mul(index, stride)), stride


def accessor(struct: type[S], *, exact: bool = True) -> Callable[[Table, int], S]:
    """A compiled function that gives one row of a table as this struct, with its bounds checked.

    Unless it is `exact`, rows may be of any struct that begins with this one.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, _ = _row_address(context, builder, args[0], args[1], struct.dtype.itemsize, exact)
        return builder.inttoptr(address, context.get_value_type(signature.return_type))

    return cast(Callable[[Table, int], S], primitive(struct, (Table, int), emit))


def _emit_row_bytes(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return pack(builder, *_row_address(context, builder, args[0], args[1], 0, False))


row_bytes: Callable[[Table, int], Bytes] = primitive(Bytes, (Table, int), _emit_row_bytes)


def attach(table: Any, rows: Any, count: int = 1) -> None:
    """Point a Table, given as a NumPy record, at an array. The caller keeps the array alive."""
    table["address"], table["capacity"], table["stride"] = rows.ctypes.data, len(rows), rows.itemsize
    table["count"] = count
