"""Structs: classes of annotations that stand for NumPy record types, and tables of them.

Compiled code gets a struct as one pointer. `int` is 64 bits; every integer is signed, since Numba turns a
mix of signed and unsigned ones into floats. A sum or difference must not overflow, since LLVM assumes
that none does.
"""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, TypeVar, cast, get_args, get_origin

import numpy as np

from hoplens_collectors.packets.jit.octets import LINE_BYTES, WORD, Bytes, pack, primitive, require

S = TypeVar("S", bound="Struct")

Int8 = Annotated[int, np.int8]
Int32 = Annotated[int, np.int32]

_SCALARS: dict[Any, type[np.generic]] = {int: np.int64, float: np.float64, bool: np.bool_}


class Struct:
    """A subclass starts with its parents' fields. An array is `Annotated[list[T], N]`."""

    dtype: ClassVar[np.dtype[Any]]

    def __init_subclass__(cls, *, whole_lines: bool = False) -> None:
        """With `whole_lines` it is padded, so that each row of a table begins a cache line."""
        parents = reversed(cls.__mro__[: cls.__mro__.index(Struct)])
        fields = [item for parent in parents for item in inspect.get_annotations(parent).items()]
        cls.dtype = np.dtype([(name, _dtype_of(kind)) for name, kind in fields], align=True)
        if whole_lines:
            size = cls.dtype.itemsize + -cls.dtype.itemsize % LINE_BYTES
            formats = [_dtype_of(kind) for _, kind in fields]
            cls.dtype = np.dtype(
                {"names": list(dict(fields)), "formats": formats, "itemsize": size}, align=True
            )


def _dtype_of(annotation: Any) -> np.dtype[Any]:
    if get_origin(annotation) is Annotated:
        kind, detail = get_args(annotation)
        dtype: np.dtype[Any] = np.dtype(
            (_dtype_of(get_args(kind)[0]), (detail,)) if get_origin(kind) is list else detail
        )
        return dtype
    return np.dtype(_SCALARS.get(annotation) or annotation.dtype)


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


def _row_address(context: Any, builder: Any, table: Any, index: Any, least_stride: int) -> tuple[Any, Any]:
    words = builder.bitcast(table, WORD.as_pointer())
    address, capacity, stride = (builder.load(builder.gep(words, [WORD(i)])) for i in range(3))
    for load in (address, capacity, stride):
        # Only Python sets these, so LLVM need not read and check them again after each store.
        load.set_metadata("invariant.load", builder.module.add_metadata([]))
    fits = builder.icmp_signed(">=", stride, WORD(least_stride))
    require(context, builder, builder.and_(builder.icmp_unsigned("<", index, capacity), fits))
    return builder.add(address, builder.mul(index, stride)), stride


def accessor(struct: type[S]) -> Callable[[Table, int], S]:
    """A compiled function that gives one row of a table as this struct, with its bounds checked."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, _ = _row_address(context, builder, args[0], args[1], struct.dtype.itemsize)
        return builder.inttoptr(address, context.get_value_type(signature.return_type))

    return cast(Callable[[Table, int], S], primitive(struct, (Table, int), emit))


def _emit_row_bytes(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return pack(builder, *_row_address(context, builder, args[0], args[1], 0))


row_bytes: Callable[[Table, int], Bytes] = primitive(Bytes, (Table, int), _emit_row_bytes)


def attach(table: Any, rows: Any, count: int = 1) -> None:
    """Point a Table, given as a NumPy record, at an array. The caller keeps the array alive."""
    table["address"], table["capacity"], table["stride"] = rows.ctypes.data, len(rows), rows.itemsize
    table["count"] = count
