"""hoplens: where each inference request spent its time."""

from typing import TYPE_CHECKING, Any

from hoplens_schemas.errors import InputError

if TYPE_CHECKING:
    from hoplens.api import Analysis, analyze

__all__ = ["Analysis", "InputError", "analyze"]


def __getattr__(name: str) -> Any:
    # Imported late, so that `collect host` runs where Numba, pandas and chDB are absent.
    if name in __all__:
        from hoplens import api

        return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
