"""Zeroes what TLS has encrypted, so that a recording compresses. Sizes, times and framing stay."""

import struct

_FILE_HEADER, _FRAME_HEADER, _ETHERNET, _RECORD_HEADER = 24, 16, 14, 5
_HANDSHAKE, _APPLICATION_DATA = 22, 23


def _segments(pcap):
    """The direction, sequence number and payload of each TCP segment over IPv4."""
    at = _FILE_HEADER
    while at < len(pcap):
        (length,) = struct.unpack_from("<I", pcap, at + 8)
        frame, at = pcap[at + _FRAME_HEADER :][:length], at + _FRAME_HEADER + length
        ip = frame[_ETHERNET:]
        if frame[12:14] == b"\x08\x00" and ip[9] == 6:
            tcp = ip[4 * (ip[0] & 15) : int.from_bytes(ip[2:4])]
            yield bytes(ip[12:20]) + bytes(tcp[:4]), int.from_bytes(tcp[4:8]), tcp[4 * (tcp[12] >> 4) :]


def zeroed(capture):
    """A direction is left alone from the first segment that is out of order, or splits a record's header."""
    pcap, directions = bytearray(capture), {}
    for direction, seq, payload in _segments(memoryview(pcap)):
        if not payload:
            continue
        expected, left, kind = directions.get(direction, (seq if payload[0] == _HANDSHAKE else None, 0, 0))
        if seq != expected:
            continue
        rest = payload
        while len(rest) >= (1 if left else _RECORD_HEADER):
            if not left:
                kind, left, rest = rest[0], int.from_bytes(rest[3:_RECORD_HEADER]), rest[_RECORD_HEADER:]
            body, rest = rest[:left], rest[left:]
            left -= len(body)
            if kind == _APPLICATION_DATA:
                body[:] = bytes(len(body))
        directions[direction] = None if rest else (seq + len(payload)) % 2**32, left, kind
    return pcap
