"""Names come from telemetry, which anyone on a node can write. Only plain ones reach a target."""

import re

_PLAIN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,252}")


def is_plain(name: str) -> bool:
    """True if it cannot be read as an option, a path, a host list or shell syntax."""
    return _PLAIN.fullmatch(name) is not None and ".." not in name


def is_one_node(name: str) -> bool:
    # To Slurm, ALL is every node.
    return is_plain(name) and name.lower() != "all"
