"""Options that the collectors and the worker share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Kafka = Annotated[
    str | None,
    Option("--kafka", envvar="HOPLENS_KAFKA", metavar="ADDR", help="Brokers, as HOST:PORT[,HOST:PORT]."),
]
Out = Annotated[Path | None, Option("--out", metavar="FILE", help="Write to this file instead of Kafka.")]
Listen = Annotated[
    str | None,
    Option(
        "--listen",
        envvar="HOPLENS_LISTEN",
        metavar="[HOST:]PORT",
        help="Where /healthz and /metrics are served. Default: on loopback, at a port that is logged.",
    ),
]
