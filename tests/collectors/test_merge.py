"""Live sources, read as their reports come."""

import threading
from itertools import islice

import pytest

from hoplens_collectors.merge import as_they_come
from hoplens_schemas.clock import BEGINNING, END
from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Report


def test_a_source_whose_clock_is_ahead_is_read_while_another_is_quiet():
    woken = threading.Event()

    def quiet():
        woken.wait(30)
        yield Report(["late"], 5)

    reports = as_they_come([quiet(), (Report([number], 3600 + number) for number in range(50))])
    early = list(islice(reports, 50))
    assert [(*own.batches, own.watermark_ns) for own in early] == [(n, BEGINNING) for n in range(50)]
    woken.set()
    rest = list(reports)
    assert [batch for own in rest for batch in own.batches] == ["late"]
    assert [own.watermark_ns == END for own in rest] == [False, False, True]


def test_a_source_s_error_reaches_the_reader():
    def broken():
        yield Report((), 1)
        raise InputError("edge: not a capture")

    with pytest.raises(InputError, match="not a capture"):
        list(as_they_come([broken(), iter([Report((), 2)])]))
