"""The caps that the tests of limits rely on can fail a test."""

import sys

import pytest

from tests.support import capped


def python(code):
    return [sys.executable, "-S", "-c", code]


def test_child_within_its_caps_gives_its_output():
    outcome = capped.run(python("print('done'); raise SystemExit(2)"), memory_mb=100)
    assert (outcome.returncode, outcome.stdout) == (2, "done\n")


def test_child_past_the_memory_cap_fails_the_test():
    with pytest.raises(AssertionError, match="more than 100 MB"):
        capped.run(python("import time; held = b'x' * 150_000_000; time.sleep(500)"), memory_mb=100)


def test_child_past_the_cpu_cap_fails_the_test():
    with pytest.raises(AssertionError, match="more than 1 s of CPU"):
        capped.run(python("while True: pass"), cpu_s=1)


def test_function_gives_its_result():
    assert capped.call(python, "pass")[1:] == ["-S", "-c", "pass"]
