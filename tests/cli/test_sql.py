import csv
import io

import pytest
from typer.testing import CliRunner

from hoplens.cli import build_app
from hoplens_schemas.errors import InputError
from hoplens_sql.answers import has_rows
from hoplens_sql.library import all_queries
from hoplens_sql.store import Store

CELLS = """SELECT '=1+1', '@SUM(A1)', '-2+3', '"=x', 'a,"=b', '-5', -5, -1.5e-20, -inf, NULL"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("empty")


@pytest.fixture(scope="module")
def sql(folder):
    """Runs `hoplens sql` on an empty database."""
    with Store(folder):
        yield lambda *arguments, **options: CliRunner().invoke(
            build_app(), ["sql", "--db", str(folder), *arguments], catch_exceptions=False, **options
        )


def test_list_names_every_query(sql):
    assert [line.split()[0] for line in sql("--list").stdout.splitlines()[::2]] == list(all_queries())


def test_printed_query_has_its_values_and_runs_when_pasted(sql):
    printed = sql("gpu-faults", "--print", "-p", "node=o'brien", "-p", "until=2026-01-05T10:00+01:00").stdout
    assert "    'o\\'brien' AS _node,\n" in printed
    assert "'2026-01-05 09:00:00.000000'" in printed
    assert sql("-", "--format", "CSVWithNames", input=printed).stdout.startswith('"node","uuid"')


@pytest.mark.parametrize("name", all_queries())
def test_empty_database_is_not_taken_for_a_healthy_cluster(sql, name):
    done = sql(name)
    assert done.stdout == ""
    assert done.stderr.startswith(
        f"No rows. No {all_queries()[name].needs[0][0]} have ever been stored. They come"
    )


@pytest.mark.parametrize("output_format", ["PrettyCompact", "csv", "TSVWithNamesAndTypes", "JSON"])
def test_empty_answer_is_told_from_one_row_in_any_format(folder, output_format):
    with Store(folder) as store:
        statements = [f"SELECT * FROM numbers({count})" for count in (0, 1)]
        outputs = [b"".join(store.formatted(one, output_format)) for one in statements]
        # Only JSON may need the database again.
        again = store if output_format == "JSON" else None
        found = [
            has_rows(again, one, output_format, out) for one, out in zip(statements, outputs, strict=True)
        ]
    assert found == [False, True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gpu_fault"], "Did you mean gpu_faults?"),
        (["gpu_faults", "-p", "node"], "expected NAME=VALUE"),
        (["SELECT 1", "-p", "node=a"], "are for named queries"),
        (["SELECT nope FROM requests"], "Unknown expression identifier `nope`"),
        ([], "the query is empty"),
        (["SELECT 1", "--db", ""], "--db: expected a directory or a URL"),
    ],
)
def test_mistake_gets_one_message(sql, arguments, message):
    with pytest.raises(InputError, match=message):
        sql(*arguments)


def test_formulas_stay_text_and_numbers_stay_numbers(sql):
    def cells(*arguments, **dialect):
        return next(csv.reader(io.StringIO(sql(*arguments).stdout), **dialect))

    rest = ['a,"=b', "-5", "-5", "-1.5e-20", "-inf", "\\N"]
    marked = ["'=1+1", "'@SUM(A1)", "'-2+3"]
    assert cells(CELLS, "--format", "CSV") == cells(f"{CELLS} FORMAT CSV;") == [*marked, '"=x', *rest]
    assert cells(CELLS, "--format", "TSV", delimiter="\t") == [*marked, "'\"=x", *rest]
    assert cells(CELLS, "--format", "CSV", "--verbatim")[:3] == ["=1+1", "@SUM(A1)", "-2+3"]
    assert sql(CELLS, "--format", "JSONCompactEachRow").stdout.startswith('["=1+1", ')
