"""Event time is an integer of nanoseconds since the Unix epoch."""

from typing import Final

MICROSECOND: Final = 1_000
MILLISECOND: Final = 1_000_000
SECOND: Final = 1_000_000_000

BEGINNING: Final = 0
"""The watermark of a source that has promised nothing yet."""

END: Final = 2**63 - 1
"""The watermark of a source that has ended. It closes every window."""
