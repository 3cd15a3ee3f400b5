import re

from hoplens_schemas.records.incidents import CAUSES
from hoplens_sql.library import all_queries
from tests.support.needs import ROOT

TEXT = (ROOT / "docs/runbook.md").read_text()
SECTIONS = dict(re.findall(r"(?ms)^## (\S+)\n(.*?)(?=^## |\Z)", TEXT))


def test_each_cause_has_a_section_that_says_how_to_confirm_it_and_what_to_do():
    assert sorted(SECTIONS) == sorted(CAUSES)
    assert all(re.search(r"(?s)\w.*\*\*Confirm:\*\*.*`.*\*\*Do:\*\* \w", text) for text in SECTIONS.values())


def test_the_queries_views_and_columns_that_it_names_exist(store):
    queries = set(re.findall(r"`hoplens sql (\w+)", TEXT))
    assert set() < queries <= all_queries().keys()
    columns = store.rows("SELECT table, name FROM system.columns WHERE database = 'hoplens'")
    views = set(re.findall(r"view\s+`(\w+)`", TEXT))
    assert set() < views <= {column["table"] for column in columns}
    others = set(re.findall(r"`(\w+)`", TEXT)) - views - {"switch"}
    assert others <= {column["name"] for column in columns}
