"""Certificates are checked as kubectl checks them."""

import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from hoplens_collectors.http_client import request
from hoplens_schemas.site.telemetry import Server
from tests.support import needs
from tests.support.telemetry import saved


class Empty(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(204)
        self.end_headers()


def test_a_ca_without_key_identifiers_is_trusted_and_the_name_is_still_checked(tmp_path, monkeypatch):
    """Older EKS clusters have such a CA, which the strict checks of Python 3.13 refuse."""
    bare = "subjectKeyIdentifier=none\nauthorityKeyIdentifier=none\n"
    saved(
        tmp_path / "cnf", f"[ca]\nbasicConstraints=CA:TRUE\n{bare}[leaf]\nsubjectAltName=IP:127.0.0.1\n{bare}"
    )
    for name, signer in (("ca", ""), ("leaf", "-CA ca.pem -CAkey ca.key")):
        flags = (
            f"-newkey ed25519 -nodes -keyout {name}.key -out {name}.pem -subj /CN={name} -extensions {name}"
        )
        command = [needs.program("openssl"), *f"req -x509 -config cnf {flags} {signer}".split()]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    def strict(*, cafile, default=ssl.create_default_context):
        context = default(cafile=cafile)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", strict)
    own, ca = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), tmp_path / "ca.pem"
    own.load_cert_chain(tmp_path / "leaf.pem", tmp_path / "leaf.key")
    with HTTPServer(("127.0.0.1", 0), Empty) as server:
        server.socket = own.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            url = f"https://127.0.0.1:{server.server_port}"
            assert request(Server(url=url, ca_file=ca), 60) == b""
            for refused in (Server(url=url), Server(url=url.replace("127.0.0.1", "localhost"), ca_file=ca)):
                with pytest.raises(ConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
                    request(refused, 60)
            monkeypatch.setattr("hoplens_collectors.http_client.tls_context", lambda ca: strict(cafile=ca))
            with pytest.raises(ConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
                request(Server(url=url, ca_file=ca), 60)
        finally:
            server.shutdown()
