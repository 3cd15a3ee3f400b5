"""The `--tap NAME=LOCATION` flags."""

import re
from collections.abc import Sequence

from hoplens_schemas.errors import InputError

_NAME = re.compile(r"[\w.-]{1,260}")


def parse_taps(specs: Sequence[str]) -> dict[str, str]:
    """Each tap's file, folder or interface, by its name."""
    taps: dict[str, str] = {}
    for spec in specs:
        name, _, location = spec.partition("=")
        if not location or not _NAME.fullmatch(name):
            raise InputError(f"--tap: expected NAME=FILE, such as edge=edge.pcap, got {spec!r}")
        if name in taps:
            raise InputError(
                f"--tap: {name} is given twice. For several files of one tap, "
                "give their folder or a pattern such as 'edge=cap.pcap*'"
            )
        if location == "-" and "-" in taps.values():
            raise InputError("--tap: only one tap can read standard input")
        taps[name] = location
    return taps
