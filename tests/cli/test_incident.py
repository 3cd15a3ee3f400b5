"""`hoplens incident`, up to the message that it hands to Kafka."""

import pytest
from typer.testing import CliRunner

from hoplens import controls
from hoplens.arguments import parse_duration
from hoplens.cli import build_app
from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Batch
from hoplens_schemas.records.incidents import INCIDENTS
from tests.support.incidents import RESOLVED, incident_row


@pytest.fixture
def run(monkeypatch):
    def invoke(*words):
        env = {"HOPLENS_KAFKA": "127.0.0.1:9092", "HOPLENS_DB": None, "LOGNAME": "oncall"}
        return CliRunner().invoke(build_app(), ["incident", *words], env=env, catch_exceptions=False).output

    invoke.sent = []
    monkeypatch.setattr(
        controls, "publish_command", lambda batch, *_: invoke.sent.extend(batch.table.to_pylist())
    )
    return invoke


def test_each_command_is_sent_with_who_and_why(run):
    assert run("ack", '"7"') == "Sent: incident 7 is acknowledged.\n"
    run("accept", "7", "--why", "a larger model", "--by", "team-ml")
    assert "node gpu-5 and model atlas until" in run(
        "silence", "--node=gpu-5", "--model=atlas", "--why=x", "--for=90m"
    )
    assert [(row["action"], row["incident_id"], row["node"], row["who"], row["why"]) for row in run.sent] == [
        ("ack", 7, None, "oncall", ""),
        ("accept", 7, None, "team-ml", "a larger model"),
        ("silence", None, "gpu-5", "oncall", "x"),
    ]
    assert (run.sent[2]["until"] - run.sent[2]["time"]).total_seconds() == 5400


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["silence", "--why=x"], "say what to silence"),
        (["silence", "--why=x", "--node="], "say what to silence"),
        (["silence", "7", "--why= "], "give a reason"),
        (["silence", "7", "--why=x", "--for=2"], "such as 30m"),
        (["silence", "7", "--why=x", "--for=31d"], "at most 30 days"),
        (["ack", "seven"], "which is a number"),
        (["ack", "7", "--kafka="], "acts on running workers"),
    ],
)
def test_wrong_command_is_refused_and_sends_nothing(run, words, message):
    with pytest.raises(InputError, match=message):
        run(*words)
    assert run.sent == []


@pytest.mark.parametrize(("text", "seconds"), [("0", 0), ("45s", 45), ("1h30m", 5400), (" 1.5 H", 5400)])
def test_lengths_of_time(text, seconds):
    assert parse_duration("--for", text) == seconds


def test_the_database_tells_a_mistyped_id_or_name(store, caplog):
    store.insert(Batch(INCIDENTS, INCIDENTS.from_rows([incident_row(1), incident_row(2, **RESOLVED)])))
    controls.Control("silence", "x", None, 1, {"node": "gpu-'5"}, 60).check(store)
    assert "is it mistyped" in caplog.text
    for number, message in ((2, "already resolved"), (3, "no incident 3")):
        with pytest.raises(InputError, match=message):
            controls.Control("ack", "", None, number).check(store)
