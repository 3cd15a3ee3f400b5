"""Real recordings, rewritten as people's tools would have made them."""

import struct
from functools import cache

from hoplens.analysis.run import Run
from hoplens_collectors.packets.files import read_capture
from hoplens_schemas.records.incidents import INCIDENTS
from tests.support.corpus import by_record, folder_of, recording
from tests.support.packets import pcap


@cache
def frames_of(scenario, tap):
    """Each frame's time and bytes."""
    return [
        (time, block.data[at : at + size].tobytes())
        for block in read_capture(str(recording(folder_of(scenario))[1][tap]))
        for time, at, size in block.index[["time", "offset", "captured"]].tolist()
    ]


def site_of(scenario):
    return recording(folder_of(scenario))[2]


def saved(path, frames, **options):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(pcap(frames, **options))
    return str(path)


def is_to_server(frame):
    source, destination = struct.unpack_from(">HH", frame, 34)
    return destination < source


def moved(frames, by_ns, first=0):
    return frames[:first] + [(time + by_ns, frame) for time, frame in frames[first:]]


def results(site, **taps):
    """What `analyze` would store, without a database."""
    return by_record(Run(site, taps).results())


def incident(start_ns, opened_ns, **more):
    """A table of one incident with the id 7, and nothing else to say."""
    blanks = {"string": "", "list<item: string>": []}
    row = {field.name: blanks.get(str(field.type), 0) for field in INCIDENTS.arrow if not field.nullable}
    return INCIDENTS.from_rows([row | {"id": 7, "start": start_ns, "opened": opened_ns} | more])
