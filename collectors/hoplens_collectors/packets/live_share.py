"""Dividing an interface's traffic among several collectors, by a hash of each packet's two addresses.

A filter in the kernel does it. PACKET_FANOUT would move most connections to another collector whenever one
starts or stops, and its hash of the ports parts the two directions of VXLAN and the fragments of IPv6.
"""

import re
from typing import NamedTuple

from hoplens_schemas.errors import InputError

MAX_SHARES = 64

_GOLDEN = 0x9E3779B1
_GRE = 47
_IS_TAG = "(link[{0}:2] = 0x8100 or link[{0}:2] = 0x88a8)"


class Share(NamedTuple):
    number: int
    """From 1."""
    total: int

    def expression(self, *, ethernet: bool) -> str:
        """In tcpdump's syntax. Share 1 takes all that no other does, so each frame has exactly one."""
        if self.number == 1:
            return f"not ({_hashed(self.total, '!= 0', ethernet)})"
        return _hashed(self.total, f"= {self.number - 1}", ethernet)


def parse_share(text: str) -> Share:
    found = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= MAX_SHARES:
        raise InputError(
            f"--share: expected K/N, such as 1/4, with K up to N and N up to {MAX_SHARES}; got {text!r}"
        )
    return Share(int(found[1]), int(found[2]))


def _hashed(total: int, test: str, ethernet: bool) -> str:
    """IP packets whose remainder passes the test. Not GRE: two mirrors may each send one direction."""

    def either_version(is_v4: str, is_v6: str, at: int) -> str:
        cases = (is_v4, at + 9, range(at + 12, at + 20, 4)), (is_v6, at + 6, range(at + 8, at + 40, 4))
        return " or ".join(
            f"({version} and link[{protocol}] != {_GRE} and {_remainder(words, total)} {test})"
            for version, protocol, words in cases
        )

    if not ethernet:
        return either_version("link[0] >> 4 = 4", "link[0] >> 4 = 6", 0)
    # The kernel has taken the outermost tag out of most frames. Two more may be left.
    inner = ""
    for at in (20, 16, 12):
        tagged = f" or ({_IS_TAG.format(at)} and ({inner}))" if inner else ""
        inner = either_version(f"link[{at}:2] = 0x0800", f"link[{at}:2] = 0x86dd", at + 2) + tagged
    return inner


def _remainder(words: range, total: int) -> str:
    """A sum is the same in both directions."""
    return f"((({' + '.join(f'link[{at}:4]' for at in words)}) * {_GOLDEN}) >> 16) % {total}"
