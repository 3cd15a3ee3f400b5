"""Loops that Numba compiles to object code, which is kept on disk and called through ctypes.

Compiled code has bounds checks on, and cannot allocate. Numba is imported only to compile, and its own
cache, which is made of pickles, is not used.
"""

from hoplens_schemas.jit.entries import entry
from hoplens_schemas.jit.kernels import Primitive, inlined, kernel

__all__ = ["Primitive", "entry", "inlined", "kernel"]
