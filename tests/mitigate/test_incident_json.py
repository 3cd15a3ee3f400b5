import json
import random
from importlib import resources

import jsonschema
import pytest

from hoplens.mitigate.incident import Incident, MalformedError
from hoplens_schemas import incident_json, topics
from hoplens_schemas.records.incidents import INCIDENTS
from tests.support.incidents import incident_message, incident_row

PUBLISHED = json.loads((resources.files("hoplens_schemas") / "incident.schema.json").read_text())


def test_the_published_schema_is_that_of_the_record():
    jsonschema.Draft202012Validator.check_schema(PUBLISHED)
    assert incident_json.json_schema() == PUBLISHED, "run python -m hoplens_schemas.incident_json"


def test_a_row_becomes_a_message_that_fits_the_schema():
    row = incident_row(2**64 - 1, time=1_800_000_000_123_456_789, node='a"\n☃', observed_wait_ms=float("inf"))
    ((key, value),) = incident_json.messages(INCIDENTS.from_rows([row]))
    document = json.loads(value)
    jsonschema.validate(document, PUBLISHED)
    expected = {"id": key.decode(), "time": "2027-01-15T08:00:00.123456Z", "end": None, "confidence": 0.9}
    expected |= {"node": 'a"\n☃', "observed_wait_ms": None, "format": 1}
    assert {name: document[name] for name in expected} == expected
    assert int(Incident.parse(value).id) == 2**64 - 1
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document | {"state": "closed"}, PUBLISHED)


def test_huge_names_still_fit_a_message():
    long = "\U0001f600" * 5000
    lists = dict.fromkeys(("nodes", "evidence", "clients", "causes"), [long] * 50)
    value = incident_message(**lists, **dict.fromkeys(("summary", "node", "service", "next_step"), long))
    assert len(value) < topics.MAX_MESSAGE_BYTES
    assert Incident.parse(value).evidence


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("format", 2),
        ("id", str(2**64)),
        ("id", 1),
        ("time", "2026-01-01T00:00:00"),
        ("time", "9999-01-01T00:00:00Z"),
        ("state", "closed"),
        ("confidence", "0.9"),
        ("confidence", float("nan")),
        ("fleet_nodes", -1),
        ("node", ["a"]),
        ("observed_wait_ms", 1e300),
    ],
)
def test_a_wrong_value_is_named(name, value):
    with pytest.raises(MalformedError, match=f"^{name}: "):
        Incident.parse(json.dumps(json.loads(incident_message()) | {name: value}))


def test_damaged_messages_are_malformed_or_can_be_stored_and_read_back():
    chance, whole, refused = random.Random(1), incident_message(), 0
    for _ in range(3000):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.randrange(256)
        try:
            incident = Incident.parse(bytes(damaged))
        except MalformedError:
            refused += 1
        else:
            assert Incident.parse(incident.model_dump_json()) == incident
    assert 1000 < refused < 3000
