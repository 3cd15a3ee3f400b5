import ast

import pytest

from tests.support.needs import ROOT

MAY_IMPORT = {
    "schemas": {"hoplens_schemas"},
    "collectors": {"hoplens_collectors", "hoplens_schemas"},
    "sql": {"hoplens_sql", "hoplens_schemas"},
    "streams": {"hoplens_streams", "hoplens_sql", "hoplens_schemas"},
}


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.split(".")[0]


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_package_imports_only_those_below_it(folder):
    used = {
        name
        for file in (ROOT / folder).rglob("*.py")
        for name in imported(file)
        if name.startswith("hoplens")
    }
    assert used <= MAY_IMPORT[folder]
    assert f"hoplens_{folder}" in used
