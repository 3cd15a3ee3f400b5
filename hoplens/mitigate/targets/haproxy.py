"""Taking a server out of HAProxy's backends, through its runtime API."""

import csv
import socket

from hoplens.mitigate import policy
from hoplens.mitigate.targets.base import Hold, Job, Target, TargetError, needs_apply, needs_undo
from hoplens_schemas.site.values import join_endpoint

_MAX_BYTES = 16 << 20
# Bits of srv_admin_state.
_FORCED_MAINTENANCE, _FORCED_DRAIN = 0x01, 0x08


class Haproxy(Target):
    """HAProxy does not say who changed a server, so the journal has to."""

    repeatable = True

    def __init__(self, rule: policy.Haproxy) -> None:
        self._rule = rule

    def apply(self, job: Job) -> str:
        servers = self._servers(job)
        if needs_apply(_hold(servers, may_be_ours=job.action.in_doubt)):
            self._set(servers, "maint")
        return f"{', '.join(servers)} in maintenance"

    def undo(self, job: Job) -> str:
        servers = self._servers(job)
        # After a reload, or a call that was cut short, only some may still be out.
        out = {name: state for name, state in servers.items() if state & _FORCED_MAINTENANCE}
        if needs_undo(_hold(out or servers, may_be_ours=True), job):
            self._set(out, "ready")
        return f"{', '.join(servers)} ready"

    def hold(self, job: Job) -> Hold:
        return _hold(self._servers(job), may_be_ours=True)

    def _servers(self, job: Job) -> dict[str, int]:
        """The admin state of each backend/server that has the replica's address or name."""
        _version, *lines = self._ask("show servers state").splitlines() or [""]
        try:
            found = {
                f"{row['be_name']}/{row['srv_name']}": int(row["srv_admin_state"])
                for row in csv.DictReader((line.removeprefix("# ") for line in lines), delimiter=" ")
                if job.action.replica
                in (row["srv_name"], join_endpoint(row["srv_addr"], int(row["srv_port"])))
            }
        except (KeyError, TypeError, ValueError) as error:
            raise TargetError(f"{self._rule.socket} does not answer as HAProxy's stats socket") from error
        if not found:
            raise TargetError("HAProxy has no server of this address or name; see [replicas]", retry=False)
        return found

    def _set(self, servers: dict[str, int], state: str) -> None:
        command = "; ".join(f"set server {name} state {state}" for name in servers)
        if refusal := self._ask(command, writes=True).strip():
            raise TargetError(f"HAProxy answered: {refusal}", retry=False)

    def _ask(self, command: str, writes: bool = False) -> str:
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(self._rule.timeout_s)
                connection.connect(str(self._rule.socket))
                connection.sendall(f"{command}\n".encode())
                return connection.makefile("rb").read(_MAX_BYTES).decode(errors="replace")
        except OSError as error:
            raise TargetError(f"no answer from {self._rule.socket}: {error}", in_doubt=writes) from error


def _hold(servers: dict[str, int], may_be_ours: bool) -> Hold:
    states = [state & (_FORCED_MAINTENANCE | _FORCED_DRAIN) for state in servers.values()]
    if may_be_ours and set(states) == {_FORCED_MAINTENANCE}:
        return Hold.OURS
    return Hold.THEIRS if any(states) else Hold.FREE
