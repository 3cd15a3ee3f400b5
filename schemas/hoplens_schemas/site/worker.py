"""The site file's settings for Kafka and the workers."""

from pydantic import Field

from hoplens_schemas.site.values import Section


class Worker(Section):
    """How the workers run, and how missing Kafka topics are made. Topics that exist are left as they are."""

    partitions: int = Field(default=4, ge=1, le=64)
    """Partitions of each topic, and so the most workers that share one stage."""
    replication: int | None = Field(default=None, ge=1, le=16)
    """Copies of each partition. Defaults to 3, or to the number of brokers if there are fewer."""
    retention_hours: int = Field(default=72, ge=1, le=87_600)
    """How long Kafka keeps a message. It must outlast any outage of the workers or the database."""
    idle_s: float = Field(default=30, ge=1, le=86_400)
    """How long results wait for a silent collector, or for a recording's missing tap."""
    clock_tolerance_s: float = Field(default=120, ge=30, le=86_400)
    """A collector whose clock is further than this from Kafka's is kept apart from the others."""
    max_held_rows: int = Field(default=2_000_000, ge=1)
    """Rows that may pile up while results wait for a collector. Past it they stop waiting."""
    step_s: float = Field(default=2, ge=0.1, le=10)
    """Time between steps, and so how long a row may wait to be read. Shorter ones take more CPU time."""
    step_mb: int = Field(default=96, ge=1, le=10_000)
    """How much of a backlog is routed in one step. Less takes less memory and more CPU time."""
    checkpoint_s: float = Field(default=5, ge=0.1, le=3600)
    """Time between checkpoints, and so the work that is done again after a crash. Large state waits more."""
    takeover_s: float = Field(default=10, ge=2, le=300)
    """How long a worker may be silent before others take its partitions. Brokers ask for 6 or more."""
