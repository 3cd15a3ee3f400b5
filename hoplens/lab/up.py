"""Starting the lab's processes in order, and keeping them running."""

import fcntl
import logging
import os
import sys
from contextlib import ExitStack
from pathlib import Path

from prometheus_client import Counter

from hoplens.lab.broker import Broker
from hoplens.lab.database import Database
from hoplens.lab.process import Child, write_private
from hoplens_collectors.service import Service
from hoplens_schemas.errors import InputError
from hoplens_schemas.kafka import Kafka, create_topics, public_topics
from hoplens_schemas.site import load_site
from hoplens_sql.store import Store

SITE_FILE = Path(__file__).with_name("site.toml")
_RESTART_S = 2
_RESTARTS = Counter("hoplens_lab_restarts", "Processes that ended and were started again", ["process"])

log = logging.getLogger(__name__)


def run_lab(folder: Path, config: Path | None, service: Service, *, services_only: bool) -> None:
    site = load_site(config)
    service.checks = [lambda: "starting"]
    with ExitStack() as running:
        running.callback(os.close, _lock(folder))
        env_file = folder / "lab.env"
        env_file.unlink(missing_ok=True)

        def start(child: Child) -> Child:
            child.start()
            running.callback(child.stop)
            return child

        database = Database(folder)
        start(database)
        broker = Broker(folder)
        start(broker)
        database.wait_ready()
        Store(database.url, retention_days=site.store.retention_days).close()
        broker.wait_ready()
        create_topics(Kafka(broker.address).reach(120), public_topics(site.worker), site.worker)
        env = {"HOPLENS_KAFKA": broker.address, "HOPLENS_DB": database.url}
        lasting: list[Child] = [database, broker]
        if not services_only:
            own = env | {"HOPLENS_SPOOL_DIR": str(folder / "spool")}
            hoplens = [sys.executable, "-P", "-m", "hoplens"]
            worker = [*hoplens, "worker", "--config", str(config or SITE_FILE)]
            lasting.append(start(Child("worker", folder, worker, own)))
            start(Child("replay", folder, [*hoplens, "lab", "replay"], own))
            # Under another site file, its rows would not be named as simulated.
            if config is None:
                lasting.append(start(Child("simulate", folder, [*hoplens, "lab", "simulate"], own)))
        write_private(env_file, "".join(f"{name}={value}\n" for name, value in env.items()))
        running.callback(env_file.unlink, missing_ok=True)
        service.checks = [lambda: next((f"{c.name} is down" for c in lasting if not c.running), None)]
        log.info("the lab is up, with its logs in %s. Ctrl-C stops it. In another shell:", folder)
        log.info("  set -a; . %s; hoplens sql 'SELECT count() FROM requests'", env_file)
        while not service.stop.wait(_RESTART_S):
            for child in lasting:
                if not child.running:
                    log.warning(
                        "%s ended (%s); starting it again. See %s", child.name, child.exit_code, child.log
                    )
                    _RESTARTS.labels(child.name).inc()
                    child.start()


def _lock(folder: Path) -> int:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(folder / "lab.lock", os.O_CREAT | os.O_WRONLY, 0o600)
    except OSError as error:
        cause = "not a directory" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"--dir {folder}: {cause}") from error
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise InputError(f"--dir {folder}: another lab is running there") from None
    return lock
