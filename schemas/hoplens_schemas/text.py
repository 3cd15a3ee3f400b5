"""Reading text files as editors and Windows tools save them."""

import codecs
import io
from collections.abc import Iterable, Iterator
from itertools import chain

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_text(data: bytes) -> str:
    return "".join(decode_blocks([data], encoding_of([data])))


def encoding_of(blocks: Iterable[bytes]) -> str:
    """By the byte order mark, else UTF-8, else Windows-1252."""
    blocks = iter(blocks)
    first = next(blocks, b"")
    encoding = next((name for mark, name in _MARKS if first.startswith(mark)), "utf-8-sig")
    try:
        for _ in codecs.iterdecode(chain([first], blocks), encoding):
            pass
    except UnicodeDecodeError:
        return "cp1252"
    return encoding


def decode_blocks(blocks: Iterable[bytes], encoding: str) -> Iterator[str]:
    """Line ends become LF."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("replace"), translate=True)
    yield from map(decoder.decode, blocks)
    yield decoder.decode(b"", final=True)
