"""Views of bytes. Every read and write checks its bounds, and raises IndexError past them."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

RUN_BYTES = 32
WORD = ir.IntType(64)
_OCTETS = ir.IntType(8).as_pointer()


class Bytes(NamedTuple):
    """A view of memory that something else keeps alive."""

    address: int
    size: int


BYTES_TYPE = types.NamedUniTuple(types.int64, 2, Bytes)


def view(array: Any) -> Bytes:
    """A view of a contiguous NumPy array, for an entry's argument."""
    return Bytes(int(array.ctypes.data), int(array.nbytes))


def word(text: bytes) -> int:
    """What a big-endian read of these bytes, eight at most, gives."""
    return ctypes.c_int64(int.from_bytes(text, "big")).value


def require(context: Any, builder: Any, condition: Any) -> None:
    """Emit code that raises IndexError unless the condition holds."""
    with builder.if_then(builder.not_(condition), likely=False):
        context.call_conv.return_user_exc(builder, IndexError, ("out of bounds",))


def pack(context: Any, builder: Any, address: Any, size: Any) -> Any:
    return context.make_tuple(builder, BYTES_TYPE, (address, size))


def _pointer(context: Any, builder: Any, data: Any, at: Any, count: Any) -> Any:
    address, size = cgutils.unpack_tuple(builder, data, 2)
    inside = builder.and_(
        builder.icmp_unsigned("<=", at, size), builder.icmp_unsigned("<=", count, builder.sub(size, at))
    )
    require(context, builder, inside)
    return builder.inttoptr(builder.add(address, at), _OCTETS)


def _reader(size: int, big_endian: bool) -> Callable[[Bytes, int], int]:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        number = ir.IntType(8 * size)
        pointer = _pointer(context, builder, args[0], args[1], WORD(size))
        value = builder.load(builder.bitcast(pointer, number.as_pointer()), align=1)
        if big_endian and size > 1:
            value = builder.bswap(value)
        return value if size == 8 else builder.zext(value, WORD)

    return cast(Any, intrinsic(lambda typing, data, at: (types.int64(BYTES_TYPE, types.int64), emit)))  # type: ignore[no-any-return]


u8 = _reader(1, False)
be16, be32, be64 = _reader(2, True), _reader(4, True), _reader(8, True)
le16, le32 = _reader(2, False), _reader(4, False)


def _emit_part(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    def clamp(value: Any, low: Any, high: Any) -> Any:
        value = builder.select(builder.icmp_signed(">", value, high), high, value)
        return builder.select(builder.icmp_signed("<", value, low), low, value)

    address, size = cgutils.unpack_tuple(builder, args[0], 2)
    start = clamp(args[1], WORD(0), size)
    return pack(
        context, builder, builder.add(address, start), builder.sub(clamp(args[2], start, size), start)
    )


part: Callable[[Bytes, int, int], Bytes] = intrinsic(
    lambda typing, data, start, stop: (BYTES_TYPE(BYTES_TYPE, types.int64, types.int64), _emit_part)
)
"""data[start:stop], with both ends clamped to the view."""


def _emit_put(context: Any, builder: Any, signature: Any, args: Any) -> None:
    builder.store(
        builder.trunc(args[2], ir.IntType(8)), _pointer(context, builder, args[0], args[1], WORD(1))
    )


put: Callable[[Bytes, int, int], None] = intrinsic(
    lambda typing, data, at, value: (types.none(BYTES_TYPE, types.int64, types.int64), _emit_put)
)
"""data[at] = value."""


def _emit_copy(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    (target, room), (source, size) = (cgutils.unpack_tuple(builder, arg, 2) for arg in args)
    count = builder.select(builder.icmp_signed("<", room, size), room, size)
    cgutils.raw_memmove(
        builder, builder.inttoptr(target, _OCTETS), builder.inttoptr(source, _OCTETS), count, 1
    )
    return count


copy: Callable[[Bytes, Bytes], int] = intrinsic(
    lambda typing, target, source: (types.int64(BYTES_TYPE, BYTES_TYPE), _emit_copy)
)
"""Copy as much of the second view as fits into the first, and return how much that was."""


def _emit_zero(context: Any, builder: Any, signature: Any, args: Any) -> None:
    address, size = cgutils.unpack_tuple(builder, args[0], 2)
    cgutils.memset(builder, builder.inttoptr(address, _OCTETS), size, 0)


zero: Callable[[Bytes], None] = intrinsic(lambda typing, data: (types.none(BYTES_TYPE), _emit_zero))


def _emit_find(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    address, size = cgutils.unpack_tuple(builder, args[0], 2)
    memchr = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(_OCTETS, [_OCTETS, ir.IntType(32), WORD]), "memchr"
    )
    arguments = builder.inttoptr(address, _OCTETS), builder.trunc(args[1], ir.IntType(32)), size
    found = builder.ptrtoint(builder.call(memchr, arguments), WORD)
    return builder.select(builder.icmp_unsigned("==", found, WORD(0)), size, builder.sub(found, address))


find: Callable[[Bytes, int], int] = intrinsic(
    lambda typing, data, byte: (types.int64(BYTES_TYPE, types.int64), _emit_find)
)
"""Where a byte first occurs, or the view's size if it does not."""


def _emit_bytes_of(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind = signature.args[0]
    if isinstance(kind, types.Record):
        pointer, size = args[0], kind.size
    else:
        pointer = context.make_array(kind)(context, builder, args[0]).data
        size = kind.nitems * context.get_abi_sizeof(context.get_data_type(kind.dtype))
    return pack(context, builder, builder.ptrtoint(pointer, WORD), WORD(size))


bytes_of: Callable[[Any], Bytes] = intrinsic(lambda typing, value: (BYTES_TYPE(value), _emit_bytes_of))
"""The memory of a struct, or of an array inside one."""


def _emit_fold(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    wide = ir.IntType(128)
    product = builder.mul(builder.zext(args[0], wide), builder.zext(args[1], wide))
    return builder.xor(builder.trunc(product, WORD), builder.trunc(builder.lshr(product, wide(64)), WORD))


fold: Callable[[int, int], int] = intrinsic(
    lambda typing, a, b: (types.int64(types.int64, types.int64), _emit_fold)
)
"""The two halves of the 128-bit product, one over the other. With secret operands it is a keyed hash."""


def _emit_prefetch(context: Any, builder: Any, signature: Any, args: Any) -> None:
    number = ir.IntType(32)
    hint = builder.module.declare_intrinsic(
        "llvm.prefetch", [_OCTETS], ir.FunctionType(ir.VoidType(), [_OCTETS, number, number, number])
    )
    address = builder.add(builder.extract_value(args[0], 0), args[1])
    builder.call(hint, [builder.inttoptr(address, _OCTETS), number(0), number(3), number(1)])


prefetch: Callable[[Bytes, int], None] = intrinsic(
    lambda typing, data, at: (types.none(BYTES_TYPE, types.int64), _emit_prefetch)
)
"""A hint that a byte will be read soon. It never faults, so it needs no check."""


def _emit_trailing_zeros(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.cttz(args[0], ir.IntType(1)(0))


trailing_zeros: Callable[[int], int] = intrinsic(
    lambda typing, value: (types.int64(types.int64), _emit_trailing_zeros)
)


def _emit_places_of(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    vector, lane = ir.VectorType(ir.IntType(8), RUN_BYTES), ir.IntType(32)
    pointer = _pointer(context, builder, args[0], args[1], WORD(RUN_BYTES))
    run = builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)
    one = builder.insert_element(vector(ir.Undefined), builder.trunc(args[2], ir.IntType(8)), lane(0))
    wanted = builder.shuffle_vector(one, one, ir.VectorType(lane, RUN_BYTES)(None))
    return builder.zext(
        builder.bitcast(builder.icmp_unsigned("==", run, wanted), ir.IntType(RUN_BYTES)), WORD
    )


places_of: Callable[[Bytes, int, int], int] = intrinsic(
    lambda typing, data, at, byte: (types.int64(BYTES_TYPE, types.int64, types.int64), _emit_places_of)
)
"""A bit for each of the RUN_BYTES bytes from a place on that equals this one, the first byte lowest."""
