"""A real Kubernetes control plane on loopback. It has no kubelet: a test writes each pod's status itself."""

import contextlib
import json
import secrets
import signal
import ssl
import subprocess
import urllib.error
from datetime import UTC, datetime

import yaml

from hoplens.lab.process import ports
from tests.support import needs
from tests.support.targets import Servers, ask

CHART = needs.ROOT / "deploy/chart"
VALUES = {
    "image": {"registry": "registry.example.com"},
    "kafka": {"address": "kafka.example.com:9092"},
    "clickhouse": {"url": "http://clickhouse.example.com:8123"},
}
MITIGATE = {"enabled": True, "cordon": True, "isolate": {"namespaces": ["serving"], "label": "serve"}}

# Like that of an older EKS cluster, the CA has no key identifier and no key usage.
_OPENSSL = """
[req]
distinguished_name = name
[name]
[ca]
basicConstraints = critical, CA:TRUE
subjectKeyIdentifier = none
authorityKeyIdentifier = none
[server]
subjectAltName = IP:127.0.0.1
subjectKeyIdentifier = none
authorityKeyIdentifier = none
"""
_CONTROLLERS = "deployment,replicaset,daemonset,endpointslice,serviceaccount"


def now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def helm(*words, **values):
    """Runs it with `values` on its standard input."""
    command = [needs.program("helm"), *map(str, words), "--values", "-"]
    return subprocess.run(command, input=json.dumps(VALUES | values), capture_output=True, text=True)


def rendered(*flags, **values):
    done = helm("template", "hoplens", CHART, "--namespace", "hoplens", *flags, **values)
    assert done.returncode == 0, done.stderr
    return {(doc["kind"], doc["metadata"]["name"]): doc for doc in yaml.safe_load_all(done.stdout) if doc}


class Kubernetes(Servers):
    def launch(self):
        """With the chart installed in the namespace hoplens. `login` is its mitigator's."""
        etcd, peer, port = ports(self.folder / "ports", 3)
        self.url, self.ca_file = f"https://127.0.0.1:{port}", self.folder / "ca.crt"
        self._admin = secrets.token_hex()
        self._make_certificates()
        self._start_etcd(f"http://127.0.0.1:{etcd}", f"http://127.0.0.1:{peer}")
        self._start_api_server(etcd, port)
        self.kubeconfig = self._write_kubeconfig("admin", self._admin)
        flags = [f"--kubeconfig={self.kubeconfig}", f"--controllers={_CONTROLLERS}", "--leader-elect=false"]
        self.start("controllers", [needs.program("kube-controller-manager"), "--secure-port=0", *flags])
        for name in ("hoplens", "serving"):
            self.namespace(name)
        done = helm(
            "install", "hoplens", CHART, "-n", "hoplens", "--kubeconfig", self.kubeconfig, mitigate=MITIGATE
        )
        assert done.returncode == 0, done.stderr
        self.token_file = self.folder / "token"
        self.token_file.write_text(self.token("hoplens-mitigate") + "\n")
        self.add("probe")
        self.wait(lambda: self.call("/api/v1/nodes/probe", token=self.token("hoplens-mitigate")))
        return self

    @property
    def login(self):
        return {"url": self.url, "token_file": str(self.token_file), "ca_file": str(self.ca_file)}

    def token(self, account):
        return self.call(f"/api/v1/namespaces/hoplens/serviceaccounts/{account}/token", "POST", {})["status"][
            "token"
        ]

    def kubeconfig_of(self, account):
        return self._write_kubeconfig(account, self.token(account))

    @contextlib.contextmanager
    def away(self):
        """The API server is killed, and started again afterwards."""
        self._api_server.stop(signal.SIGKILL)
        yield
        self._api_server.start()
        self.wait(lambda: self.call("/api/v1/nodes/probe"))

    def call(self, path, method="GET", body=None, token=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {token or self._admin}", "Content-Type": kind}
        context = ssl.create_default_context(cafile=self.ca_file)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return json.loads(ask(self.url + path, method, body, headers | {"User-Agent": "kubectl"}, context))

    def refusal(self, account, path, method="GET", body=None):
        """What the server tells one of the chart's accounts, if it refuses."""
        try:
            self.call(path, method, body, self.token(account))
        except urllib.error.HTTPError as error:
            with error:
                return json.load(error)["message"]
        return ""

    def create(self, document, namespace=None, dry_run=False):
        """The server refuses a field that it does not know."""
        version, inside = document["apiVersion"], f"/namespaces/{namespace}" * bool(namespace)
        path = f"{'/apis' if '/' in version else '/api'}/{version}{inside}/{document['kind'].lower()}s"
        return self.call(f"{path}?fieldValidation=Strict{'&dryRun=All' * dry_run}", "POST", document)

    def namespace(self, name):
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
        self.wait(lambda: self.call(f"/api/v1/namespaces/{name}/serviceaccounts/default"))
        return name

    def add(self, name, labels=None, **parts):
        # As a kubelet's are, it must be made with some field, or the server never tracks who sets which.
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name} | (labels or {})}
        self.call("/api/v1/nodes", "POST", {"metadata": metadata, **parts})
        return name

    def node(self, name):
        return self.call(f"/api/v1/nodes/{name}")

    def cordoned(self, name):
        return self.node(name)["spec"].get("unschedulable", False)

    def cordon(self, name, unschedulable=True):
        """As kubectl cordon and uncordon do."""
        self.call(f"/api/v1/nodes/{name}", "PATCH", {"spec": {"unschedulable": unschedulable or None}})

    def pods(self, namespace):
        return {pod["metadata"]["name"]: pod for pod in self.call(_pods(namespace))["items"]}

    def deploy(self, namespace, name, image, args=(), replicas=1, gpus=1):
        """A Deployment, and a Service of the same name that selects on `app` and `serve`."""
        container = {"name": "main", "image": image, "args": list(args), "ports": [{"containerPort": 8000}]}
        container |= {"resources": {"limits": {"nvidia.com/gpu": gpus}}} if gpus else {}
        container["env"] = [{"name": "HF_TOKEN", "value": "secret-in-the-environment"}]
        metadata = {"labels": {"app": name, "serve": "yes"}, "annotations": {"note": "secret-in-a-note"}}
        spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}}
        spec["template"] = {"metadata": metadata, "spec": {"containers": [container]}}
        named = {"metadata": {"name": name}}
        self.create(named | {"apiVersion": "apps/v1", "kind": "Deployment", "spec": spec}, namespace)
        spec = {"selector": metadata["labels"], "ports": [{"port": 80, "targetPort": 8000}]}
        return self.create(named | {"apiVersion": "v1", "kind": "Service", "spec": spec}, namespace)

    def change(self, namespace, name, *, image=None, replicas=None):
        path = f"/apis/apps/v1/namespaces/{namespace}/deployments/{name}"
        spec = self.call(path)["spec"]
        spec["template"]["spec"]["containers"][0].update({"image": image} if image else {})
        self.call(path, "PATCH", {"spec": spec | ({} if replicas is None else {"replicas": replicas})})

    def waiting(self, namespace):
        """The pods that no node has taken yet."""
        return [name for name, pod in self.pods(namespace).items() if "nodeName" not in pod["spec"]]

    def run_pod(self, namespace, name, node, address):
        """What the scheduler and the kubelet would say of a pod that starts."""
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": node}}
        self.call(f"{_pods(namespace)}/{name}/binding", "POST", binding)
        ready = [{"type": "Ready", "status": "True", "lastTransitionTime": now()}]
        status = {"phase": "Running", "startTime": now(), "podIP": address, "podIPs": [{"ip": address}]}
        self.set_status(namespace, name, **status, conditions=ready)

    def set_status(self, namespace, name, **status):
        self.call(f"{_pods(namespace)}/{name}/status", "PATCH", {"status": status})

    def remove_pod(self, namespace, name):
        """As the kubelet does once its containers have stopped."""
        self.call(f"{_pods(namespace)}/{name}?gracePeriodSeconds=0", "DELETE")

    def _make_certificates(self):
        (self.folder / "openssl.cnf").write_text(_OPENSSL)
        for name, signer in (("ca", ""), ("server", "-CA ca.crt -CAkey ca.key")):
            command = f"req -x509 -config openssl.cnf -extensions {name} -subj /CN={name} -days 2 {signer}"
            command += f" -newkey rsa:2048 -nodes -keyout {name}.key -out {name}.crt"
            subprocess.run(
                [needs.program("openssl"), *command.split()], cwd=self.folder, check=True, capture_output=True
            )

    def _start_etcd(self, client, peer):
        flags = [f"--data-dir={self.folder}/etcd", "--unsafe-no-fsync", f"--initial-cluster=default={peer}"]
        flags += [f"--listen-client-urls={client}", f"--advertise-client-urls={client}"]
        flags += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
        self.start("etcd", [needs.program("etcd"), *flags])
        self.wait(lambda: ask(f"{client}/health"))

    def _start_api_server(self, etcd, port):
        key, tokens = self.folder / "server.key", self.folder / "tokens.csv"
        tokens.write_text(f"{self._admin},admin,1,system:masters\n")
        flags = [
            f"--etcd-servers=http://127.0.0.1:{etcd}",
            f"--secure-port={port}",
            f"--cert-dir={self.folder}",
        ]
        flags += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--allow-privileged"]
        flags += ["--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/24"]
        flags += [f"--tls-cert-file={self.folder}/server.crt", f"--tls-private-key-file={key}"]
        flags += [f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"]
        flags += [f"--service-account-issuer={self.url}", f"--token-auth-file={tokens}"]
        self.start("kube-apiserver", [needs.program("kube-apiserver"), "--authorization-mode=RBAC", *flags])
        self._api_server = self.children[-1]
        self.wait(lambda: self.call("/api/v1/namespaces/default/services/kubernetes"))

    def _write_kubeconfig(self, user, token):
        cluster = {"server": self.url, "certificate-authority": str(self.ca_file)}
        settings = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": user,
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": user, "context": {"cluster": "test", "user": user}}],
        }
        path = self.folder / f"{user}.kubeconfig"
        path.write_text(json.dumps(settings))
        path.chmod(0o600)
        return path


def _pods(namespace):
    return f"/api/v1/namespaces/{namespace}/pods"
