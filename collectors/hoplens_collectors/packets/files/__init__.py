"""Reading pcap and pcapng, compressed or not."""

from collections.abc import Iterator

from hoplens_collectors.packets.files.capture import Capture, Location
from hoplens_collectors.packets.frames import Frames


def read_capture(location: Location) -> Iterator[Frames]:
    """Blocks of frames. What is no capture is refused at once."""
    return Capture(location).blocks()
