"""Listing and watching one kind of object, for as long as the collector runs.

The client library logs in and makes the requests. Its informer is not used, since that keeps whole objects,
environment values included, and lists them in one piece.
"""

import json
import logging
import random
import ssl
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import urllib3
from kubernetes import client, config

from hoplens_collectors.discovery.objects import READERS, Object
from hoplens_collectors.discovery.software import Json
from hoplens_collectors.discovery.tracker import leave_out
from hoplens_schemas.errors import InputError

PATHS = {
    "Pod": "/api/v1/pods",
    "Service": "/api/v1/services",
    "EndpointSlice": "/apis/discovery.k8s.io/v1/endpointslices",
    "Node": "/api/v1/nodes",
}
PAGE = 500
WATCH_S = 45
"""A watch is renewed this often, so that a connection that died silently is noticed."""
_TIMEOUT = (10, 70)
_LONGEST_PAUSE_S = 15
_NOT_LISTED = "the API server has not answered yet"
_REFUSED, _EXPIRED = (401, 403), 410

_log = logging.getLogger(__name__)


class Change(NamedTuple):
    kind: str
    type: str
    """LIST for all objects of the kind, else the watch's ADDED, MODIFIED or DELETED."""
    objects: list[Object]


class ApiError(OSError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"the API server answered {status}: {message[:300]}")
        self.status = status


def log_in(kubeconfig: Path | None, context: str | None) -> Any:
    """As kubectl would; in a pod without a kubeconfig, as its service account."""
    settings = client.Configuration()
    try:
        try:
            config.load_kube_config(kubeconfig and str(kubeconfig), context, settings, persist_config=False)
        except config.ConfigException:
            if kubeconfig or context:
                raise
            config.load_incluster_config(settings)
    except Exception as error:
        # A YAML error quotes the file, which holds credentials.
        cause = error if isinstance(error, config.ConfigException | OSError) else "not a valid kubeconfig"
        where = kubeconfig or "no kubeconfig, and not in a pod"
        raise InputError(f"cannot log in to Kubernetes: {where}: {cause}") from None
    settings.retries = False
    api = client.ApiClient(settings)
    # Python 3.13's strict checks refuse the CA of older clusters, which kubectl accepts.
    tls = urllib3.util.create_urllib3_context(cert_reqs=None if settings.verify_ssl else ssl.CERT_NONE)
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    api.rest_client.pool_manager.connection_pool_kw["ssl_context"] = tls
    return api


class Watcher(threading.Thread):
    def __init__(self, api: Any, kind: str, deliver: Callable[[Change], None], stop: threading.Event) -> None:
        super().__init__(name=kind, daemon=True)
        self._api, self._kind, self._deliver, self._stopping = api, kind, deliver, stop
        self.problem: str | None = _NOT_LISTED
        self.refused = False
        """The last request failed for lack of a login or of rights."""

    def run(self) -> None:
        failures = 0
        while not self._stopping.is_set():
            try:
                version = self._list()
                self.problem, self.refused = None, False
                while not self._stopping.is_set():
                    version, failures = self._watch(version), 0
            except Exception as error:  # A kubeconfig's login plugin may raise anything.
                self._note(error)
                self._stopping.wait(min(0.25 * 2**failures, _LONGEST_PAUSE_S) * random.uniform(1, 1.5))
                failures = min(failures + 1, 10)

    def _note(self, error: Exception) -> None:
        status = error.status if isinstance(error, ApiError) else None
        if status != _EXPIRED:
            problem = f"{PATHS[self._kind]}: {error}"
            if self.problem in (None, _NOT_LISTED):
                _log.warning("%s", problem)
            self.problem, self.refused = problem, status in _REFUSED

    def _list(self) -> str:
        objects: list[Object] = []
        query: dict[str, object] = {"limit": PAGE}
        while True:
            with self._get(query) as response:
                page = json.loads(response.data)
            objects += self._read(page["items"])
            if not page["metadata"].get("continue"):
                self._deliver(Change(self._kind, "LIST", objects))
                return str(page["metadata"]["resourceVersion"])
            query["continue"] = page["metadata"]["continue"]

    def _watch(self, version: str) -> str:
        """Returns the version to go on from."""
        query = {"watch": 1, "allowWatchBookmarks": 1, "timeoutSeconds": WATCH_S, "resourceVersion": version}
        with self._get(query) as response:
            for line in response:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    raise ApiError(event["object"].get("code", 0), event["object"].get("message", ""))
                if event["type"] != "BOOKMARK":
                    self._deliver(Change(self._kind, event["type"], list(self._read([event["object"]]))))
                version = event["object"]["metadata"]["resourceVersion"]
        # A server that ends each watch at once must not be asked in a tight loop.
        self._stopping.wait(0.2)
        return version

    def _read(self, items: list[Json]) -> Iterator[Object]:
        for item in items:
            try:
                yield READERS[self._kind](item)
            except (ValueError, LookupError, TypeError, AttributeError):
                leave_out(self._kind)

    @contextmanager
    def _get(self, query: Json) -> Iterator[urllib3.BaseHTTPResponse]:
        request = self._api.param_serialize(
            "GET",
            PATHS[self._kind],
            query_params=dict(query),
            header_params={"Accept": "application/json"},
            auth_settings=["BearerToken"],
        )
        try:
            response = self._api.call_api(*request, _request_timeout=_TIMEOUT).response
        except client.ApiException as error:
            raise OSError(" ".join(str(error.reason).split())) from None
        with response:
            if response.status != 200:
                is_status = response.headers.get("Content-Type") == "application/json"
                raise ApiError(response.status, response.json().get("message", "") if is_status else "")
            yield response
