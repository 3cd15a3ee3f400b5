"""Views of bytes. Every read and write checks its bounds, and raises IndexError past them."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from hoplens_schemas.jit import Primitive

RUN_BYTES = 32
LINE_BYTES = 64
"""Of the processor's cache."""
WORD = ir.IntType(64)
_OCTETS = ir.IntType(8).as_pointer()
_FALSE = ir.IntType(1)(0)


class Bytes(NamedTuple):
    """A view of memory that something else keeps alive."""

    address: int
    size: int


primitive: Callable[..., Any] = Primitive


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


def pack(builder: Any, address: Any, size: Any) -> Any:
    pair = ir.ArrayType(WORD, 2)(ir.Undefined)
    return builder.insert_value(builder.insert_value(pair, address, 0), size, 1)


def _unpack(builder: Any, data: Any) -> tuple[Any, Any]:
    return builder.extract_value(data, 0), builder.extract_value(data, 1)


def _pointer(context: Any, builder: Any, data: Any, at: Any, count: Any) -> Any:
    address, size = _unpack(builder, data)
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

    read: Callable[[Bytes, int], int] = primitive(int, (Bytes, int), emit)
    return read


u8 = _reader(1, False)
be16, be32, be64 = _reader(2, True), _reader(4, True), _reader(8, True)
le16, le32 = _reader(2, False), _reader(4, False)


def _emit_part(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    def clamp(value: Any, low: Any, high: Any) -> Any:
        value = builder.select(builder.icmp_signed(">", value, high), high, value)
        return builder.select(builder.icmp_signed("<", value, low), low, value)

    address, size = _unpack(builder, args[0])
    start = clamp(args[1], WORD(0), size)
    return pack(builder, builder.add(address, start), builder.sub(clamp(args[2], start, size), start))


part: Callable[[Bytes, int, int], Bytes] = primitive(Bytes, (Bytes, int, int), _emit_part)
"""data[start:stop], with both ends clamped to the view."""


def _emit_exactly(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return pack(builder, builder.ptrtoint(_pointer(context, builder, *args), WORD), args[2])


exactly: Callable[[Bytes, int, int], Bytes] = primitive(Bytes, (Bytes, int, int), _emit_exactly)
"""So many bytes from a place on. With a constant size, this one check serves all reads of a header."""


def _writer(size: int) -> Callable[[Bytes, int, int], None]:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        number = ir.IntType(8 * size)
        pointer = builder.bitcast(
            _pointer(context, builder, args[0], args[1], WORD(size)), number.as_pointer()
        )
        builder.store(args[2] if size == 8 else builder.trunc(args[2], number), pointer, align=1)

    write: Callable[[Bytes, int, int], None] = primitive(None, (Bytes, int, int), emit)
    return write


put, put_le16, put_le32, put_le64 = map(_writer, (1, 2, 4, 8))
"""data[at] = value, and the same for longer numbers."""


def _emit_copy(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    (target, room), (source, size) = (_unpack(builder, arg) for arg in args)
    count = builder.select(builder.icmp_signed("<", room, size), room, size)
    move = builder.module.declare_intrinsic("llvm.memmove", [_OCTETS, _OCTETS, WORD])
    builder.call(move, [builder.inttoptr(target, _OCTETS), builder.inttoptr(source, _OCTETS), count, _FALSE])
    return count


copy: Callable[[Bytes, Bytes], int] = primitive(int, (Bytes, Bytes), _emit_copy)
"""Copy as much of the second view as fits into the first, and return how much that was."""


def _emit_zero(context: Any, builder: Any, signature: Any, args: Any) -> None:
    address, size = _unpack(builder, args[0])
    fill = builder.module.declare_intrinsic("llvm.memset", [_OCTETS, WORD])
    builder.call(fill, [builder.inttoptr(address, _OCTETS), ir.IntType(8)(0), size, _FALSE])


zero: Callable[[Bytes], None] = primitive(None, (Bytes,), _emit_zero)


def _emit_find(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    address, size = _unpack(builder, args[0])
    kind = ir.FunctionType(_OCTETS, [_OCTETS, ir.IntType(32), WORD])
    memchr = builder.module.globals.get("memchr") or ir.Function(builder.module, kind, "memchr")
    arguments = builder.inttoptr(address, _OCTETS), builder.trunc(args[1], ir.IntType(32)), size
    found = builder.ptrtoint(builder.call(memchr, arguments), WORD)
    return builder.select(builder.icmp_unsigned("==", found, WORD(0)), size, builder.sub(found, address))


find: Callable[[Bytes, int], int] = primitive(int, (Bytes, int), _emit_find)
"""Where a byte first occurs, or the view's size if it does not."""


def _emit_bytes_of(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind = signature.args[0]
    if hasattr(kind, "fields"):
        pointer, size = args[0], kind.size
    else:
        pointer = context.make_array(kind)(context, builder, args[0]).data
        size = kind.nitems * context.get_abi_sizeof(context.get_data_type(kind.dtype))
    return pack(builder, builder.ptrtoint(pointer, WORD), WORD(size))


bytes_of: Callable[[Any], Bytes] = primitive(Bytes, (Any,), _emit_bytes_of)
"""The memory of a struct, or of an array inside one."""


def _emit_fold(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    wide = ir.IntType(128)
    product = builder.mul(builder.zext(args[0], wide), builder.zext(args[1], wide))
    return builder.xor(builder.trunc(product, WORD), builder.trunc(builder.lshr(product, wide(64)), WORD))


fold: Callable[[int, int], int] = primitive(int, (int, int), _emit_fold)
"""The two halves of the 128-bit product, one over the other. With secret operands it is a keyed hash."""


def _emit_quotient(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    require(context, builder, builder.icmp_unsigned("!=", args[1], WORD(0)))
    return builder.udiv(*args)


quotient: Callable[[int, int], int] = primitive(int, (int, int), _emit_quotient)
"""a // b where neither is negative, in a third of the instructions."""


def _emit_prefetch(context: Any, builder: Any, signature: Any, args: Any) -> None:
    number = ir.IntType(32)
    hint = builder.module.declare_intrinsic(
        "llvm.prefetch", [_OCTETS], ir.FunctionType(ir.VoidType(), [_OCTETS, number, number, number])
    )
    address = builder.add(builder.extract_value(args[0], 0), args[1])
    builder.call(hint, [builder.inttoptr(address, _OCTETS), number(0), number(3), number(1)])


prefetch: Callable[[Bytes, int], None] = primitive(None, (Bytes, int), _emit_prefetch)
"""A hint that a byte will be read soon. It never faults, so it needs no check."""


def _emit_rarely(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    before = builder.block
    with builder.if_then(args[0], likely=False):
        rare = builder.block
    result = builder.phi(_FALSE.type)
    result.add_incoming(_FALSE, before)
    result.add_incoming(_FALSE.type(1), rare)
    return result


rarely: Callable[[object], bool] = primitive(bool, (bool,), _emit_rarely)
"""The condition itself. The code that it leads to gives way to the rest, in registers and in layout."""


def _emit_trailing_zeros(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.cttz(args[0], _FALSE)


trailing_zeros: Callable[[int], int] = primitive(int, (int,), _emit_trailing_zeros)


def _emit_places_of(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    vector, lane = ir.VectorType(ir.IntType(8), RUN_BYTES), ir.IntType(32)
    pointer = _pointer(context, builder, args[0], args[1], WORD(RUN_BYTES))
    run = builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)
    one = builder.insert_element(vector(ir.Undefined), builder.trunc(args[2], ir.IntType(8)), lane(0))
    wanted = builder.shuffle_vector(one, one, ir.VectorType(lane, RUN_BYTES)(None))
    return builder.zext(
        builder.bitcast(builder.icmp_unsigned("==", run, wanted), ir.IntType(RUN_BYTES)), WORD
    )


places_of: Callable[[Bytes, int, int], int] = primitive(int, (Bytes, int, int), _emit_places_of)
"""A bit for each of the RUN_BYTES bytes from a place on that equals this one, the first byte lowest."""
