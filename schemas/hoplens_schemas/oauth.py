"""Bearer tokens for Kafka's OAUTHBEARER: from a file, or by OAuth 2's client credentials grant."""

import base64
import json
import logging
import os
import time
from dataclasses import dataclass, field
from urllib.parse import quote_plus, urlencode, urlsplit

from hoplens_schemas.errors import InputError, UnreachableError
from hoplens_schemas.secrets import secret

_LIFETIME_S = 300
"""Assumed for a token whose end is not told. It is fetched anew before that."""
_RETRY_S = 10
_TIMEOUT_S = 8

log = logging.getLogger(__name__)


@dataclass
class Tokens:
    """Gives all of a process's Kafka clients the same token."""

    url: str | None
    client_id: str = ""
    client_secret: str = field(default="", repr=False)
    _token: str = field(default="", repr=False)
    _fresh_until: float = 0

    @classmethod
    def from_environment(cls, client_id: str | None, client_secret: str | None) -> "Tokens | None":
        if not (url := os.environ.get("HOPLENS_KAFKA_TOKEN_URL", "").strip()):
            return cls(None) if secret("HOPLENS_KAFKA_TOKEN") else None
        if not url.startswith("https://") and urlsplit(url).hostname not in ("localhost", "127.0.0.1", "::1"):
            raise InputError("HOPLENS_KAFKA_TOKEN_URL must be an https:// URL, since it is sent the secret")
        if not (client_id and client_secret):
            raise InputError(
                "HOPLENS_KAFKA_TOKEN_URL needs the client's id and secret "
                "in HOPLENS_KAFKA_USERNAME and HOPLENS_KAFKA_PASSWORD"
            )
        return cls(url, client_id, client_secret)

    @property
    def origin(self) -> str:
        return "HOPLENS_KAFKA_TOKEN_URL" if self.url else "HOPLENS_KAFKA_TOKEN or its _FILE"

    def current(self) -> str:
        if self.url is None:
            # Whoever writes the file replaces the token in time.
            self._token, self._fresh_until = secret("HOPLENS_KAFKA_TOKEN") or "", time.time() + 2 * _RETRY_S
        elif time.time() >= self._fresh_until:
            self._token, lifetime_s = self._request(self.url)
            self._fresh_until = time.time() + lifetime_s / 2
        return self._token

    def for_librdkafka(self, _config: object) -> tuple[str, float]:
        """The token, and when to ask again. An exception here would end whichever call was polling."""
        try:
            self.current()
        except InputError as error:
            log.warning("%s. Retrying", error)
        return self._token or "none", max(self._fresh_until, time.time() + _RETRY_S)

    def _request(self, url: str) -> tuple[str, float]:
        import urllib3

        login = base64.b64encode(f"{quote_plus(self.client_id)}:{quote_plus(self.client_secret)}".encode())
        form = {"grant_type": "client_credentials", "scope": os.environ.get("HOPLENS_KAFKA_TOKEN_SCOPE")}
        headers = {
            "Authorization": f"Basic {login.decode()}",
            "Content-Type": "application/x-www-form-urlencoded",
        }
        body = urlencode({name: value for name, value in form.items() if value})
        try:
            reply = urllib3.request(
                "POST", url, body=body, headers=headers, timeout=_TIMEOUT_S, retries=False
            )
        except urllib3.exceptions.HTTPError as error:
            raise UnreachableError(f"{self.origin} does not answer: {error}") from error
        try:
            answer = json.loads(reply.data)
            return str(answer["access_token"]), float(answer.get("expires_in", _LIFETIME_S))
        except (ValueError, KeyError, TypeError) as error:
            raise (UnreachableError if reply.status >= 500 else InputError)(
                f"{self.origin} gave no token to {self.client_id!r}, and the status {reply.status}"
            ) from error
