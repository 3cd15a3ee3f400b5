"""hoplens: where each inference request spent its time."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hoplens_schemas.errors import InputError

if TYPE_CHECKING:
    from hoplens.api import Analysis, analyze
    from hoplens.report import write_report

__all__ = ["Analysis", "InputError", "analyze", "write_report"]


def __getattr__(name: str) -> Any:
    # Imported late, so that `collect host` runs where Numba, pandas and chDB are absent.
    if name in __all__:
        return getattr(import_module("hoplens.report" if name == "write_report" else "hoplens.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
