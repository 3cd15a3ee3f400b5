"""The site file's settings for baselines and incidents."""

from typing import Annotated

from pydantic import AfterValidator, Field

from hoplens_schemas.site.values import Names, Section


def _ids(texts: tuple[str, ...]) -> tuple[str, ...]:
    for text in texts:
        if not (text.isascii() and text.strip().isdigit()):
            raise ValueError(f'expected the id of an incident, such as "4611686018427387904", got {text!r}')
    return tuple(str(int(text)) for text in texts)


class Detect(Section):
    """When something is an incident."""

    false_alarms_per_day: float = Field(default=0.5, ge=1e-6, le=1000)
    """The one sensitivity: how often the test may fire on healthy traffic, for each service, each group of
    peers and each node. A tenth of it costs about a sixth more time to find a fault."""
    accept: Annotated[Names, AfterValidator(_ids)] = ()
    """Ids of open incidents that are the new normal. They are resolved, and their baselines learned anew."""
    accept_after_minutes: float | None = Field(default=None, ge=1, le=1e6)
    """Accept any change of latency or load that lasts this long. Unset, only a person accepts one."""
    no_data_minutes: float = Field(default=30, ge=2, le=1e6)
    """An incident whose evidence has had no sample for this long is resolved as no_data."""
    least_wait_share: float = Field(default=0.04, ge=0, le=10)
    """A hop is slow only if it adds at least this share of the service's usual wait."""
    burn_rate: float = Field(default=6, ge=1)
    """The burn rate, over both 5 minutes and an hour, that opens an incident."""
    warning_minutes: float = Field(default=30, ge=0, le=1440)
    """Warn when a trend would break an objective within this time. 0 turns the warning off."""
    budget_days: int = Field(default=30, ge=1, le=366)
    """The days over which an objective's budget is counted."""
    max_series: int = Field(default=200_000, ge=100, le=10**7)
    """The most baselines (2 KB each) and series of a partition, and the most nodes and replicas."""
