"""`@kernel` and `@entry`: Numba functions whose types come from their annotations.

Both have bounds checks on, and cannot allocate.
"""

import copy
import dis
import inspect
import logging
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any, ParamSpec, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.core import codegen, compiler
from numba.core.registry import CPUDispatcher

from hoplens_collectors.packets.jit.cache import EngineCache, cache_directory
from hoplens_collectors.packets.jit.octets import BYTES_TYPE, Bytes
from hoplens_collectors.packets.jit.structs import dtype_of

log = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")

_OPTIONS = {
    "nopython": True,
    "boundscheck": True,
    "_nrt": False,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}
_SCALARS = {int: types.int64, bool: types.boolean, float: types.float64, None: types.none, Bytes: BYTES_TYPE}


def kernel(function: Callable[P, R]) -> Callable[P, R]:
    """A function that only compiled code calls."""
    options = _OPTIONS | {"no_cpython_wrapper": True, "no_rewrites": True}
    return cast(
        Callable[P, R], CPUDispatcher(function, targetoptions=options, pipeline_class=_KernelCompiler)
    )


def entry(function: Callable[P, R]) -> Callable[..., R]:
    """A function that Python calls. It is compiled at its first call, or loaded from the cache."""

    @cache
    def compiled() -> Any:
        dispatcher = CPUDispatcher(
            function, targetoptions=_OPTIONS | {"nogil": True}, pipeline_class=_EntryCompiler
        )
        if cache_directory() is not None:
            dispatcher._cache = EngineCache(function)
        dispatcher.compile(_signature(function))
        dispatcher.disable_compile()
        return dispatcher

    def call(*arguments: Any) -> R:
        return cast(R, compiled()(*arguments))

    return call


def _signature(function: Callable[..., Any]) -> Any:
    def numba_type(annotation: Any) -> Any:
        return (
            _SCALARS[annotation]
            if annotation in _SCALARS
            else numba.from_dtype(np.dtype(dtype_of(annotation)))
        )

    signature = inspect.signature(function, eval_str=True)
    arguments = (numba_type(parameter.annotation) for parameter in signature.parameters.values())
    return numba_type(signature.return_annotation)(*arguments)


@cache
def _announce() -> None:
    log.info("Compiling the packet engine. This takes under a minute, and happens once.")


def _callees(function: Any) -> Iterator[Any]:
    """The kernels that a function names, directly or as `module.kernel`."""
    for load, following in pairwise(dis.get_instructions(function)):
        value = function.__globals__.get(load.argval) if load.opname == "LOAD_GLOBAL" else None
        if inspect.ismodule(value):
            value = vars(value).get(following.argval)
        if isinstance(value, CPUDispatcher):
            yield value


def _compile_callees(function: Any) -> None:
    """Give each kernel its one signature. Numba would compile it again for each constant argument."""
    for callee in _callees(function):
        if not callee.overloads:
            _compile_callees(callee.py_func)
            callee.compile(_signature(callee.py_func))
            callee.disable_compile()


class _EntryCompiler(compiler.Compiler):  # type: ignore[misc]
    """Runs only if the cache has nothing."""

    def compile_extra(self, function: Any) -> Any:
        _announce()
        _compile_callees(function)
        return super().compile_extra(function)


class _Bitcode(codegen.JITCodeLibrary):  # type: ignore[misc]
    """A kernel's code, neither optimised nor assembled, since its entry does both for all kernels at once.

    Numba would do it at every level of the call tree, which takes several times as long.
    """

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    @property
    def codegen(self) -> Any:
        # Numba would store an environment in the assembled code, and there is none. Kernels use no objects.
        generator = copy.copy(self._codegen)
        generator.set_env = lambda name, environment: None
        return generator


class _KernelCompiler(compiler.Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _Bitcode(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)
