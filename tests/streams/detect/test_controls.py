"""`hoplens incident` commands on a running pipeline, which is restarted after each."""

import pytest

from hoplens_schemas.clock import END
from hoplens_schemas.records.controls import INCIDENT_CONTROLS
from hoplens_schemas.site import Site
from hoplens_streams.pipeline import Pipeline
from tests.support.detect import at, batch, during, requests, restarted, rows_of


def commanded(action, of_the_incident=False, **names):
    """The rows that follow at once, and those up to the end of the input."""
    pipeline, slow = Pipeline(Site()), during(60, 400, {"switch_ms": 80}, "a")
    (opened,) = rows_of("incidents", pipeline.step([requests(300, slow, nodes="ab")], at(80)))
    command = {"time": 80, "id": 1, "action": action, "who": "ada"} | names
    command |= {"incident_id": opened["id"]} if of_the_incident else {}
    now = pipeline.step([batch(INCIDENT_CONTROLS, [command])], at(80))
    return rows_of("incidents", now), rows_of("incidents", restarted(pipeline, Site()).step([], END))


def test_an_acknowledgement_shows_at_once_and_stays():
    (now,), later = commanded("ack", True)
    assert {row["acknowledged_by"] for row in (now, *later)} == {"ada"}
    assert later[-1]["resolution"] == "input_ended"


def test_an_accepted_incident_is_over_and_does_not_come_back():
    (now,), later = commanded("accept", True)
    assert (now["resolution"], later) == ("accepted", [])


@pytest.mark.parametrize(
    ("names", "covered"), [({"node": "a"}, True), ({"service": "chat"}, True), ({"node": "b"}, False)]
)
def test_a_silence_covers_what_it_names_until_it_ends(names, covered):
    now, later = commanded("silence", until=200, **names)
    assert [row["silenced_until"] for row in now] == [at(200)] * covered
    assert {(row["time"] < at(200), row["silenced_until"]) for row in later} == {
        (True, at(200) if covered else None),
        (False, None),
    }
