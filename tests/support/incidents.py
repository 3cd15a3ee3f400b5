"""Made-up incidents, a mitigator with a clock that the test moves, and a server that records requests."""

import itertools
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from hoplens.mitigate.incident import Incident
from hoplens.mitigate.journal import Journal
from hoplens.mitigate.mitigator import Mitigator
from hoplens.mitigate.policy import Policy
from hoplens.mitigate.targets.build import build_targets
from hoplens_schemas import incident_json
from hoplens_schemas.records.incidents import INCIDENTS

SECRET = "whsec_dGhyb3dhd2F5LXNlY3JldC1mb3ItdGVzdHM="
RESOLVED = {"state": "resolved", "resolution": "recovered", "revision": 9}
_policies = itertools.count()


def incident_row(id=1, at=None, **changes):
    time_ns = round((time.time() if at is None else at) * 1e9)
    node = changes.get("node", f"gpu-{id}")
    return {
        "id": id,
        "start": time_ns - 20 * 10**9,
        "opened": time_ns,
        "time": time_ns,
        "revision": 1,
        "state": "opened",
        "scope": "cluster",
        "hop": "cluster",
        "cause": "xid",
        "causes": ["xid"],
        "confidence": 0.9,
        "service": "chat",
        "node": node,
        "nodes": [node] if node else [],
        "fleet_nodes": 40,
        "summary": "The wait rose from 300 to 900 ms",
        "evidence": ["XID 79 on GPU 0"],
        "affected_requests": 12,
        "affected_clients": 3,
        "next_step": "Reset the GPU",
        "observed_wait_ms": 900.0,
        "baseline_wait_ms": 300.0,
    } | changes


def incident_message(id=1, at=None, **changes):
    ((_, value),) = incident_json.messages(INCIDENTS.from_rows([incident_row(id, at, **changes)]))
    return value


class Bench:
    """A live policy of its own in `store`."""

    def __init__(self, store, **settings):
        self.store, self.now, self.topic = store, time.time(), []
        self.settings = {"name": f"test-{next(_policies)}", "dry_run": False} | settings
        self.restart()

    def restart(self):
        """As a new process does: load the journal, and read the topic from its start."""
        self.policy = Policy.model_validate(self.settings)
        self.targets = build_targets(self.policy)
        self.mitigator = Mitigator(self.policy, self.targets, self.journal())
        for value in self.topic:
            self.mitigator.take(Incident.parse(value))
        return self

    def journal(self):
        return Journal(self.store, self.policy.name, self.policy.dry_run, lambda: self.now)

    def put(self, id=1, age_s=0, **changes):
        self.topic.append(incident_message(id, self.now - age_s, **changes))
        self.mitigator.take(Incident.parse(self.topic[-1]))
        return self

    def send(self, id=1, **changes):
        return self.put(id, **changes).after(1)

    def after(self, seconds):
        self.now += seconds
        for _ in self.mitigator.work():
            pass
        return self

    def order(self, give, *arguments):
        """As another process does."""
        self.now += 1
        give(self.journal(), *arguments)
        self.mitigator.journal.read_orders()
        return self.after(1)

    def rows(self, id=1):
        query = "SELECT * FROM actions WHERE policy = {p:String} AND incident_id = {id:UInt64} "
        query += "AND action != 'release' ORDER BY rule, step"
        return self.store.rows(query, {"p": self.policy.name, "id": id})

    def states(self, id=1):
        return [row["state"] + (f":{row['guard']}" if row["guard"] else "") for row in self.rows(id)]

    def die_in(self, rule, method, *, got_through):
        """The process ends during the next such call to the target, and another takes over."""
        real = getattr(self.targets[rule], method)

        def call(job):
            if got_through:
                real(job)
            raise SystemExit

        setattr(self.targets[rule], method, call)
        try:
            self.after(1)
        except SystemExit:
            return self.restart()
        raise AssertionError(f"{method} was not called")


class Receiver(ThreadingHTTPServer):
    """Answers with each of `statuses` in turn, then with 200. None holds the answer until it closes."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.statuses, self.closing = [], [], threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def events(self):
        bodies = [json.loads(body) for _, _, body in self.requests]
        return [(body["type"], int(body["data"]["id"])) for body in bodies]

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append((self.path, dict(self.headers), body))
        if status is None:
            self.server.closing.wait()
            return
        self.send_response(status)
        self.send_header("Location", f"{self.server.url}/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass
