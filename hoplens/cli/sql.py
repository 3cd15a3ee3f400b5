"""`hoplens sql`."""

import re
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from hoplens.cli import options
from hoplens_schemas.errors import InputError

if TYPE_CHECKING:
    from hoplens_sql.library import Query
    from hoplens_sql.store import Store

# No statement but these is a single word.
_NAME = re.compile(r"(?!(?i:commit|rollback)$)[A-Za-z][\w-]*")


def sql(
    query: Annotated[
        str | None,
        typer.Argument(help="A query's name, one ClickHouse statement, or - to read it from standard input."),
    ] = None,
    db: options.Db = options.DEFAULT_DB,
    output_format: Annotated[
        str,
        typer.Option("--format", metavar="CLICKHOUSE_FORMAT", help="Such as CSVWithNames or JSONEachRow."),
    ] = "PrettyCompact",
    parameters: Annotated[
        list[str] | None,
        typer.Option("--param", "-p", metavar="NAME=VALUE", help="A parameter of a named query."),
    ] = None,
    list_queries: Annotated[bool, typer.Option("--list", help="List the named queries.")] = False,
    print_query: Annotated[
        bool, typer.Option("--print", help="Print a named query for any ClickHouse client; do not run it.")
    ] = False,
    verbatim: Annotated[
        bool,
        typer.Option("--verbatim", help="In CSV and TSV, put no ' before text that is like a formula."),
    ] = False,
) -> None:
    """Run a named query, or your own, on the database."""
    from hoplens_sql import library

    if list_queries:
        for each in library.all_queries().values():
            print(f"{each.name:22}{each.question}\n{'':22}  {' '.join(p.name for p in each.parameters)}")
        return
    text = (sys.stdin.read() if query == "-" else query or "").strip()
    if not text:
        raise InputError("the query is empty. Give a statement, or a name from `hoplens sql --list`")
    named = library.named(text) if _NAME.fullmatch(text) else None
    if not named and (parameters or print_query):
        raise InputError("--param and --print are for named queries; `hoplens sql --list` shows them")
    values = _values(parameters or [])
    statement = named.sql(values) if named else text
    if print_query:
        print(statement.rstrip() + ";")
        return

    from hoplens_sql.store import Store

    with Store(db, create=False) as store:
        if named:
            _answer(store, named, values, output_format, verbatim)
        else:
            _write(store, statement, output_format, verbatim)


def _values(pairs: list[str]) -> dict[str, str]:
    values = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise InputError(f"--param: expected NAME=VALUE, such as since=15m, got {pair!r}")
        if name in values:
            raise InputError(f"--param: {name} is given twice")
        values[name] = value
    return values


def _answer(
    store: "Store", query: "Query", values: dict[str, str], output_format: str, verbatim: bool
) -> None:
    """The rows go to standard output, and the range and any note to standard error."""
    from hoplens_sql.answers import has_rows, note_on, span, time_range

    since, until = time_range(store, query, values)
    statement = query.sql(values)
    found = has_rows(store, statement, output_format, _write(store, statement, output_format, verbatim))
    if until.timestamp() > 0:
        print(f"Range: {span(since, until)}.", file=sys.stderr)
    if note := note_on(store, query, values, empty=not found):
        print(note if found else f"No rows. {note}", file=sys.stderr)


def _write(store: "Store", statement: str, output_format: str, verbatim: bool) -> bytes:
    from hoplens_sql.spreadsheet import defused
    from hoplens_sql.store import own_format

    output, marked = b"".join(store.formatted(statement, output_format)), 0
    if not verbatim:
        output, marked = defused(output, own_format(statement) or output_format)
    sys.stdout.buffer.write(output)
    sys.stdout.flush()
    if marked:
        print(f"Cells like a formula, marked as text with ': {marked}. See --verbatim.", file=sys.stderr)
    return output


def register(app: typer.Typer) -> None:
    app.command()(sql)
