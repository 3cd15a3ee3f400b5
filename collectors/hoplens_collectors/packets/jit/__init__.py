"""What the per-packet code is written in: compiled functions, structs, tables and checked byte views.

All use of Numba's internals is in this package.
"""
