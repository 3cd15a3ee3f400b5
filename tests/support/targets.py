"""A real Alertmanager and Slurm controller. Neither can be reached from outside."""

import contextlib
import json
import os
import signal
import subprocess
import urllib.error
import urllib.request

from hoplens.lab.process import Child, ports
from tests.support import needs
from tests.support.stack import PATIENCE_S, wait_for


def ask(url, method="GET", body=None, headers=None, context=None):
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
        return json.loads(ask(f"{self.url}/api/v2/alerts"))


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
