"""This machine's processor as LLVM knows it, and putting object code into memory."""

import contextlib
from functools import cache
from typing import Any, Final

import llvmlite
from llvmlite import binding as llvm

SYMBOL: Final = "hoplens_entry"
"""The one function that a piece of object code exports."""

# Code lives as long as the engine that loaded it.
_engines: list[Any] = []


@cache
def identity() -> tuple[str, str, str, str]:
    """LLVM's binding, and the platform, the processor and its features."""
    features = ""
    with contextlib.suppress(RuntimeError):  # LLVM cannot tell on every platform.
        features = llvm.get_host_cpu_features().flatten()
    return llvmlite.__version__, llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def target() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    _, triple, cpu, features = identity()
    # As Numba chooses for code that is loaded into the process.
    relocation = "static" if triple.startswith("x86") else "pic" if triple.startswith("p") else "default"
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )


def load(code: bytes) -> int:
    """The address of the object code's function."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return int(engine.get_function_address(SYMBOL))
