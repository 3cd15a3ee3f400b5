"""How the per-packet code is compiled."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import numba

P = ParamSpec("P")
R = TypeVar("R")


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function that only compiled code calls. It may not allocate."""
    return cast(Callable[P, R], numba.njit(boundscheck=True, _nrt=False, no_cpython_wrapper=True)(function))


def entry(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that Python calls, and cache its code on disk. It may not allocate."""
    return cast(
        Callable[..., Any], numba.njit(boundscheck=True, _nrt=False, nogil=True, cache=True)(function)
    )
