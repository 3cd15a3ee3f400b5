"""`hoplens mitigate`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from hoplens.cli import live_options, options
from hoplens_schemas.errors import InputError

if TYPE_CHECKING:
    from hoplens_sql.store import Store

log = logging.getLogger(__name__)


def mitigate(
    policy_file: Annotated[
        Path, Option("--policy", envvar="HOPLENS_POLICY", metavar="FILE", help="The policy file (TOML).")
    ],
    kafka: live_options.Kafka = None,
    db: options.Db = options.DEFAULT_DB,
    config: options.Config = None,
    listen: live_options.Listen = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Call no target, whatever the policy says.")] = False,
    check: Annotated[bool, Option("--check", help="Check the policy, list its rules and exit.")] = False,
    reset_breaker: Annotated[bool, Option("--reset-breaker", help="Reset the breaker and exit.")] = False,
    release: Annotated[
        int | None,
        Option("--release", metavar="INCIDENT", min=0, help="Have this incident's actions undone, and exit."),
    ] = None,
) -> None:
    """Act on incidents as a policy says, and undo it when they resolve. A dry run by default."""
    from hoplens.mitigate import orders
    from hoplens.mitigate.consumer import Mitigation
    from hoplens.mitigate.journal import Journal
    from hoplens.mitigate.policy import Policy
    from hoplens.mitigate.targets.build import build_targets
    from hoplens_collectors.service import run_service
    from hoplens_schemas.kafka import Kafka
    from hoplens_schemas.site.load import load_site, load_toml

    policy = load_toml(Policy, policy_file)
    if dry_run:
        policy = policy.model_copy(update={"dry_run": True})
    if not check and (reset_breaker or release is not None):
        with _database(db, create=False) as store:
            journal = Journal(store, policy.name, policy.dry_run)
            if release is not None:
                print(orders.release(journal, release))
            if reset_breaker:
                print(orders.reset_breaker(journal))
        return
    try:
        targets = build_targets(policy)
    except InputError as error:
        raise InputError(f"{policy_file}: {error}") from error
    mode = "a dry run; dry_run = false in the policy makes it act" if policy.dry_run else "live"
    summary = f"policy {policy.name} is {mode}. Rules: {', '.join(policy.rules)}"
    if check:
        print(summary)
        return
    if not kafka:
        raise InputError("give --kafka ADDR, or set HOPLENS_KAFKA")
    settings, cluster = load_site(config).worker, Kafka.at(kafka)
    with run_service("mitigate", listen) as service:
        service.checks = [lambda: "starting"]
        with _database(db, create=True) as store:
            running = Mitigation(policy, targets, cluster, store, settings)
            log.info("%s", summary)
            service.checks = [lambda: running.problem]
            running.run(service.stop)


@contextmanager
def _database(db: str, *, create: bool) -> Iterator["Store"]:
    from clickhouse_connect.driver.exceptions import ClickHouseError

    from hoplens_sql.connect import cause_of, shown
    from hoplens_sql.store import Store

    try:
        with Store(db, create=create) as store:
            yield store
    except ClickHouseError as error:
        raise InputError(f"cannot use the actions in {shown(db)}: {cause_of(error)}") from error


def register(app: typer.Typer) -> None:
    app.command()(mitigate)
