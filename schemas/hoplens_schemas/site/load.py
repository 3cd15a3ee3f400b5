"""Loading the site file and the flags that add to it."""

import difflib
import json
import re
import tomllib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from hoplens_schemas.errors import InputError
from hoplens_schemas.site.model import Site
from hoplens_schemas.site.values import Endpoint, parse_rate

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)

_MAX_FILE_BYTES = 16 << 20
_SHAPES = {
    "dict_type": "a table",
    "model_type": "a table",
    "tuple_type": "a list",
    "too_short": "a list with a value",
}


def load_site(
    config: Path | str | None = None,
    servers: Sequence[str] = (),
    storage: Sequence[str] = (),
    link_rate: str | None = None,
) -> Site:
    """The site that a file and the SITE flags describe together."""
    site = load_toml(Site, Path(config)) if config else Site()
    settings = dict(site)
    settings["servers"] += tuple(_flag("--server", Endpoint.parse, text) for text in servers)
    settings["storage_servers"] += tuple(_flag("--storage", Endpoint.parse, text) for text in storage)
    if link_rate is not None:
        settings["link_rate"] = _flag("--link-rate", parse_rate, link_rate)
    return _validate(Site, settings, "--server and --storage")


def load_toml(model: type[Model], path: Path) -> Model:
    """Read a TOML file into `model`, or say which key is wrong and what was expected."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise InputError(f"{path}: over {_MAX_FILE_BYTES >> 20} MiB, too large for a settings file")
        text = data.decode(json.detect_encoding(data), "replace")
        # Only a comment can do without a character.
        if re.search("(?m)^[^#\n]*\ufffd", text):
            raise InputError(f"{path}: not UTF-8 text; save it as UTF-8")
        return _validate(model, _with_dotted_names(model, tomllib.loads(text)), str(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from error


def _with_dotted_names(model: type[BaseModel], settings: dict[str, Any]) -> dict[str, Any]:
    """TOML reads [services.llama-3.1] as a table inside a table. Here it is one name."""
    joined = dict(settings)
    for key, field in model.model_fields.items():
        entry = _model_in(field.annotation)
        if entry and get_origin(field.annotation) is dict and isinstance(settings.get(key), dict):
            joined[key] = dict(pair for item in settings[key].items() for pair in _entries(entry, *item))
    return joined


def _entries(model: type[BaseModel], name: str, table: Any) -> Iterator[tuple[str, Any]]:
    keys = list(model.model_fields)
    inner = {
        key: value
        for key, value in (table.items() if isinstance(table, dict) else ())
        # A misspelt key is left to be reported as that.
        if isinstance(value, dict) and not difflib.get_close_matches(key, keys, 1, cutoff=0.8)
    }
    if not inner or len(inner) < len(table):
        yield name, {key: value for key, value in table.items() if key not in inner} if inner else table
    for key, value in inner.items():
        yield from _entries(model, f"{name}.{key}", value)


def _flag(name: str, parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise InputError(f"{name}: {error}") from error


def _validate(model: type[Model], settings: dict[str, Any], origin: str) -> Model:
    try:
        return model.model_validate(settings)
    except ValidationError as error:
        # A misspelt key also shows as a missing one, and the misspelling is the cause.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])[1:]
        place = f"{origin}: {key}" if key else origin
        raise InputError(f"{place}: {_explain(model, dict(first))}") from None


def _explain(model: type[BaseModel], problem: dict[str, Any]) -> str:
    kind = problem["type"]
    if kind == "extra_forbidden":
        known = _keys_at(model, problem["loc"][:-1])
        close = difflib.get_close_matches(str(problem["loc"][-1]).lower(), known, 1)
        return "unknown key; " + (
            f"did you mean {close[0]}?" if close else f"expected one of {', '.join(known)}"
        )
    if kind == "missing":
        return "this key is required"
    if kind == "value_error":
        return str(problem["ctx"]["error"])
    expected = _SHAPES.get(kind) or problem["msg"].removeprefix("Input should be ").split(", unable")[0]
    return f"expected {expected}, got {problem['input']!r:.80}"


def _keys_at(model: type[BaseModel], place: Sequence[int | str]) -> list[str]:
    for part in place:
        # A part that is no field is the name or index of an entry, whose model the last field gave.
        if isinstance(part, str) and part in model.model_fields:
            model = _model_in(model.model_fields[part].annotation) or model
    return list(model.model_fields)


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
