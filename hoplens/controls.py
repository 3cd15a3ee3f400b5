"""What a person says of an incident. It goes through Kafka, so workers replay it like other input."""

import getpass
import logging
import secrets
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from hoplens_collectors.publish.command import publish_command
from hoplens_schemas.clock import SECOND
from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Batch
from hoplens_schemas.records.controls import INCIDENT_CONTROLS
from hoplens_schemas.site import load_site
from hoplens_sql.store import Store, query_errors

MAX_SILENCE_DAYS = 30
MAX_TEXT = 1000
_DAY_S = 86_400


@dataclass(frozen=True)
class Control:
    action: str
    why: str
    who: str | None
    incident_id: int | None
    names: dict[str, str] = field(default_factory=dict)
    """What a silence covers, by the columns of `incident_controls`."""
    seconds: float | None = None

    def __post_init__(self) -> None:
        if self.action != "ack" and not self.why.strip():
            raise InputError("--why: give a reason, for whoever finds this later")
        for flag, text in ({"why": self.why, "by": self.who or ""} | self.names).items():
            if len(text) > MAX_TEXT or any("\ud800" <= character <= "\udfff" for character in text):
                raise InputError(f"--{flag}: expected at most {MAX_TEXT:,} characters of UTF-8")
        if (self.seconds or 0) > MAX_SILENCE_DAYS * _DAY_S:
            raise InputError(f"--for: a silence lasts at most {MAX_SILENCE_DAYS} days")

    def send(self, kafka: str | None, db: str | None, config: Path | None) -> str:
        """Returns what to tell the user."""
        if not kafka:
            raise InputError("this acts on running workers: give --kafka ADDR, or set HOPLENS_KAFKA")
        if db:
            with query_errors(), Store(db, create=False) as store:
                self.check(store)
        now_ns = time.time_ns()
        publish_command(self.batch(now_ns), kafka, load_site(config).worker)
        return self._told(now_ns)

    def check(self, store: Store) -> None:
        """A mistyped id or name would otherwise do nothing, and look as if it had."""
        if self.incident_id is not None:
            found = store.rows("SELECT state FROM incidents WHERE id = {id:UInt64}", {"id": self.incident_id})
            if not found:
                raise InputError(f"there is no incident {self.incident_id}")
            if found[0]["state"] == "resolved":
                raise InputError(f"incident {self.incident_id} is already resolved")
        for kind, name in self.names.items():
            if not store.rows(
                f"SELECT 1 FROM requests WHERE {kind} = {{name:String}} LIMIT 1", {"name": name}
            ):
                logging.getLogger(__name__).warning(
                    "no stored request has the %s %r; is it mistyped?", kind, name
                )

    def batch(self, now_ns: int) -> Batch:
        row = {
            "time": now_ns,
            "id": secrets.randbits(64),
            "action": self.action,
            "incident_id": self.incident_id,
        }
        row |= {"who": self.who or login_name(), "why": self.why.strip(), **self.names}
        if self.seconds is not None:
            row["until"] = now_ns + round(self.seconds * SECOND)
        return Batch(INCIDENT_CONTROLS, INCIDENT_CONTROLS.from_rows([row]))

    def _told(self, now_ns: int) -> str:
        about = ({} if self.incident_id is None else {"incident": self.incident_id}) | self.names
        subject = " and ".join(f"{kind} {name}" for kind, name in about.items())
        if self.action == "ack":
            return f"Sent: {subject} is acknowledged."
        if self.action == "accept":
            return f"Sent: {subject} is accepted as the new normal."
        if not self.seconds:
            return f"Sent: the silence on {subject} is over."
        until = datetime.fromtimestamp(now_ns / SECOND + self.seconds, UTC)
        return f"Sent: no paging or mitigation for {subject} until {until:%Y-%m-%d %H:%M} UTC."


def login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "a user without a name"
