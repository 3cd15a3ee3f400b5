"""Calling compiled code from Python."""

import ctypes
import inspect
import threading
from collections.abc import Callable, Iterable
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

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
    flatteners = [_flattener(annotation) for annotation in parameters]
    arrays = [place for place, flatten in enumerate(flatteners) if flatten is _array_words]

    @cache
    def loaded(array_kinds: tuple[Any, ...]) -> Any:
        by_place = dict(zip(arrays, array_kinds, strict=True))
        kinds = tuple(by_place.get(place, annotation) for place, annotation in enumerate(parameters))
        with _LOADING:
            return ctypes.CFUNCTYPE(ctypes.c_int32)(_load(Kernel(function), kinds))

    def call(*arguments: Any) -> Any:
        # Numba's convention: places for the result and for an exception come first, and 0 means success.
        value = _SCALARS[result]()
        words = [ctypes.byref(value), ctypes.byref(ctypes.c_void_p())]
        for flatten, argument in zip(flatteners, arguments, strict=True):
            words += flatten(argument)
        if loaded(tuple([_kind(arguments[place]) for place in arrays]))(*words):
            raise IndexError(f"{function.__name__} reached out of bounds")
        return value.value

    return call


def _kind(array: NDArray[Any]) -> tuple[Any, ...]:
    return array.dtype, array.ndim, array.flags.writeable


def _flattener(annotation: Any) -> Callable[[Any], Iterable[Any]]:
    """What turns an argument into the machine words that compiled code takes."""
    if is_named_tuple(annotation):
        kinds = [_SCALARS[kind] for kind in annotation.__annotations__.values()]
        return lambda value: [kind(item) for kind, item in zip(kinds, value, strict=True)]
    if annotation in _SCALARS:
        return lambda value: [_SCALARS[annotation](value)]
    return _array_words if record_of(annotation) is None else partial(_record_words, annotation)


def _array_words(array: NDArray[Any]) -> Iterable[Any]:
    if not array.flags.c_contiguous:
        raise TypeError("compiled code takes only contiguous arrays")
    # Numba's array: two owners, which are not used, then the fields below.
    words = 0, 0, array.size, array.itemsize, array.ctypes.data, *array.shape, *array.strides
    return map(ctypes.c_int64, words)


def _record_words(struct: Any, record: Any) -> Iterable[Any]:
    if record.dtype != struct.dtype:
        raise TypeError(f"expected a record of {struct.__name__}")
    return [ctypes.c_void_p(np.frombuffer(record, np.uint8).ctypes.data)]


def _load(kernel: Kernel, kinds: tuple[Any, ...]) -> int:
    def build() -> bytes:
        from hoplens_schemas.jit.build import object_code

        return object_code(kernel, kinds)

    tools = [digest_of_file(file) for file in sorted(Path(__file__).parent.glob("*.py"))]
    name = fingerprint(kernel, kinds, *tools, version("numba"), *machine.identity())
    return machine.load(stored(f"{kernel.function.__name__.strip('_')}-{name}", build))
