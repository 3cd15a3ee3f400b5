import fcntl
import json
import os
import shutil
from types import SimpleNamespace

import pytest

from tests.support import needs
from tests.support.cli import hoplens


@pytest.fixture
def store(tmp_path):
    """An empty embedded database. chDB opens one directory at a time in a process."""
    from hoplens_sql.store import Store

    with Store(tmp_path / "db") as opened:
        yield opened


@pytest.fixture
def network():
    """A client, a switch and a server, each in a network namespace of its own."""
    from tests.support.network import Network

    needs.root()
    needs.program("ip")
    with Network() as made:
        yield made


@pytest.fixture(scope="session")
def kubernetes(tmp_path_factory):
    """A real control plane with the chart installed. Tests that share it use names of their own."""
    from tests.support.kubernetes import Kubernetes

    with Kubernetes(tmp_path_factory.mktemp("kubernetes")) as servers:
        yield servers.launch()


@pytest.fixture(scope="session")
def demo_run(tmp_path_factory):
    """`hoplens demo`, run once for all xdist workers: its `stdout`, `stderr` and `folder`. Never open that
    folder's database, which others may be copying: use `demo_db`.
    """
    base = tmp_path_factory.getbasetemp()
    home = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "demo"
    home.mkdir(exist_ok=True)
    printed = home / "printed.json"
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not printed.exists():
            done = hoplens("demo", cwd=home)
            assert done.returncode == 0, done.stderr
            printed.write_text(json.dumps({"stdout": done.stdout, "stderr": done.stderr}))
    return SimpleNamespace(folder=home / "hoplens-demo", **json.loads(printed.read_text()))


@pytest.fixture(scope="module")
def demo_db(demo_run, tmp_path_factory):
    """The path of this test module's own copy of the demo's database, which serves one process at a time."""
    return shutil.copytree(demo_run.folder, tmp_path_factory.mktemp("copy") / "hoplens-demo", symlinks=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The tests that share a broker stay in one process. They mostly wait, so there are two such groups."""
    for item in items:
        if item.path.parent.name == "live":
            slow = item.path.stem in ("test_corpus", "test_faults")
            item.add_marker(pytest.mark.xdist_group("recovery" if slow else "live"))
