import tarfile
import time

import pytest

from tests.support.telemetry import public


@pytest.fixture
def clock(monkeypatch):
    """Calling it moves the monotonic clock on, by one second unless told otherwise."""
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def advance(seconds=1):
        now[0] += seconds

    return advance


@pytest.fixture
def unpack(tmp_path):
    """Unpacks public sysfs trees into one root, and returns that."""

    def unpack_trees(*names):
        for name in names:
            with tarfile.open(public(f"sysfs/{name}.tar.gz")) as archive:
                for member in filter(tarfile.TarInfo.isfile, archive):
                    (tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
                    (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
        return str(tmp_path)

    return unpack_trees
