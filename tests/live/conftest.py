import subprocess

import pytest

from hoplens.lab.broker import Broker
from tests.support import needs
from tests.support.stack import Stack


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """Throwaway self-signed ones for 127.0.0.1: NAME.crt, NAME.key, and NAME.pem with both."""
    folder = tmp_path_factory.mktemp("certificates")
    for name in ("server", "client"):
        command = f"req -x509 -newkey rsa:2048 -nodes -days 2 -keyout {name}.key -out {name}.crt"
        command += f" -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(
            [needs.program("openssl"), *command.split()], cwd=folder, check=True, capture_output=True
        )
        both = (folder / f"{name}.key").read_text() + (folder / f"{name}.crt").read_text()
        (folder / f"{name}.pem").write_text(both)
    return folder


@pytest.fixture(scope="package")
def shared_stack(tmp_path_factory, certificates):
    needs.program("java")
    needs.program("mvn")
    folder = tmp_path_factory.mktemp("stack")
    secure = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": str(certificates / "server.pem"),
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": str(certificates / "client.crt"),
        "listener.name.sasl_ssl.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "SCRAM-SHA-512,OAUTHBEARER",
        # Kafka's own validator of unsigned tokens, which it ships for tests.
        "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": (
            "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required "
            'unsecuredLoginStringClaim_sub="broker";'
        ),
        "connections.max.reauth.ms": "3600000",
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:sre",
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": (
            "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        ),
    }
    account = ["--add-scram", "SCRAM-SHA-512=[name=sre,password=open-sesame]"]
    running = Stack(folder, Broker(folder, secure, account))
    yield running
    running.close()


@pytest.fixture
def stack(shared_stack, monkeypatch, tmp_path):
    """The real broker without topics, and the database without rows."""
    monkeypatch.setenv("HOPLENS_SPOOL_DIR", str(tmp_path / "spool"))
    shared_stack.reset()
    shared_stack.folder = tmp_path
    yield shared_stack
    for command in shared_stack.commands:
        print(f"--- {command.name}\n{command.output}")
    shared_stack.end_commands()
