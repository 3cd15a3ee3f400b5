"""Following the data from the taps to the newest row, to say where it stops. Nothing is changed."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

from confluent_kafka import KafkaException

from hoplens.doctor.collectors import are_live, check_collectors, heard_collectors
from hoplens.doctor.findings import Finding, verdict
from hoplens.doctor.hardware import check_hardware
from hoplens.doctor.logs import Logs
from hoplens.doctor.taps import check_taps
from hoplens.doctor.topics import check_topics
from hoplens_schemas.errors import InputError
from hoplens_schemas.kafka import Kafka
from hoplens_schemas.site import Site

__all__ = ["Finding", "examine", "verdict"]


def examine(
    site: Site,
    taps: Mapping[str, str] | None = None,
    kafka: str | None = None,
    db: str | None = None,
    *,
    seconds: float = 5,
    root: Path = Path("/"),
    node: str | None = None,
) -> Iterator[Finding]:
    """The findings, in the order in which data flows."""
    pipeline = _Pipeline(site, Kafka.at(kafka) if kafka else None, db)
    yield from _guarded("taps", partial(check_taps, taps or {}, site, seconds))
    yield from _guarded("hardware", partial(check_hardware, root, node, site))
    yield from _guarded("topics", pipeline.topics)
    yield from _guarded("collectors", pipeline.collectors)
    yield from _guarded("workers", pipeline.workers)
    yield from _guarded("database", pipeline.database)


class _Pipeline:
    """The steps beyond this machine. Each uses what the one before it learned."""

    def __init__(self, site: Site, kafka: Kafka | None, db: str | None) -> None:
        self._site, self._kafka, self._db = site, kafka, db
        self._logs: Logs | None = None
        self._live = False

    def topics(self) -> Iterable[Finding]:
        if self._kafka is None:
            return [Finding("topics", "skip", "no Kafka is named", "Give --kafka, or set HOPLENS_KAFKA.")]
        self._logs = Logs(self._kafka)
        return check_topics(self._logs)

    def collectors(self) -> Iterable[Finding]:
        if self._logs is None:
            return [Finding("collectors", "skip", "it takes Kafka to see them")]
        heard = heard_collectors(self._logs)
        self._live = bool(are_live(heard, self._site))
        return check_collectors(heard, self._site)

    def workers(self) -> Iterable[Finding]:
        if self._logs is None:
            return [Finding("workers", "skip", "it takes Kafka to see them")]
        from hoplens.doctor.workers import check_workers

        return check_workers(self._logs, self._site)

    def database(self) -> Iterator[Finding]:
        if self._db is None:
            yield Finding("database", "skip", "no database is named", "Give --db, or set HOPLENS_DB.")
            return
        from clickhouse_connect.driver.exceptions import ClickHouseError

        from hoplens.doctor.database import check_database
        from hoplens_sql.connect import cause_of

        try:
            yield from check_database(self._db, self._site, live=self._live)
        except ClickHouseError as error:
            advice = "A worker makes the tables at its start. This account needs SELECT on hoplens.*."
            yield Finding("database", "fail", cause_of(error), advice)


def _guarded(step: str, check: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    try:
        yield from check()
    except InputError as error:
        yield Finding(step, "fail", str(error))
    except KafkaException as error:
        advice = "The account needs Read and Describe on hoplens.* and on the group hoplens."
        yield Finding(step, "skip", f"Kafka did not answer: {error.args[0].str()}", advice)
    except ModuleNotFoundError as error:
        yield Finding(step, "skip", f"this install lacks {error.name}", "Run it from a full install.")
