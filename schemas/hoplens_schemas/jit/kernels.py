"""What compiled code may call, and a digest of all that a function's code depends on."""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True, eq=False)
class Kernel:
    function: Any
    inline: bool = False


@dataclass(frozen=True, eq=False)
class Primitive:
    """An operation written in LLVM's terms. `emit` takes Numba's context, builder, signature and arguments.

    Types are given as annotations, with Any for an argument of any type.
    """

    result: Any
    parameters: tuple[Any, ...]
    emit: Callable[..., Any]


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """A function that only compiled code calls.

    An annotation may be int, float, bool, None, a NamedTuple of those, or a class whose `dtype` is that of a
    record. With any other, the function is compiled for the types that each caller gives it.
    """
    return cast(Callable[P, R], Kernel(function))


def inlined(function: Callable[P, R]) -> Callable[P, R]:
    """A kernel whose code is put into each caller, however large it is."""
    return cast(Callable[P, R], Kernel(function, inline=True))


def record_of(annotation: Any) -> np.dtype[Any] | None:
    dtype = getattr(annotation, "dtype", None)
    return dtype if isinstance(dtype, np.dtype) else None


def is_named_tuple(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, tuple)


def fingerprint(*values: Any) -> str:
    """It changes with the code, types and constants of every kernel that the values lead to."""
    return hashlib.sha256(repr(_describe(values, {})).encode()).hexdigest()[:32]


def _describe(value: Any, seen: dict[int, int]) -> Any:
    """Plain values whose text is the same in every process."""
    if isinstance(value, Kernel | Primitive | type):
        if id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = len(seen)
    match value:
        case tuple():
            return [_describe(item, seen) for item in value]
        case Kernel(function, inline):
            named = tuple(_named_by(function))
            return inline, _describe((function.__code__, *function.__annotations__.values(), *named), seen)
        case CodeType():
            return value.co_code, value.co_names, _describe(value.co_consts, seen)
        case Primitive(result, parameters, emit):
            cells = (cell.cell_contents for cell in emit.__closure__ or ())
            source = digest_of_file(emit.__code__.co_filename)
            return source, emit.__qualname__, _describe((result, *parameters, *cells), seen)
        case type():
            members = inspect.get_annotations(value) if is_named_tuple(value) else None
            return value.__qualname__, members, _describe(record_of(value), seen)
        case np.dtype():
            return value.descr
        case np.ndarray():
            return value.dtype.descr, value.shape, value.tobytes()
    return getattr(value, "__qualname__", value)


def _named_by(function: Any) -> Iterator[Any]:
    """The globals that a function may read, directly or as `module.name`."""
    names = function.__code__.co_names
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        if inspect.ismodule(value):
            members = (vars(value).get(name) for name in names)
            yield from (member for member in members if not inspect.ismodule(member))
        else:
            yield value


@cache
def digest_of_file(path: str | Path) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()
