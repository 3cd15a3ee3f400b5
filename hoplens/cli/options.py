"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

DEFAULT_DB = "hoplens-data"

Db = Annotated[
    str, Option("--db", envvar="HOPLENS_DB", metavar="DB", help="A directory (embedded) or an http(s) URL.")
]
Config = Annotated[
    Path | None, Option("--config", envvar="HOPLENS_CONFIG", metavar="FILE", help="The site file (TOML).")
]
Servers = Annotated[
    list[str] | None,
    Option("--server", metavar="ADDR[:PORT]", help="An inference server. Default: every TCP server."),
]
StorageServers = Annotated[
    list[str] | None, Option("--storage", metavar="ADDR[:PORT]", help="A storage server.")
]
LinkRate = Annotated[
    str | None, Option("--link-rate", metavar="RATE", help="The rate of a switch port, such as 100Gbit.")
]
