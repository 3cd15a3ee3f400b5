"""`hoplens packets`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from hoplens.arguments import parse_id
from hoplens.cli import live_options, options
from hoplens.prose import counted, spelt_out
from hoplens_schemas.errors import InputError

_PCAPNG = b"\n\r\r\n"
_SIGNATURE_BYTES = 64


def packets(
    id_text: Annotated[
        str, typer.Argument(metavar="INCIDENT_ID|REQUEST_ID", help="An incident's or a request's id.")
    ],
    out: Annotated[
        str, typer.Option("--out", metavar="FILE", help="The pcapng to write, or - for standard output.")
    ],
    db: options.Db = options.DEFAULT_DB,
    tap: Annotated[
        str | None,
        typer.Option("--tap", metavar="NAME", help="Only this tap's, as TCP analysis in Wireshark needs."),
    ] = None,
    kafka: live_options.Kafka = None,
) -> None:
    """Write the packet headers of an incident or a request. With --kafka, live collectors are asked."""
    wanted = parse_id(id_text, "an incident or a request")
    if out != "-":
        _check_output(Path(out))

    from hoplens.packets.comments import comments_on
    from hoplens.packets.find import find_packets
    from hoplens.packets.pcapng import pcapng
    from hoplens_sql.store import Store, query_errors

    with query_errors(), Store(db, create=False) as store:
        title, slices = find_packets(store, wanted, kafka)
        comments = comments_on(store, slices)
    if tap is not None and tap not in slices:
        raise InputError(f"--tap: {title} has packets from {', '.join(slices)}, and none from {tap!r}")
    slices = {name: each for name, each in slices.items() if tap in (None, name)}
    data = pcapng(title, slices, comments)
    try:
        sys.stdout.buffer.write(data) if out == "-" else Path(out).write_bytes(data)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"{out}: {error.strerror}") from error
    for name, each in slices.items():
        note = f"; cut short: {each.cut_short}" if each.cut_short else ""
        print(spelt_out(f"Tap {name}: {counted(len(each.frames), 'packet')}{note}"), file=sys.stderr)


def _check_output(path: Path) -> None:
    """A slip of the shell's completion must not overwrite the capture that was analyzed."""
    try:
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file:
                head = file.read(_SIGNATURE_BYTES)
            if not (head.startswith(_PCAPNG) and b"hoplens" in head):
                raise InputError(
                    f"{path}: exists and was not written by this command, so it is not overwritten"
                )
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def register(app: typer.Typer) -> None:
    app.command()(packets)
