"""Reading a message of `hoplens.incidents`."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

_FLOAT32_MAX = 3e38


class MalformedError(ValueError):
    """The message is not an incident of a format that this release knows."""


def _fits_64_bits(text: str) -> str:
    if int(text) >= 1 << 64:
        raise ValueError("over 64 bits")
    return str(int(text))


def _storable(time: datetime) -> datetime:
    if not 1970 <= time.year < 2200:
        raise ValueError("not between 1970 and 2200")
    return time


_Time = Annotated[AwareDatetime, AfterValidator(_storable)]
_Wait = Annotated[float, Field(ge=-_FLOAT32_MAX, le=_FLOAT32_MAX)]


class Incident(BaseModel):
    """The properties that decisions rest on. The others are kept, and passed on to targets."""

    model_config = ConfigDict(extra="allow", frozen=True, strict=True, allow_inf_nan=False)

    format: Literal[1]
    id: Annotated[str, Field(pattern=r"^[0-9]{1,20}$"), AfterValidator(_fits_64_bits)]
    start: _Time
    time: _Time
    revision: int = Field(ge=0)
    state: Literal["opened", "updated", "resolved"]
    resolution: str | None
    scope: str
    hop: str | None
    cause: str
    confidence: float = Field(ge=0, le=1)
    service: str | None
    node: str | None
    fleet_nodes: int = Field(ge=0, lt=1 << 32)
    summary: str
    evidence: list[str]
    next_step: str
    observed_wait_ms: _Wait | None
    baseline_wait_ms: _Wait | None
    affected_requests: int = Field(default=0, ge=0)
    nodes: list[str] = []
    replicas: list[str] = []
    model: str | None = None
    peers: list[str] = []
    peers_load: float | None = Field(default=None, ge=0)
    acknowledged_by: str | None = None
    silenced_until: _Time | None = None

    @classmethod
    def parse(cls, value: bytes | str) -> "Incident":
        try:
            return cls.model_validate_json(value)
        except ValidationError as error:
            first = error.errors()[0]
            raise MalformedError(": ".join([*map(str, first["loc"]), first["msg"]])) from None

    @property
    def open(self) -> bool:
        return self.state != "resolved"

    def age_s(self, now: float) -> float:
        """The time since its last change. The end of a silence is one."""
        changed = self.time.timestamp()
        if self.open and self.silenced_until:
            changed = max(changed, min(self.silenced_until.timestamp(), now))
        return now - changed

    def is_silenced(self, now: float) -> bool:
        return self.silenced_until is not None and now < self.silenced_until.timestamp()
