"""The named queries.

Each file in `queries/` runs as it stands. Its opening comment is the question, how to read the answer, the
views that it `Needs:` and what an `Empty:` answer means. Each `VALUE AS _name` line of its WITH clause is a
parameter with its default. Giving a parameter replaces that value, so what is printed is what is run.
"""

import difflib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from importlib import resources
from typing import Literal

from hoplens_schemas.errors import InputError
from hoplens_sql.ddl import quote

Kind = Literal["time", "text", "integer", "number"]

_PARAMETER = re.compile(r"^    (?P<value>\S.*) AS _(?P<name>\w+),?(?: -- (?P<meaning>.*))?$", re.MULTILINE)
_NEWEST_OF_ALL = "least(_until, (SELECT time FROM hoplens.trailing_clock))"
"""What a span counts back from by default, so that a clock that runs ahead hides no other's rows."""
_AGO = re.compile(r"([0-9]{1,6})([smhd])")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
NAMES = ("service", "node", "replica", "model", "tenant")
_SHARED = {
    "until": "End of the range: `now`, or an ISO 8601 time (UTC if it has no zone). Default: the newest row",
    "since": "Start of the range: a time, or a span before `until` such as 15m, 6h or 2d. Default: 1h",
    **{name: f"Only this {name}; empty for all" for name in NAMES},
    "top": "The most rows to give",
}


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Kind
    default: str | int | float | None
    """None for a time, whose default depends on the data."""
    description: str

    def literal(self, value: object) -> str:
        """`value` as SQL."""
        if self.kind == "text":
            return quote(str(value))
        if self.kind == "time":
            return self._time(str(value).strip())
        # A parameter may be 0 only if that is its default: the others are divided by.
        least = "above 0" if self.default else "from 0"
        try:
            number = int(str(value)) if self.kind == "integer" else float(str(value))
        except ValueError:
            number = math.nan
        if not 0 <= number < (2**32 if self.default else 2**64) or (self.default and not number):
            wanted = "a whole number" if self.kind == "integer" else "a number"
            raise InputError(f"{self.name}: expected {wanted} {least}, got {value!r}")
        return repr(number)

    def _time(self, text: str) -> str:
        if self.name == "since" and (ago := _AGO.fullmatch(text)):
            return f"_until - INTERVAL {min(int(ago[1]) * _SECONDS[ago[2]], 2**31)} SECOND"
        if text == "now":
            return "now64(9, 'UTC')"
        try:
            time = datetime.fromisoformat(text)
            time = time.astimezone(UTC) if time.tzinfo else time
        except (ValueError, OverflowError):
            span = " or a span such as 15m" if self.name == "since" else ""
            raise InputError(
                f"{self.name}: expected a time such as 2026-01-05T09:30{span}, got {text!r}"
            ) from None
        if not 1970 <= time.year <= 2200:
            raise InputError(f"{self.name}: expected a time from 1970 to 2200, got {text!r}")
        return f"toDateTime64('{time:%Y-%m-%d %H:%M:%S.%f}', 9, 'UTC')"


@dataclass(frozen=True)
class Query:
    name: str
    question: str
    reading: str
    """How to read the answer."""
    needs: tuple[tuple[str, ...], ...]
    """The views that must hold rows: one of each group."""
    empty: str
    """What no rows mean, if those views do hold rows."""
    parameters: tuple[Parameter, ...]
    text: str

    def sql(self, values: Mapping[str, object] | None = None, **expressions: str) -> str:
        """The statement for any ClickHouse client. A value of None leaves the default.

        `expressions` give parameters as SQL, and are never a user's text.
        """
        literals = self._literals(values) | expressions

        def fill(line: re.Match[str]) -> str:
            return line[0].replace(line["value"], literals.get(line["name"], line["value"]), 1)

        return _PARAMETER.sub(fill, self.text)

    def range_clause(self, values: Mapping[str, object] | None = None) -> str:
        """A WITH clause that defines `_since` and `_until` as the query does."""
        filled = {line["name"]: line["value"] for line in _PARAMETER.finditer(self.text)}
        filled |= self._literals(values)
        return f"WITH {filled['until']} AS _until, {filled['since']} AS _since"

    def _literals(self, values: Mapping[str, object] | None) -> dict[str, str]:
        known = {parameter.name: parameter for parameter in self.parameters}
        given = {name: value for name, value in (values or {}).items() if value is not None}
        if unknown := given.keys() - known.keys():
            raise InputError(f"{self.name} has no parameter {min(unknown)!r}; it takes {', '.join(known)}")
        if "until" in given:
            given.setdefault("since", "1h")
        literals = {name: known[name].literal(value) for name, value in given.items()}
        if "since" in given and "until" not in given:
            literals["since"] = literals["since"].replace("_until", _NEWEST_OF_ALL)
        return literals


@cache
def all_queries() -> Mapping[str, Query]:
    files = sorted((resources.files("hoplens_sql") / "queries").iterdir(), key=lambda file: file.name)
    queries = (
        _parse(file.name[:-4], file.read_text("utf-8")) for file in files if file.name.endswith(".sql")
    )
    return {query.name: query for query in queries}


def named(name: str) -> Query:
    queries = all_queries()
    if query := queries.get(name.replace("-", "_")):
        return query
    hint = "".join(f"Did you mean {close}? " for close in difflib.get_close_matches(name, queries, 1))
    raise InputError(f"no query is called {name!r}. {hint}`hoplens sql --list` shows them all")


def _parse(name: str, text: str) -> Query:
    question, *notes = (line[3:] for line in text.partition("\nWITH\n")[0].splitlines())
    *reading, needs, empty = notes
    return Query(
        name,
        question,
        " ".join(reading).strip(),
        tuple(tuple(group.split(" or ")) for group in needs.removeprefix("Needs: ").split(", ")),
        empty.removeprefix("Empty: "),
        tuple(map(_parameter, _PARAMETER.finditer(text))),
        text,
    )


def _parameter(line: re.Match[str]) -> Parameter:
    name, value = line["name"], line["value"]
    description = line["meaning"] or _SHARED[name]
    if name in ("since", "until"):
        return Parameter(name, "time", None, description)
    if value.startswith("'"):
        return Parameter(name, "text", value[1:-1], description)
    if value.isdigit():
        return Parameter(name, "integer", int(value), description)
    return Parameter(name, "number", float(value), description)
