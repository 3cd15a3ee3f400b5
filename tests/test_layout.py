import ast

import pytest

from tests.support.needs import ROOT

MAY_IMPORT = {
    "schemas": {"hoplens_schemas"},
    "collectors": {"hoplens_collectors", "hoplens_schemas"},
    "sql": {"hoplens_sql", "hoplens_schemas"},
    "streams": {"hoplens_streams", "hoplens_sql", "hoplens_schemas"},
}


def imported(folder):
    """The packages of hoplens that the files in a folder name."""
    names = set()
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module:
                names.add(node.module)
    return {name for name in names if name.startswith(("hoplens", "tests", "benchmarks"))}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_package_imports_only_those_below_it(folder):
    used = {name.split(".")[0] for name in imported(folder)}
    assert used <= MAY_IMPORT[folder]
    assert f"hoplens_{folder}" in used


def test_simulator_imports_nothing_of_what_it_tests():
    others = {name for name in imported("hoplens/simulator") if not name.startswith("hoplens.simulator")}
    assert {name.split(".")[0] for name in others} == {"hoplens_schemas"}
