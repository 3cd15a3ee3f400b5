"""What a test needs from the machine. Where it is missing the test skips, and in CI it fails."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(f"CI must not skip this test: {reason}", pytrace=False)
    pytest.skip(reason)


def shared(*parts):
    path = SHARED.joinpath(*parts)
    if not path.exists():
        missing(f"needs ../shared/{'/'.join(parts)}")
    return path


def program(name):
    path = shutil.which(name)
    if path is None:
        missing(f"needs {name} on PATH")
    return path


def root():
    if os.geteuid() != 0:
        missing("needs root")
