"""What every target can do."""

from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import NamedTuple

from hoplens.mitigate.incident import Incident
from hoplens.mitigate.journal import Action


class Job(NamedTuple):
    action: Action
    incident: Incident
    """Its newest revision."""

    @property
    def decided_on(self) -> Incident:
        """The revision that the action was started for. An undo must name what the action named."""
        return Incident.parse(self.action.incident) if self.action.incident else self.incident


class Hold(Enum):
    """Who keeps a node or replica out."""

    FREE = auto()
    OURS = auto()
    THEIRS = auto()
    """Someone else has taken it out, or has put it back after hoplens took it out."""


class TargetError(Exception):
    def __init__(
        self, message: str, *, retry: bool = True, in_doubt: bool = False, status: int | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retry = retry
        self.in_doubt = in_doubt
        """Whether the call may have taken effect all the same."""


class OverriddenError(Exception):
    """Going on would undo or take over a person's change."""


class Target(ABC):
    repeatable = False
    """Whether a call that may have got through can be made again without a second effect."""
    undoable = True

    @abstractmethod
    def apply(self, job: Job) -> str:
        """Do it, and say what was done."""

    @abstractmethod
    def undo(self, job: Job) -> str: ...

    def hold(self, job: Job) -> Hold | None:
        """None if the target cannot tell."""
        return None

    def refresh(self, job: Job) -> None:
        """Called now and then while the action stands."""
        return


def needs_apply(hold: Hold) -> bool:
    if hold is Hold.THEIRS:
        raise OverriddenError("someone else has changed it, so it is left as it is")
    return hold is Hold.FREE


def needs_undo(hold: Hold, job: Job) -> bool:
    if hold is Hold.THEIRS or (hold is Hold.FREE and not job.action.in_doubt):
        raise OverriddenError("someone else has changed it, so it is left as it is")
    return hold is Hold.OURS
