"""The client's address as a proxy passes it on: in text, or in a PROXY protocol header."""

from hoplens_collectors.packets.app.reading import COLON, LF, SPACE, leading_number
from hoplens_collectors.packets.jit.octets import Bytes, be16, be32, be64, find, part, u8, word
from hoplens_collectors.packets.state.packet import IPV4_MAPPED, Address
from hoplens_schemas.jit import kernel

_DOT, _OPEN, _CLOSE = b".[]"
_PROXY_V1, _PROXY_V2 = word(b"PROXY TC"), word(b"\r\n\r\n\0\r\nQ")
_V1_UNKNOWN = word(b"PROXY UN")
_V1_ADDRESS_AT = len(b"PROXY TCP4 ")
_V2_HEADER_BYTES = 16
_V2_INET, _V2_INET6 = 1, 2


@kernel
def parse_address(text: Bytes, address: Address) -> None:
    """Leaves `address` as it is if the text is none."""
    if text.size > 0 and u8(text, 0) == _OPEN:
        text = part(text, 1, find(text, _CLOSE))
    if find(text, _DOT) < text.size:
        # The form ::ffff:10.0.0.1, or an address with a port.
        while find(text, COLON) < find(text, _DOT):
            text = part(text, find(text, COLON) + 1, text.size)
        _parse_ipv4(text, address)
    elif find(text, COLON) < text.size:
        _parse_ipv6(text, address)


@kernel
def _parse_ipv4(text: Bytes, address: Address) -> None:
    value = 0
    for _ in range(4):
        number = leading_number(text, 10)
        if not 0 <= number <= 255:
            return
        value = value << 8 | number
        text = part(text, find(text, _DOT) + 1, text.size)
    address.high, address.low = 0, IPV4_MAPPED | value


@kernel
def _parse_ipv6(text: Bytes, address: Address) -> None:
    groups = 0
    for at in range(text.size):
        groups += u8(text, at) != COLON and (at == 0 or u8(text, at - 1) == COLON)
    high = low = written = 0
    widened = False
    while text.size > 0:
        count, number = 1, leading_number(text, 16)
        if u8(text, 0) == COLON:
            count, number, widened = 0 if widened else 8 - groups, 0, True
        if not 0 <= number <= 0xFFFF:
            return
        for _ in range(count):
            high, low = high << 16 | low >> 48 & 0xFFFF, low << 16 | number
            written += 1
        text = part(text, find(text, COLON) + 1, text.size)
    if written == 8:
        address.high, address.low = high, low


@kernel
def proxy_header(data: Bytes, client: Address) -> int:
    """The size of the PROXY protocol header that these bytes begin with, or 0."""
    if data.size < 15:
        return 0
    if be64(data, 0) in (_PROXY_V1, _V1_UNKNOWN):
        text = part(data, _V1_ADDRESS_AT, find(data, LF))
        parse_address(part(text, 0, find(text, SPACE)), client)
        return find(data, LF) + 1
    if be64(data, 0) != _PROXY_V2 or data.size < _V2_HEADER_BYTES:
        return 0
    family, addresses = u8(data, 13) >> 4, part(data, _V2_HEADER_BYTES, _V2_HEADER_BYTES + be16(data, 14))
    if family == _V2_INET and addresses.size >= 4:
        client.high, client.low = 0, IPV4_MAPPED | be32(addresses, 0)
    elif family == _V2_INET6 and addresses.size >= 16:
        client.high, client.low = be64(addresses, 0), be64(addresses, 8)
    return _V2_HEADER_BYTES + be16(data, 14)
