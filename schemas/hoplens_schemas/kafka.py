"""Reaching Kafka: the address, TLS and SASL, and making topics."""

import logging
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from confluent_kafka import KafkaError, KafkaException, TopicCollection
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from hoplens_schemas import topics
from hoplens_schemas.errors import InputError, UnreachableError
from hoplens_schemas.oauth import Tokens
from hoplens_schemas.secrets import file_named_by, secret
from hoplens_schemas.site.worker import Worker

_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER")
_BROKER = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+)(?::([0-9]{1,5}))?")
_REACH_S = 10
_ADMIN_S = 30

# librdkafka logs every failed attempt. Its callers say once what is wrong.
_QUIET = logging.getLogger("librdkafka")
_QUIET.disabled = True


@dataclass(frozen=True)
class Kafka:
    """A cluster, and how to log in to it."""

    address: str
    protocol: str = "PLAINTEXT"
    mechanism: str = "PLAIN"
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    tokens: Tokens | None = None

    @classmethod
    def at(cls, address: str) -> "Kafka":
        """The brokers in `address`, with the HOPLENS_KAFKA_* variables."""
        username, password = secret("HOPLENS_KAFKA_USERNAME"), secret("HOPLENS_KAFKA_PASSWORD")
        files = [file_named_by(f"HOPLENS_KAFKA_{name}_FILE") for name in ("CA", "CERT", "KEY")]
        tokens = Tokens.from_environment(username, password)
        implied = "SASL_SSL" if username or password or tokens else "SSL" if any(files) else "PLAINTEXT"
        protocol = _choice("HOPLENS_KAFKA_SECURITY_PROTOCOL", _PROTOCOLS, implied)
        mechanism = _choice("HOPLENS_KAFKA_SASL_MECHANISM", _MECHANISMS, "OAUTHBEARER" if tokens else "PLAIN")
        if mechanism != "OAUTHBEARER" or not protocol.startswith("SASL"):
            tokens = None
        elif tokens is None:
            raise InputError("OAUTHBEARER needs HOPLENS_KAFKA_TOKEN_FILE or HOPLENS_KAFKA_TOKEN_URL")
        if protocol.startswith("SASL") and not (tokens or (username and password)):
            raise InputError(f"{protocol} needs HOPLENS_KAFKA_USERNAME and HOPLENS_KAFKA_PASSWORD")
        ca_file, cert_file, key_file = files
        brokers = _brokers(address)
        return cls(brokers, protocol, mechanism, username, password, ca_file, cert_file, key_file, tokens)

    def settings(self) -> dict[str, Any]:
        """For any confluent-kafka client."""
        settings: dict[str, Any] = {
            "bootstrap.servers": self.address,
            "client.id": "hoplens",
            "security.protocol": self.protocol,
            "reconnect.backoff.max.ms": 1000,
            "socket.keepalive.enable": True,
            "socket.nagle.disable": True,
            "logger": _QUIET,
            "ssl.ca.location": self.ca_file,
            "ssl.certificate.location": self.cert_file,
            "ssl.key.location": self.key_file,
        }
        if self.tokens:
            settings |= {"sasl.mechanism": self.mechanism, "oauth_cb": self.tokens.for_librdkafka}
        elif self.protocol.startswith("SASL"):
            settings["sasl.mechanism"] = self.mechanism
            settings |= {"sasl.username": self.username, "sasl.password": self.password}
        return {name: value for name, value in settings.items() if value is not None}

    def reach(self, timeout_s: float = _REACH_S) -> AdminClient:
        """An admin client that has heard from a broker, or one message that says why none has."""
        errors: list[KafkaError] = []
        if self.tokens:
            self.tokens.current()
        try:
            admin = AdminClient(self.settings(), error_cb=errors.append)
        except KafkaException as error:
            raise InputError(f"Kafka at {self.address}: {error.args[0].str()}") from error
        deadline = time.monotonic() + timeout_s
        causes: list[KafkaError] = []
        while time.monotonic() < deadline:
            try:
                admin.describe_cluster(request_timeout=1).result()
                return admin
            except KafkaException:
                admin.poll(0)
            causes = [error for error in errors if error.code() != KafkaError._ALL_BROKERS_DOWN]
            for cause in causes:
                self._raise_if_refused(cause)
        detail = _plain(causes[-1]) if causes else "no answer"
        raise UnreachableError(
            f"cannot reach Kafka at {self.address} over {self.protocol}: {detail}. "
            "Check --kafka and HOPLENS_KAFKA_SECURITY_PROTOCOL"
        )

    def _raise_if_refused(self, error: KafkaError) -> None:
        if error.code() == KafkaError._AUTHENTICATION and self.tokens:
            raise InputError(
                f"Kafka at {self.address} refused the token from {self.tokens.origin}: {_plain(error)}"
            )
        if error.code() == KafkaError._AUTHENTICATION:
            raise InputError(
                f"Kafka at {self.address} refused the login of {self.username!r}: {_plain(error)}. "
                "Check HOPLENS_KAFKA_USERNAME, HOPLENS_KAFKA_PASSWORD and HOPLENS_KAFKA_SASL_MECHANISM"
            )
        if error.code() == KafkaError._SSL and "certificate" in error.str():
            raise InputError(
                f"Kafka at {self.address}: a TLS certificate was not accepted: {_plain(error)}. "
                "Check HOPLENS_KAFKA_CA_FILE, and that the broker's certificate names this address"
            )


def public_topics(settings: Worker) -> dict[str, int]:
    """The partitions that each public topic is made with."""
    single = dict.fromkeys((topics.DEAD_LETTERS, topics.INCIDENTS, topics.SLICE_REQUESTS), 1)
    return dict.fromkeys(topics.collector_topics(), settings.partitions) | single


def create_topics(admin: AdminClient, partitions: Mapping[str, int], settings: Worker) -> None:
    """Make those that are missing, and ask about no others. Several processes may do so at once."""
    try:
        brokers = admin.describe_cluster(request_timeout=_ADMIN_S).result().nodes
    except KafkaException as error:
        raise UnreachableError(f"Kafka does not list its brokers: {_plain(error.args[0])}") from error
    copies = settings.replication or min(3, len(brokers))
    config = {
        "cleanup.policy": "delete",
        "retention.ms": str(settings.retention_hours * 3_600_000),
        "min.insync.replicas": str(copies // 2 + 1 if copies > 2 else 1),
        # Workers order messages and judge collectors' clocks by this time.
        "message.timestamp.type": "LogAppendTime",
    }
    missing = [
        NewTopic(name, partitions[name], copies, config=config) for name in _missing(admin, partitions)
    ]
    for name, made in (admin.create_topics(missing, request_timeout=_ADMIN_S) if missing else {}).items():
        try:
            made.result()
        except KafkaException as error:
            if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                raise InputError(f"Kafka did not make the topic {name}: {_plain(error.args[0])}") from error


def _missing(admin: AdminClient, names: Iterable[str]) -> Iterator[str]:
    answers = admin.describe_topics(TopicCollection(list(names)), request_timeout=_ADMIN_S)
    for name, answer in answers.items():
        try:
            answer.result()
        except KafkaException as error:
            if (code := error.args[0].code()) == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                raise InputError(f"Kafka's ACLs give this account no right to the topic {name}") from error
            if code != KafkaError.UNKNOWN_TOPIC_OR_PART:
                raise UnreachableError(f"Kafka does not describe {name}: {_plain(error.args[0])}") from error
            yield name


def _plain(error: KafkaError) -> str:
    """librdkafka's text, without the broker's name before it and the connection's state after it."""
    return re.sub(r"^\S+/\w+: | \(after \d+ms.*$", "", error.str()).rstrip(".")


def _choice(variable: str, choices: tuple[str, ...], default: str) -> str:
    value = os.environ.get(variable, "").strip().upper() or default
    if value not in choices:
        raise InputError(f"{variable}: expected one of {', '.join(choices)}, got {value!r}")
    return value


def _brokers(address: str) -> str:
    brokers = []
    for text in address.split(","):
        parts = _BROKER.fullmatch(re.sub(r"(?i)^(kafka|plaintext)://", "", text.strip()))
        if parts is None or not 0 < int(parts[2] or 9092) < 65536:
            shown = text.rpartition("@")[2]
            raise InputError(f"--kafka: expected HOST:PORT, or several with commas between, got {shown!r}")
        brokers.append(f"{parts[1]}:{int(parts[2] or 9092)}")
    return ",".join(brokers)
