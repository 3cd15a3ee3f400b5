"""Compiles a kernel, with all that it calls, to object code. All use of Numba's internals is here."""

import copy
import ctypes
import dis
import inspect
import logging
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any

import numba
from llvmlite import binding as llvm
from numba import types
from numba.core import callconv, codegen, compiler, cpu
from numba.core.registry import CPUDispatcher, cpu_target
from numba.extending import intrinsic, typeof_impl

from hoplens_schemas.jit import machine
from hoplens_schemas.jit.kernels import Kernel, Primitive, is_named_tuple, record_of

log = logging.getLogger(__name__)

_OPTIONS = {
    "nopython": True,
    "boundscheck": True,
    "_nrt": False,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
    "no_rewrites": True,
}
_SCALARS = {int: types.int64, bool: types.boolean, float: types.float64, None: types.none}


def object_code(kernel: Kernel, kinds: tuple[Any, ...]) -> bytes:
    """`kinds` has an annotation for each argument, or an array's dtype, dimensions and writability."""
    _announce()
    result = _type_of(kernel.function.__annotations__["return"])
    dispatcher = _new_dispatcher(kernel)
    dispatcher.compile(result(*map(_type_of, kinds)))
    (compiled,) = dispatcher.overloads.values()
    module = compiled.library.linked()
    for value in (*module.functions, *module.global_variables):
        if value.name == compiled.fndesc.llvm_func_name:
            value.name = machine.SYMBOL
        elif not value.is_declaration:
            value.linkage = "internal"
    target = machine.target()
    # Only once callees are inlined and their statuses folded does LLVM see which checks repeat others.
    for level in (1, 3):
        passes = llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(speed_level=level))
        passes.getModulePassManager().run(module, passes)
    _check_imports(module)
    return bytes(target.emit_object(module))


@cache
def _announce() -> None:
    log.info("Compiling for this machine. This takes under a minute, and happens once.")


def _check_imports(module: Any) -> None:
    """LLVM ends the process over a symbol that it cannot find, and Numba's own are not there to find."""
    process = ctypes.CDLL(None)
    for value in (*module.functions, *module.global_variables):
        if value.is_declaration and not value.name.startswith("llvm.") and not hasattr(process, value.name):
            raise TypeError(f"compiled code may use only the C library, and this needs {value.name}")


def _type_of(kind: Any) -> Any:
    """None if it names no one type."""
    if isinstance(kind, tuple):
        dtype, dimensions, writable = kind
        return types.Array(numba.from_dtype(dtype), dimensions, "C", readonly=not writable)
    if is_named_tuple(kind):
        return types.BaseTuple.from_types([_SCALARS[k] for k in kind.__annotations__.values()], kind)
    record = record_of(kind)
    return _SCALARS.get(kind) if record is None else _record_type(kind)


@cache
def _record_type(kind: Any) -> Any:
    return numba.from_dtype(kind.dtype)


def _callees(function: Any) -> Iterator[Kernel]:
    """The kernels that a function names, directly or as `module.kernel`."""
    for load, following in pairwise(dis.get_instructions(function)):
        value = function.__globals__.get(load.argval) if load.opname == "LOAD_GLOBAL" else None
        if inspect.ismodule(value):
            value = vars(value).get(following.argval)
        if isinstance(value, Kernel):
            yield value


def _new_dispatcher(kernel: Kernel) -> Any:
    # Callees first, since compiling each inside its caller's compilation would exhaust Python's stack.
    for callee in _callees(kernel.function):
        _dispatcher(callee)
    options = _OPTIONS | {"forceinline": kernel.inline}
    return CPUDispatcher(kernel.function, targetoptions=options, pipeline_class=_Compiler)


@cache
def _dispatcher(kernel: Kernel) -> Any:
    """Annotations give it one signature. Numba would compile it again for each constant argument."""
    dispatcher = _new_dispatcher(kernel)
    *parameters, result = kinds = list(map(_type_of, inspect.get_annotations(kernel.function).values()))
    if None not in kinds:
        dispatcher.compile(result(*parameters))
        dispatcher.disable_compile()
    return dispatcher


@cache
def _intrinsic_type(primitive: Primitive) -> Any:
    def typed(typing: Any, *given: Any) -> Any:
        parameters = (_type_of(kind) or own for kind, own in zip(primitive.parameters, given, strict=True))
        return _type_of(primitive.result)(*parameters), primitive.emit

    # Numba matches arguments to the parameters' names.
    names = ["typing", *(f"argument{number}" for number in range(len(primitive.parameters)))]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    typed.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    function = intrinsic(typed)
    cpu_target.typing_context.refresh()
    return cpu_target.typing_context.resolve_value_type(function)


typeof_impl.register(Kernel, lambda kernel, context: types.Dispatcher(_dispatcher(kernel)))
typeof_impl.register(Primitive, lambda primitive, context: _intrinsic_type(primitive))


class _Bitcode(codegen.JITCodeLibrary):  # type: ignore[misc]
    """One kernel's code. All kernels are linked, optimised and assembled together, once.

    Numba would do that at every level of the call tree, which takes several times as long.
    """

    def add_llvm_module(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        self._final_module.link_in(module)

    def finalize(self) -> None:
        self._finalized = True

    def linked(self) -> Any:
        module, libraries = self._final_module.clone(), list(dict.fromkeys(self._linking_libraries))
        for library in libraries:
            if isinstance(library, _Bitcode):
                module.link_in(library._final_module, preserve=True)
                libraries += [it for it in dict.fromkeys(library._linking_libraries) if it not in libraries]
            else:
                module.link_in(library._get_module_for_linking(), preserve=True)
        return module

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    @property
    def codegen(self) -> Any:
        # Numba would store an environment in the assembled code, and there is none. Kernels use no objects.
        generator = copy.copy(self._codegen)
        generator.set_env = lambda name, environment: None
        return generator


class _BareErrors(callconv.CPUCallConv):  # type: ignore[misc]
    """An error is a status and nothing more. Numba would put a pickle of the exception into the code."""

    def set_static_user_exc(self, *arguments: Any, **options: Any) -> None:
        pass

    def return_status_propagate(self, builder: Any, status: Any) -> None:
        self._return_errcode_raw(builder, callconv.RETCODE_USEREXC)

    def call_function(
        self, builder: Any, callee: Any, result: Any, kinds: Any, arguments: Any, attrs: Any = None
    ) -> Any:
        """Numba would clear two stack slots for every call in a function, whether or not it is reached."""
        with builder.goto_entry_block():
            slot = builder.alloca(self.get_return_type(result).pointee)
        unused = self._get_excinfo_argument(builder.function)
        words = self._get_arg_packer(kinds).as_arguments(builder, arguments)
        code = builder.call(callee, [slot, unused, *words], attrs=attrs or ())
        status = self._get_return_status(builder, code, unused.type.pointee(None))
        return status, self.context.get_returned_value(builder, result, builder.load(slot))


class _Context(cpu.CPUContext):  # type: ignore[misc]
    @property
    def call_conv(self) -> Any:
        return _BareErrors(self)


class _Compiler(compiler.Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Any) -> Any:
        context = self.state.targetctx = self.state.targetctx.subtarget()
        context.__class__ = _Context
        self.state.library = _Bitcode(context.codegen(), function.__qualname__)
        return super().compile_extra(function)
