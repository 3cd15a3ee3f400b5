"""docs/reference/limits.md gives the values that the code has."""

import importlib
import re
from functools import reduce

from hoplens_schemas.site import Site
from tests.support.needs import ROOT

UNITS = {"": 1, "bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


def rows():
    lines = (ROOT / "docs/reference/limits.md").read_text().splitlines()
    table = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("| "))
    return [cells for cells in table if cells[0] != "Limit"]


def in_code(name):
    if name.startswith("hoplens"):
        module, _, constant = name.rpartition(".")
        return getattr(importlib.import_module(module), constant)
    return reduce(getattr, name.split("."), Site())


def on_page(text):
    number, unit = re.fullmatch(r"([\d,]+) ?(\w*)", text).groups()
    return int(number.replace(",", "")) * UNITS[unit]


def test_each_value_is_the_codes():
    stated = {name.strip("`"): on_page(value) for _, value, _, _, name in rows()}
    assert len(stated) > 60
    assert stated == {name: in_code(name) for name in stated}
