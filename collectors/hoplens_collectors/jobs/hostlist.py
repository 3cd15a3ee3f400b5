"""Slurm's short form of a list of nodes."""

import itertools
import math
import re

MAX_NODES = 100_000
MAX_NAME = 255
_HOST = re.compile(r"(?:[\w.-]++|\[\d++(?:[-,]\d++)*+\])++", re.ASCII)
_HOSTS = re.compile(rf"{_HOST.pattern}(?:,{_HOST.pattern})*+", re.ASCII)


def expand(text: str) -> list[str]:
    """The names in `gpu[01-03,07],login1`. Raises ValueError."""
    if not _HOSTS.fullmatch(text):
        hint = "; sacct -P does not shorten it" * text.endswith("+")
        raise ValueError(f"expected a list of nodes such as gpu[01-04], got {text!r:.60}{hint}")
    nodes: list[str] = []
    for host in _HOST.findall(text):
        pieces = re.split(r"[\[\]]", host)
        widths = (max(map(len, re.split("[-,]", ranges))) for ranges in pieces[1::2])
        if sum(map(len, pieces[::2])) + sum(widths) > MAX_NAME:
            raise ValueError(f"{text!r:.60} has a name of over {MAX_NAME} characters")
        choices: list[list[str]] = []
        for at, piece in enumerate(pieces):
            choices.append(_numbers(piece) if at % 2 else [piece])
            if not choices[-1] or len(nodes) + math.prod(map(len, choices)) > MAX_NODES:
                cause = f"names over {MAX_NODES} nodes" if choices[-1] else "has a range that runs backwards"
                raise ValueError(f"{text!r:.60} {cause}")
        nodes += map("".join, itertools.product(*choices))
    return nodes


def _numbers(ranges: str) -> list[str]:
    """Cut off just past the most that are allowed."""
    bounds = (part.split("-") for part in ranges.split(","))
    numbers = (str(n).zfill(len(ends[0])) for ends in bounds for n in range(int(ends[0]), int(ends[-1]) + 1))
    return list(itertools.islice(numbers, MAX_NODES + 1))
