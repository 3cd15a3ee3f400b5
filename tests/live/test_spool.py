"""A collector while Kafka is away."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from prometheus_client import REGISTRY

from hoplens_collectors.publish import open_publisher, recording
from hoplens_collectors.publish.outlet import Letter
from hoplens_collectors.publish.spool import Spool
from hoplens_schemas import topics, wire
from tests.support.needs import ROOT
from tests.support.stack import wait_for
from tests.support.traffic import reports


def spooled():
    return list(Path(os.environ["HOPLENS_SPOOL_DIR"]).rglob("*.spool"))


def dropped(reason):
    return REGISTRY.get_sample_value("hoplens_collector_dropped_rows_total", {"reason": reason}) or 0


def test_rows_are_spooled_and_the_next_run_delivers_them(stack):
    sent, stop = reports("edge", 60_000, steps=40), threading.Event()
    with open_publisher("first", kafka=stack.kafka, out=None, stop=stop) as publisher:
        publisher.publish(sent[0])
        wait_for(lambda: stack.messages("hoplens.packets"), "the first message")
        stack.broker.send(signal.SIGSTOP)
        # The broker stays frozen until they have all returned, so none of these waits for it.
        for report in sent[1:]:
            publisher.publish(report)
        wait_for(publisher.problem, "/healthz to notice")
        assert REGISTRY.get_sample_value("hoplens_collector_spool_bytes") > 1_000_000
        stop.set()
    with open_publisher("second", kafka=stack.kafka, out=None) as publisher:
        assert "cannot reach Kafka" in publisher.problem()
        assert spooled()
        stack.broker.send(signal.SIGCONT)
    assert not spooled()
    arrived = stack.messages("hoplens.packets")
    tables = {(m := wire.decode(message.value())).sequence: m.batch.table for message in arrived}
    assert [tables[sequence] for sequence in range(40)] == [report.batches[0].table for report in sent]
    assert max(int(dict(message.headers())[topics.AGE_HEADER]) for message in arrived) > 4000


def letter(number):
    return Letter("topic", "source", number, 10, os.urandom(300_000))


def test_full_spool_drops_its_oldest_rows_and_counts_them(monkeypatch, tmp_path):
    monkeypatch.setenv("HOPLENS_SPOOL_DIR", str(tmp_path))
    monkeypatch.setenv("HOPLENS_SPOOL_MB", "1")
    spool, before, letters = Spool("a:1"), dropped("spool_full"), [letter(n) for n in range(5)]
    for one in letters:
        spool.add([one])
    assert sum(path.stat().st_size for path in spooled()) <= 1_000_000
    assert dropped("spool_full") - before == 20
    assert spool.oldest()[1] == [letters[2]]
    spool.close()


def test_full_spool_keeps_the_segment_that_is_being_sent(monkeypatch, tmp_path):
    monkeypatch.setenv("HOPLENS_SPOOL_DIR", str(tmp_path))
    monkeypatch.setenv("HOPLENS_SPOOL_MB", "1")
    spool, before = Spool("a:1"), dropped("spool_full")
    spool.add([letter(0)])
    in_hand, _ = spool.oldest()
    for number in range(1, 5):
        spool.add([letter(number)])
    assert dropped("spool_full") - before == 20
    assert [int(path.name[:20]) for path in sorted(spooled())] == [0, 3, 4]
    assert in_hand in spooled()
    spool.close()


def test_foreign_files_in_a_spool_stop_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("HOPLENS_SPOOL_DIR", str(tmp_path))
    (spool := Spool("a:1")).close()
    (spool.folder / "0-1-2 (copy).spool").touch()
    (spool.folder / "1-1-7.spool").write_bytes(recording.SIGNATURE + recording.frame(b"short"))
    spool, before = Spool("a:1"), dropped("spool_failed")
    assert spool.oldest() == (spool.folder / "1-1-7.spool", [])
    assert dropped("spool_failed") - before == 7
    spool.close()


def test_rows_that_a_killed_collector_held_are_counted_by_the_next(stack):
    """Its sender is stopped in mid-delivery, so the count does not depend on when the kill comes."""
    code = f"""if True:
        import os, threading
        from hoplens_collectors.publish import open_publisher
        from hoplens_collectors.publish.sender import Sender
        from tests.support.traffic import reports

        first, second = reports("edge", 30, steps=2)
        Sender._deliver = lambda *_: threading.Event().wait()
        with open_publisher("killed", kafka={stack.kafka!r}, out=None) as publisher:
            publisher.publish(first)
            publisher.publish(second)
            os.kill(os.getpid(), 9)
    """
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == -signal.SIGKILL
    before = dropped("killed")
    for _ in range(2):
        with open_publisher("next", kafka=stack.kafka, out=None) as publisher:
            publisher.publish(reports("edge", 7, steps=1)[0])
    Spool(stack.kafka).close()
    assert dropped("killed") - before == 30


def test_spools_of_running_collectors_and_of_other_clusters_are_left_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("HOPLENS_SPOOL_DIR", str(tmp_path))
    first, second = Spool("a:1"), Spool("a:1")
    second.add([letter(1)])
    first.close()
    assert not Spool("a:1")
    second.close()
    assert not Spool("b:1")
    assert Spool("a:1").oldest()[1][0].created_ns == 1


def test_unusable_spool_folder_costs_only_what_had_to_be_spooled(monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOPLENS_SPOOL_DIR", str(tmp_path / "file"))
    spool, before = Spool("a:1"), dropped("spool_failed")
    spool.add([letter(1)])
    assert dropped("spool_failed") - before == 10
    assert "Set HOPLENS_SPOOL_DIR" in caplog.text
