"""Classes of annotations that stand for NumPy record types, which compiled code gets as one pointer.

`int` is 64 bits. Every integer is signed, since Numba turns a mix of signed and unsigned ones into floats.
"""

import inspect
from typing import Annotated, Any, ClassVar, Final, get_args, get_origin

import numpy as np

Int8 = Annotated[int, np.int8]
Int32 = Annotated[int, np.int32]

LINE_BYTES: Final = 64

_SCALARS: dict[Any, type[np.generic]] = {int: np.int64, float: np.float64, bool: np.bool_}


class Struct:
    """A subclass starts with its parents' fields. An array is `Annotated[list[T], N]`."""

    dtype: ClassVar[np.dtype[Any]]

    def __init_subclass__(cls, *, whole_lines: bool = False) -> None:
        """With `whole_lines` it is padded, so that each row of a table begins a cache line."""
        parents = reversed(cls.__mro__[: cls.__mro__.index(Struct)])
        fields = [item for parent in parents for item in inspect.get_annotations(parent).items()]
        cls.dtype = np.dtype([(name, _dtype_of(kind)) for name, kind in fields], align=True)
        if whole_lines:
            size = cls.dtype.itemsize + -cls.dtype.itemsize % LINE_BYTES
            formats = [_dtype_of(kind) for _, kind in fields]
            cls.dtype = np.dtype(
                {"names": list(dict(fields)), "formats": formats, "itemsize": size}, align=True
            )


def _dtype_of(annotation: Any) -> np.dtype[Any]:
    if get_origin(annotation) is Annotated:
        kind, detail = get_args(annotation)
        dtype: np.dtype[Any] = np.dtype(
            (_dtype_of(get_args(kind)[0]), (detail,)) if get_origin(kind) is list else detail
        )
        return dtype
    return np.dtype(_SCALARS.get(annotation) or annotation.dtype)
