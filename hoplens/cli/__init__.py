"""The command line. Each module here adds its commands in `register`.

They import what they need inside the command, so that `collect host` runs where Numba, pandas, Faust and
chDB are absent.
"""

import gc
import importlib
import logging
import os
import pkgutil
import sys
from importlib import metadata
from typing import Annotated

import typer

from hoplens_schemas.errors import InputError, full_disk

BAD_INPUT = 2
_OBJECTS_PER_COLLECTION = 20_000


def _print_version(asked: bool) -> None:
    if asked:
        print(f"hoplens {metadata.version('hoplens')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Where each inference request spent its time.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_options)
    collect = typer.Typer(help="Collect and publish telemetry.", no_args_is_help=True, rich_markup_mode=None)
    app.add_typer(collect, name="collect")
    for info in pkgutil.iter_modules(__path__):
        if register := getattr(importlib.import_module(f"{__name__}.{info.name}"), "register", None):
            register(collect if info.name.startswith("collect_") else app)
    return app


def main() -> None:
    # Both shorten start-up: imports make no garbage, and OpenBLAS's threads would spin on every core.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    logging.basicConfig(format="%(levelname)s: %(message)s", level=logging.WARNING)
    for package in ("hoplens", "hoplens_collectors", "hoplens_sql", "hoplens_streams"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        try:
            build_app()(prog_name="hoplens")
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # The reader has what it wanted.
        _drop_output()
    except Exception as error:
        full = full_disk(error)
        if not (full or isinstance(error, InputError)):
            raise
        print(f"hoplens: {full or error}", file=sys.stderr)
        _drop_output()
        sys.exit(BAD_INPUT)


def _drop_output() -> None:
    """Python would complain again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
