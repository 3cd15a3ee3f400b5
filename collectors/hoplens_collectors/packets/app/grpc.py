"""The messages of a gRPC response, and the first fields of KServe's and Triton's."""

from hoplens_collectors.packets.app.pattern import note_chunk
from hoplens_collectors.packets.jit.octets import Bytes, be64, bytes_of, copy, find, part, u8, word
from hoplens_collectors.packets.state.engine import Engine
from hoplens_collectors.packets.state.exchange import STREAM, UNKNOWN_KIND, Exchange
from hoplens_schemas.jit import kernel

_PREFIX_BYTES = 5
# How the names of the methods ModelInfer and ModelStreamInfer end.
_INFER, _STREAM_INFER = word(b"delInfer"), word(b"eamInfer")
# Protobuf's tags for fields 1 and 2, where those have a length.
_FIRST_FIELD, _SECOND_FIELD = 0x0A, 0x12
_MORE_LENGTH = 0x80


@kernel
def read_messages(engine: Engine, exchange: Exchange, data: Bytes, span: int) -> None:
    """Each message follows a flag byte and its length. An empty one is no output, nor is an error."""
    scan, at = exchange.scan, 0
    while at < span:
        if scan.number > 0:
            count = min(scan.number, span - at)
            scan.number -= count
            at += count
            if scan.number == 0 and not scan.erred:
                note_chunk(exchange, engine.stamp, exchange.response_bytes - span + at)
        elif at < data.size:
            scan.recent = scan.recent << 8 | u8(data, at)
            scan.expecting += 1
            at += 1
            if scan.expecting == _PREFIX_BYTES:
                scan.number, scan.expecting, scan.erred = scan.recent & 0xFFFFFFFF, 0, False
                if scan.recent >> 32 & 0xFF == 0:
                    _read_fields(exchange, part(data, at, at + scan.number))
        else:
            # The length was not captured. Take the rest of the frame for the message.
            scan.number, scan.expecting, exchange.inferred = span - at, 0, True
            exchange.blind |= engine.in_gap and exchange.chunks == 0
    exchange.kind = STREAM if exchange.chunks > 1 else UNKNOWN_KIND


@kernel
def _read_fields(exchange: Exchange, message: Bytes) -> None:
    """ModelInferResponse begins with the model's name. A stream wraps it as field 2, or has an error as 1."""
    if message.size < 2 or (exchange.model_confirmed and u8(message, 0) != _FIRST_FIELD):
        return
    route = bytes_of(exchange.route)
    length = find(route, 0)
    method = be64(route, length - 8) if length >= 8 else 0
    if method == _STREAM_INFER and u8(message, 0) == _FIRST_FIELD:
        exchange.scan.erred = exchange.error_in_body = u8(message, 1) != 0
        return
    if method == _STREAM_INFER and u8(message, 0) == _SECOND_FIELD:
        at = 1
        while at < message.size and u8(message, at) & _MORE_LENGTH:
            at += 1
        message = part(message, at + 1, message.size)
    elif method != _INFER:
        return
    if message.size > 2 and u8(message, 0) == _FIRST_FIELD and u8(message, 1) <= message.size - 2:
        copy(bytes_of(exchange.model), part(message, 2, 2 + u8(message, 1)))
        exchange.model_confirmed = True
