"""All records. Each module here lists its own in `RECORDS`."""

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache

from hoplens_schemas.record import Record


@cache
def all_records() -> Mapping[str, Record]:
    """Every record by name."""
    modules = (importlib.import_module(f"{__name__}.{info.name}") for info in pkgutil.iter_modules(__path__))
    return {record.name: record for module in modules for record in getattr(module, "RECORDS", ())}
