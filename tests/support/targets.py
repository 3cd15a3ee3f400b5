"""A real Alertmanager, Kubernetes API server and Slurm controller. None can be reached from outside."""

import contextlib
import json
import os
import re
import secrets
import signal
import ssl
import subprocess
import urllib.error
import urllib.request

import yaml

from hoplens.lab.process import Child, ports
from tests.support import needs
from tests.support.stack import PATIENCE_S, wait_for

MITIGATE = needs.ROOT / "deploy/kubernetes/mitigate"


def _ask(url, method="GET", body=None, headers=None, context=None):
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, headers or {}, method=method)
    with urllib.request.build_opener(*handlers).open(request, timeout=PATIENCE_S) as reply:
        return reply.read()


class Servers(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.children = folder, []

    def start(self, name, command, env=None):
        self.children.append(Child(name, self.folder, list(map(str, command)), env or {}))
        self.children[-1].start()
        self.callback(self.children[-1].stop, signal.SIGKILL)

    def wait(self, probe):
        def ready():
            for child in self.children:
                assert child.running, child.log.read_text()
            with contextlib.suppress(OSError, subprocess.CalledProcessError):
                probe()
                return True

        wait_for(ready, self.children[-1].name)


class Alertmanager(Servers):
    def launch(self):
        (port,) = ports(self.folder / "ports", 1)
        self.url = f"http://127.0.0.1:{port}"
        (self.folder / "config.yml").write_text("route: {receiver: nobody}\nreceivers: [{name: nobody}]\n")
        flags = [f"--config.file={self.folder}/config.yml", f"--storage.path={self.folder}/data"]
        flags += [f"--web.listen-address=127.0.0.1:{port}", "--cluster.listen-address="]
        self.start("alertmanager", [needs.program("prometheus-alertmanager"), *flags])
        self.wait(self.firing)
        return self

    def firing(self):
        return json.loads(_ask(f"{self.url}/api/v2/alerts"))


class Kubernetes(Servers):
    """The account in `token_file` is the one that deploy/kubernetes/mitigate makes, with its rights."""

    def launch(self, certificates):
        etcd, apiserver = needs.program("etcd"), needs.program("kube-apiserver")
        client, peer, port = ports(self.folder / "ports", 3)
        client, peer = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
        self.url, self.ca_file = f"https://127.0.0.1:{port}", certificates / "server.crt"
        self._admin = secrets.token_hex()
        self.token_file = self.folder / "token"
        (self.folder / "tokens.csv").write_text(f"{self._admin},admin,1,system:masters\n")
        flags = [f"--data-dir={self.folder}/etcd", "--unsafe-no-fsync", f"--initial-cluster=default={peer}"]
        flags += [f"--listen-client-urls={client}", f"--advertise-client-urls={client}"]
        flags += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
        self.start("etcd", [etcd, *flags])
        self.wait(lambda: _ask(f"{client}/health"))
        key = certificates / "server.key"
        flags = [f"--etcd-servers={client}", f"--secure-port={port}", f"--cert-dir={self.folder}"]
        flags += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"]
        flags += ["--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24"]
        flags += [f"--tls-cert-file={self.ca_file}", f"--tls-private-key-file={key}"]
        flags += [f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"]
        flags += [f"--service-account-issuer={self.url}", f"--token-auth-file={self.folder}/tokens.csv"]
        self.start("kube-apiserver", [apiserver, "--authorization-mode=RBAC", *flags])
        self.wait(lambda: self._call("/readyz"))
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "hoplens"}})
        for document in yaml.safe_load_all((MITIGATE / "rights.yaml").read_text()):
            self.create(document)
        account = "/api/v1/namespaces/hoplens/serviceaccounts/hoplens-mitigate"
        self._token = token = json.loads(self._call(f"{account}/token", "POST", {}))["status"]["token"]
        self.token_file.write_text(token + "\n")
        self.add("probe")
        self.wait(lambda: self._call("/api/v1/nodes/probe", token=token))
        return self

    @property
    def login(self):
        return {"url": self.url, "token_file": str(self.token_file), "ca_file": str(self.ca_file)}

    def create(self, document):
        """The server refuses a field that it does not know."""
        version, kind = document["apiVersion"], document["kind"].lower()
        inside = "/namespaces/hoplens" * (kind in ("serviceaccount", "deployment"))
        path = f"{'/apis' if '/' in version else '/api'}/{version}{inside}/{re.sub('y$', 'ie', kind)}s"
        self._call(f"{path}?fieldValidation=Strict", "POST", document)

    def refusal(self, path, method="GET", body=None):
        """What the server tells the mitigator's account, if it refuses."""
        try:
            self._call(path, method, body, "application/merge-patch+json", self._token)
        except urllib.error.HTTPError as error:
            with error:
                return json.load(error)["message"]
        return ""

    def add(self, name):
        # As a kubelet's are, it must be made with some field, or the server never tracks who sets which.
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
        self._call("/api/v1/nodes", "POST", {"metadata": metadata})
        return name

    def node(self, name):
        return json.loads(self._call(f"/api/v1/nodes/{name}"))

    def cordoned(self, name):
        return self.node(name)["spec"].get("unschedulable", False)

    def cordon(self, name, unschedulable=True):
        """The patch that kubectl cordon and uncordon send."""
        patch = {"spec": {"unschedulable": unschedulable or None}}
        self._call(f"/api/v1/nodes/{name}", "PATCH", patch, "application/strategic-merge-patch+json")

    def _call(self, path, method="GET", body=None, kind="application/json", token=None):
        headers = {"Authorization": f"Bearer {token or self._admin}", "Content-Type": kind}
        context = ssl.create_default_context(cafile=self.ca_file)
        return _ask(self.url + path, method, body, headers | {"User-Agent": "kubectl"}, context)


class Slurm(Servers):
    """slurmctld listens on every address, so it gets a network namespace of its own. It has no slurmd."""

    def launch(self):
        needs.root()
        ip, name = needs.program("ip"), f"hoplens-slurm-{os.getpid()}"
        inside = [ip, "netns", "exec", name]
        self.scontrol, controller = [*inside, needs.program("scontrol")], needs.program("slurmctld")
        subprocess.run([ip, "netns", "add", name], check=True)
        self.callback(subprocess.run, [ip, "netns", "delete", name])
        subprocess.run([ip, "-n", name, "link", "set", "lo", "up"], check=True)
        # Where 127.0.0.1 is the only IPv4 address, getaddrinfo refuses every IPv4 address.
        subprocess.run([ip, "-n", name, "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
        settings = (
            "ClusterName=test SlurmctldHost=localhost AuthType=auth/none CredType=cred/none SlurmUser=root "
            f"StateSaveLocation={self.folder} SlurmctldPidFile={self.folder}/pid SlurmdTimeout=0 "
            "MailProg=/bin/true"
        ).split()
        nodes = ",".join(["127.0.0.1"] * 9)
        settings.append(f"NodeName=gpu-[1-9] NodeAddr={nodes} Port=[17001-17009] State=IDLE")
        settings.append("PartitionName=all Nodes=ALL")
        self.env = {"SLURM_CONF": str(self.folder / "slurm.conf")}
        (self.folder / "slurm.conf").write_text("\n".join(settings) + "\n")
        self.start("slurmctld", [*inside, controller, "-D"], self.env)
        self.wait(lambda: self.control("show", "node", "gpu-1"))
        return self

    def control(self, *words):
        command = [*self.scontrol, *words]
        return subprocess.run(command, env=self.env, check=True, capture_output=True, text=True).stdout

    def state(self, node):
        return self.control("show", "node", node).partition(" State=")[2].split()[0]
