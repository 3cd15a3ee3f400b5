"""Apache Kafka in KRaft mode, on loopback."""

import fcntl
import logging
import os
import re
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from hoplens.lab.process import LOOPBACK, Server, ports
from hoplens_schemas.errors import InputError

KAFKA_VERSION = "4.1.0"
_LEAST_JAVA = 17
# Start-up time and memory matter more here than peak speed.
_JVM = ("-Xmx768m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Djava.net.preferIPv4Stack=true")
_LOGGING = ("-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-Dorg.slf4j.simpleLogger.showDateTime=true")
_POM = f"""<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>hoplens</groupId><artifactId>lab</artifactId><version>1</version><packaging>pom</packaging>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>{KAFKA_VERSION}</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
"""
_COPY = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"
_SETTINGS = {
    "node.id": "1",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "auto.create.topics.enable": "false",
    "offsets.topic.replication.factor": "1",
    "offsets.topic.num.partitions": "1",
    "transaction.state.log.replication.factor": "1",
    "transaction.state.log.min.isr": "1",
    "group.initial.rebalance.delay.ms": "0",
    "group.min.session.timeout.ms": "2000",
    "log.cleaner.dedupe.buffer.size": "16000000",
    "log.index.size.max.bytes": "1000000",
}

log = logging.getLogger(__name__)


class Broker(Server):
    """Keeps its data in FOLDER/kafka. It also listens on `secure_port` if `secure` has those settings.

    It is its own controller, unless it `joins` another. It then needs its own `node.id` in `overrides`.
    """

    def __init__(
        self,
        folder: Path,
        secure: Mapping[str, str] = {},
        format_args: Sequence[str] = (),
        *,
        joins: "Broker | None" = None,
        overrides: Mapping[str, str] = {},
    ) -> None:
        self.port, controller, self.secure_port = ports(folder / "kafka.ports", 3)
        self.address = f"{LOOPBACK}:{self.port}"
        self._controller: str = joins._controller if joins else f"{LOOPBACK}:{controller}"
        self._cluster: str = joins._cluster if joins else "A" + secrets.token_urlsafe(16)[1:]
        listeners = f"PLAINTEXT://{self.address}"
        if secure:
            listeners += f",SASL_SSL://{LOOPBACK}:{self.secure_port}"
        data = folder.resolve() / "kafka"
        if "," in str(data):
            raise InputError(f"{folder}: Kafka cannot keep data in a path with a comma in it")
        settings = _SETTINGS | {
            "process.roles": "broker" if joins else "broker,controller",
            "controller.quorum.voters": f"1@{self._controller}",
            "listeners": listeners if joins else f"{listeners},CONTROLLER://{self._controller}",
            "advertised.listeners": listeners,
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL",
            "log.dirs": str(data),
            **secure,
            **overrides,
        }
        properties = folder / "kafka.properties"
        properties.write_text("".join(f"{name}={_escape(value)}\n" for name, value in settings.items()))
        java = [_java(), *_JVM, *_LOGGING, "-cp", f"{_jars()}/*"]
        if not (data / "meta.properties").exists():
            tool = ["kafka.tools.StorageTool", "format", "-t", self._cluster, "-c", str(properties)]
            _run([*java, *tool, *format_args], f"Kafka could not format {data}")
        super().__init__("kafka", folder, [*java, "kafka.Kafka", str(properties)])


def _java() -> str:
    home = os.environ.get("JAVA_HOME")
    for java in filter(None, (home and shutil.which("java", path=f"{home}/bin"), shutil.which("java"))):
        answer = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
        if (version := re.search(r'version "(\d+)', answer)) and int(version[1]) >= _LEAST_JAVA:
            return java
    raise InputError(f"the lab needs Java {_LEAST_JAVA} or later, on PATH or in JAVA_HOME")


def _jars() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hoplens"
    jars = cache / f"kafka-{KAFKA_VERSION}"
    if jars.is_dir():
        return jars
    maven = shutil.which("mvn")
    if maven is None:
        raise InputError("the lab needs Maven (mvn) on PATH, to fetch Apache Kafka once")
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "kafka.lock").open("w") as lock, tempfile.TemporaryDirectory(dir=cache) as scratch:
        # Two runs of Maven at once may spoil each other's downloads.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not jars.is_dir():
            log.info("fetching Apache Kafka %s with Maven into %s", KAFKA_VERSION, jars)
            pom, fetched = Path(scratch, "pom.xml"), Path(scratch, "jars")
            pom.write_text(_POM)
            options = ["-B", "-q", "-f", str(pom), f"-DoutputDirectory={fetched}", "-DincludeScope=runtime"]
            _run([maven, *options, _COPY], "Maven could not fetch Apache Kafka")
            fetched.rename(jars)
    return jars


def _run(command: list[str], complaint: str) -> None:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = (done.stdout + done.stderr).strip().splitlines()
        raise InputError(f"{complaint}: {lines[0] if lines else f'exit code {done.returncode}'}")


def _escape(value: str) -> str:
    """A value as Java's properties files spell it."""
    units = memoryview(value.encode("utf-16")).cast("H")[1:]
    return "".join(chr(unit) if 32 <= unit < 127 and unit != 92 else f"\\u{unit:04x}" for unit in units)
