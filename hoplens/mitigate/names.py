"""Names come from telemetry, which anyone on a node can write. Only plain ones reach a target."""

import re

_PLAIN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,252}")
_IPV6_ENDPOINT = re.compile(r"\[[0-9a-f:.]{2,45}\]:[0-9]{1,5}")


def is_plain(name: str) -> bool:
    """True if it cannot be read as an option, a path, a host list or shell syntax."""
    return _PLAIN.fullmatch(name) is not None and ".." not in name


def is_one_replica(name: str) -> bool:
    """True for a plain name, namespace/pod, or an address with its port."""
    return all(map(is_plain, name.split("/", 1))) or _IPV6_ENDPOINT.fullmatch(name) is not None


def is_one_node(name: str) -> bool:
    # To Slurm, ALL is every node.
    return is_plain(name) and name.lower() != "all"
