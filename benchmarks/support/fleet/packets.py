"""A simulation's attempts as one tap's capture of TLS headers."""

from pathlib import Path

from benchmarks.support.fleet import rows
from benchmarks.support.fleet.traffic import Request
from hoplens.simulator import calls
from hoplens.simulator.pcap import write_captures

_WAY = calls.Path("edge", None, 0.0005, 0.00002, 0.00003, 1e9, 8948)
_MOST_CHUNKS = 40
"""Longer answers get fewer and larger gaps, which keeps the capture small."""


def write(attempts: list[Request], path: Path, until_s: float) -> None:
    """Each has a connection of its own. Refusals cannot be written."""
    written = []
    for number, own in enumerate(attempts):
        client, server = (f"10.2.0.{number % 40 + 1}", 10_000 + number), (rows.node(own.replica), 8000)
        connection, failed = (
            calls.Connection(client, server, True, [number, number]),
            own.outcome == "server_error",
        )
        call = calls.Call(
            connection, _WAY, "stream" if own.stream else "whole", own.start_s, 4 * own.prompt, True
        )
        call.received_s = call.sent_s + _WAY.transfer_s(call.request_bytes)
        upload_s, tokens = call.received_s - call.sent_s, min(own.tokens, _MOST_CHUNKS)
        if failed:
            call.status, call.first_s, call.last_s = 500, own.end_s + upload_s, own.end_s + upload_s
        elif own.first_s and own.last_s:
            last_s = own.first_s + (own.last_s - own.first_s) * (tokens - 1) / max(own.tokens - 1, 1)
            call.first_s = (own.first_s if own.stream else own.last_s) + upload_s
            call.last_s = max(last_s + upload_s, call.first_s)
        call.prompt_tokens, call.output_tokens, call.answer_bytes = own.prompt, tokens, 4 * own.tokens
        call.jitter_seed, call.closed_s, connection.last = number, own.end_s + upload_s + 0.5, call
        written.append(call)
    taps = {tap: path if tap == "edge" else path.with_suffix(f".{tap}") for tap in calls.TAPS}
    write_captures(written, taps, rows.EPOCH_NS, until_s, 128, {})
