"""Calling compiled code from Python."""

import ctypes
import inspect
import threading
from collections.abc import Callable, Iterator
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from hoplens_schemas.jit import machine
from hoplens_schemas.jit.kernels import Kernel, digest_of_file, fingerprint, is_named_tuple, record_of
from hoplens_schemas.jit.store import stored

R = TypeVar("R")

_SCALARS: dict[Any, Any] = {int: ctypes.c_int64, float: ctypes.c_double, bool: ctypes.c_bool}
# LLVM is not safe to use from two threads.
_LOADING = threading.Lock()


def entry(function: Callable[..., R]) -> Callable[..., R]:
    """A kernel that Python calls, without the GIL. It returns an int, float or bool, or raises IndexError.

    Besides what a kernel's annotations name, it takes contiguous NumPy arrays. Its first call compiles it,
    unless the cache has it.
    """
    *parameters, result = inspect.get_annotations(function).values()

    @cache
    def loaded(kinds: tuple[Any, ...]) -> Any:
        with _LOADING:
            return ctypes.CFUNCTYPE(ctypes.c_int32)(_load(Kernel(function), kinds))

    def call(*arguments: Any) -> Any:
        pairs = list(zip(parameters, arguments, strict=True))
        code = loaded(tuple(_kind(*pair) for pair in pairs))
        # Numba's convention: places for the result and for an exception come first, and 0 means success.
        value, words = _SCALARS[result](), (word for pair in pairs for word in _flattened(*pair))
        if code(ctypes.byref(value), ctypes.byref(ctypes.c_void_p()), *words):
            raise IndexError(f"{function.__name__} reached out of bounds")
        return value.value

    return call


def _kind(annotation: Any, value: Any) -> Any:
    """The annotation, or for an array its dtype, dimensions and whether it may be written to."""
    if isinstance(value, np.ndarray):
        if not value.flags.c_contiguous:
            raise TypeError("compiled code takes only contiguous arrays")
        return value.dtype, value.ndim, value.flags.writeable
    record = record_of(annotation)
    if record is not None and record != value.dtype:
        raise TypeError(f"expected a record of {annotation.__name__}")
    return annotation


def _flattened(annotation: Any, value: Any) -> Iterator[Any]:
    if isinstance(value, np.ndarray):
        # Numba's array: two owners, which are not used, then the fields below.
        words = 0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides
        yield from map(ctypes.c_int64, words)
    elif is_named_tuple(annotation):
        yield from (
            _SCALARS[kind](item)
            for kind, item in zip(annotation.__annotations__.values(), value, strict=True)
        )
    elif annotation in _SCALARS:
        yield _SCALARS[annotation](value)
    else:
        yield ctypes.c_void_p(np.frombuffer(value, np.uint8).ctypes.data)


def _load(kernel: Kernel, kinds: tuple[Any, ...]) -> int:
    def build() -> bytes:
        from hoplens_schemas.jit.build import object_code

        return object_code(kernel, kinds)

    tools = [digest_of_file(file) for file in sorted(Path(__file__).parent.glob("*.py"))]
    name = fingerprint(kernel, kinds, *tools, version("numba"), *machine.identity())
    return machine.load(stored(f"{kernel.function.__name__.strip('_')}-{name}", build))
