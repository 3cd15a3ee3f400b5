"""pyproject.toml names every package that is imported, and constraints.txt pins each within its range."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.needs import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PRODUCT = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
RUNTIME = PROJECT["project"]["dependencies"]
EXTRAS = [line for lines in PROJECT["project"]["optional-dependencies"].values() for line in lines]


def by_name(lines):
    return {canonicalize_name(wanted.name): wanted for wanted in map(Requirement, lines)}


def imported(folders):
    names = set()
    for file in (file for folder in folders for file in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                names.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.add(node.module.partition(".")[0])
    own = {folder.rpartition("/")[2] for folder in (*PRODUCT, "tests", "benchmarks", "deploy", "docs")}
    return names - own - sys.stdlib_module_names


def undeclared(folders, lines):
    providers, declared = packages_distributions(), by_name(lines).keys()
    return {
        name
        for name in imported(folders)
        if not declared & set(map(canonicalize_name, providers.get(name, [name])))
    }


def test_product_imports_only_what_it_declares():
    assert undeclared(PRODUCT, RUNTIME) == set()
    assert undeclared(PRODUCT, [line for line in RUNTIME if "pyarrow" not in line]) == {"pyarrow"}


def test_tests_and_tools_import_only_what_is_declared():
    assert undeclared(["tests", "deploy", "docs"], RUNTIME + EXTRAS) == set()


def test_each_dependency_has_a_lowest_version_and_a_pin_in_its_range():
    pins = by_name(line for line in (ROOT / "constraints.txt").read_text().splitlines() if line[0] != "#")
    for name, wanted in by_name(RUNTIME).items():
        (pin,) = pins[name].specifier
        assert pin.version in wanted.specifier, name
        assert {">=", "=="} & {bound.operator for bound in wanted.specifier}, name
