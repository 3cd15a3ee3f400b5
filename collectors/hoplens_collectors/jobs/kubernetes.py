"""The pods of one node, for a host collector at a site that does not run `collect kubernetes`."""

import json
from pathlib import Path
from urllib.parse import urlencode, urlsplit

from hoplens_collectors.discovery.files import cluster_in
from hoplens_collectors.http_client import request
from hoplens_collectors.jobs.tracker import JobTracker
from hoplens_collectors.sampling.rows import Row
from hoplens_schemas.site.telemetry import Server

_IN_CLUSTER = "kubernetes.default.svc"
_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def kubernetes_jobs(node: str, server: Server, timeout_s: float) -> JobTracker:
    if urlsplit(server.url).hostname == _IN_CLUSTER and server.url.startswith("https:"):
        token, ca = server.token_file or _ACCOUNT / "token", server.ca_file or _ACCOUNT / "ca.crt"
        server = Server(url=server.url, token_file=token, ca_file=ca)
    # Version 0 is answered from the API server's cache, which spares etcd.
    query = urlencode({"fieldSelector": f"spec.nodeName={node}", "resourceVersion": "0"})

    def current() -> list[Row]:
        document = json.loads(request(server, timeout_s, path=f"/api/v1/pods?{query}"))
        if not isinstance(document, dict) or "items" not in document:
            raise OSError("the answer is not a list of pods")
        return [{k: v for k, v in pod.items() if k != "node"} for pod in cluster_in(document).jobs()]

    return JobTracker(current)
