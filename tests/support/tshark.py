"""tshark as an independent reader of the same frames."""

import subprocess

from tests.support import needs


def fields(capture, display_filter, *names, options=()):
    """One tuple of texts for each frame that passes the filter."""
    command = [
        needs.program("tshark"),
        "-n",
        "-2",
        "-r",
        str(capture),
        *options,
        "-Y",
        display_filter,
        "-T",
        "fields",
    ]
    done = subprocess.run(
        [*command, *(f"-e{name}" for name in names)], capture_output=True, text=True, check=True
    )
    return [tuple(line.split("\t")) for line in done.stdout.splitlines()]
