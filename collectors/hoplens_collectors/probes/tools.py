"""Running nvbandwidth and perftest, and reading what they print."""

import json
import os
import re
import socket
import subprocess
import time
from collections.abc import Sequence

TIMEOUT_S = 300
_CONNECT_TRIES = 50
_COLUMN = re.compile(r"#\w+|(?:BW \w+|[\d.]+% \w+|\w+)\[[^]]+\]")

Matrix = list[list[float | None]]


class ToolError(Exception):
    pass


def nvbandwidth(cases: Sequence[str], uuids: Sequence[str], numa_node: int | None) -> dict[str, Matrix]:
    """Each case's matrix, with the GPUs in the order given. Bandwidths are in GB/s, and latencies in ns."""
    command = ["nvbandwidth", "--json", "--testcase", *cases]
    if numa_node is not None:
        # By itself it moves to the NUMA node nearest each GPU.
        bind = ["numactl", f"--cpunodebind={numa_node}", f"--membind={numa_node}"]
        command = [*bind, *command, "--disableAffinity"]
    text = _output(command, {"CUDA_VISIBLE_DEVICES": ",".join(uuids)})
    try:
        found = json.JSONDecoder().raw_decode(text, text.index("{"))[0]["nvbandwidth"]
        if "error" in found:
            raise ToolError(f"nvbandwidth: {found['error']}")
        # A case is waived where the GPUs cannot do it, and has no matrix then.
        return {
            case["name"]: [[None if cell == "N/A" else float(cell) for cell in row] for row in matrix]
            for case in found["testcases"]
            if (matrix := case.get("bandwidth_matrix"))
        }
    except (ValueError, LookupError, TypeError) as error:
        raise ToolError("nvbandwidth did not print its JSON") from error


def loopback(program: str, device: str, port: int, column: str) -> float:
    """One column of a perftest program's result, with its server and its client on one RDMA port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        command = [program, "-d", device, "-i", str(port), "-p", str(free.getsockname()[1]), "-F"]
    command += ["--report_gbits"] * program.endswith("_bw")
    try:
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    except OSError as error:
        raise ToolError(f"cannot run {program}: {error.strerror}") from error
    with server:
        try:
            return table_value(_client_output([*command, "127.0.0.1"], server), column)
        finally:
            server.kill()


def table_value(text: str, column: str) -> float:
    """Warnings may stand between the headings and their one row."""
    _, found, rest = text.partition("#bytes")
    headings, *lines = (found + rest).splitlines() or [""]
    names = _COLUMN.findall(headings)
    for cells in map(str.split, lines):
        if (
            column in names
            and len(cells) == len(names)
            and all(re.fullmatch(r"\d+(\.\d+)?", c) for c in cells)
        ):
            return float(cells[names.index(column)])
    raise ToolError(f"perftest printed no {column}")


def _client_output(command: Sequence[str], server: "subprocess.Popen[bytes]") -> str:
    """The server opens its device before it listens, which takes a moment."""
    for _ in range(_CONNECT_TRIES):
        try:
            return _output(command)
        except ToolError as error:
            if server.poll() is not None or "connect" not in str(error):
                raise
            time.sleep(0.1)
    return _output(command)


def _output(command: Sequence[str], variables: dict[str, str] | None = None) -> str:
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            errors="replace",
            timeout=TIMEOUT_S,
            env=os.environ | (variables or {}),
        )
    except subprocess.TimeoutExpired:
        raise ToolError(f"{command[0]} took over {TIMEOUT_S} s") from None
    except OSError as error:
        raise ToolError(f"cannot run {command[0]}: {error.strerror}") from error
    if done.returncode:
        raise ToolError(
            f"{command[0]} exited {done.returncode}: {' '.join((done.stderr or done.stdout).split())[-300:]}"
        )
    return done.stdout
