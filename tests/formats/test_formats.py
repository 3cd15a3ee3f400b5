"""What earlier releases stored and sent still opens, whole. `sets.py` says how to keep another set."""

import ast
import json
import os
import subprocess
import sys

import pytest

from hoplens.mitigate.incident import Incident
from hoplens_collectors.publish.spool import Spool
from hoplens_collectors.telemetry import read_telemetry
from hoplens_schemas import wire
from hoplens_schemas.site import Site, load_site
from hoplens_sql.store import Store
from hoplens_streams.worker.messages import COORDINATOR, Partition
from hoplens_streams.worker.sink import Sink
from tests.formats import sets
from tests.streams.worker.chain import Chain
from tests.support.needs import ROOT

PICKLING = {"pickle", "_pickle", "cloudpickle", "dill", "marshal", "shelve", "joblib"}


@pytest.fixture(scope="module", params=sets.SETS, ids=lambda path: path.name)
def folder(request, tmp_path_factory):
    return sets.unpack(request.param, tmp_path_factory.mktemp("set"))


@pytest.fixture(scope="module")
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def assert_whole(tables, expected):
    """Later releases may have more columns."""
    assert tables.keys() == expected.keys()
    for name, columns in expected.items():
        assert len(tables[name])
        assert sets.digests(tables[name].select(list(columns))) == columns, name


def test_database_is_migrated_with_every_value_kept(folder, expected):
    with Store(folder / "database") as store:
        assert_whole({name: sets.stored(store, name) for name in expected["database"]}, expected["database"])
        assert store.rows("SELECT sum(requests) AS n FROM request_minutes") == [{"n": expected["minutes"]}]
    with Store(folder / "database") as store:
        assert store.applied == []


def test_workers_go_on_from_the_checkpoints_and_the_unread_messages(folder, expected):
    chain = Chain(load_site(folder / "site.toml"))
    with Store(folder / "database") as store:
        sink = Sink(store, sets.PIPELINE, pytest.fail)
        for partition, task in chain.tasks.items():
            # A task that a later release added has none.
            if checkpoint := sink.load(str(partition)):
                task.restore(checkpoint)
            chain.logs[partition] = [None] * task.offset
    for partition, offset in chain.tasks[COORDINATOR].offsets.items():
        chain.logs[partition] = [None] * offset
    for path in sorted(folder.glob("messages/*/*/*"), key=lambda path: int(path.name)):
        partition = Partition(path.parent.parent.name, int(path.parent.name))
        assert len(chain.logs[partition]) == int(path.name)
        chain.append(partition.topic, path.read_bytes(), number=partition.number)
    chain.step()
    chain.run()
    assert chain.dead_letters == []
    assert all(expected["resumed"].values())
    assert sets.identities(chain) == expected["resumed"]


def test_recording_is_read(folder, expected):
    [reports] = read_telemetry([str(folder / "rows.hoplens")], Site())
    assert_whole({b.record.name: b.table for r in reports for b in r.batches}, expected["collected"])


def test_spool_is_taken_over(folder, expected, monkeypatch):
    monkeypatch.setenv("HOPLENS_SPOOL_DIR", str(folder / "spool"))
    spool = Spool(sets.KAFKA)
    batches = {letter: wire.decode(letter.value).batch for letter in spool.oldest()[1]}
    spool.close()
    assert all(letter.topic == batch.record.topic for letter, batch in batches.items())
    assert_whole({batch.record.name: batch.table for batch in batches.values()}, expected["collected"])


def test_incident_messages_are_read(folder):
    incidents = [Incident.parse(path.read_bytes()) for path in folder.glob("incidents/*")]
    assert ("opened", "sim-gpu-1") in {(incident.state, incident.node) for incident in incidents}


def test_set_names_no_folder_of_the_machine_that_made_it(folder, request):
    fresh = sets.unpack(request.node.callspec.params["folder"], folder / "fresh")
    for path in fresh.rglob("*"):
        data = os.fsencode(path.readlink()) if path.is_symlink() else path.is_file() and path.read_bytes()
        assert not any(root in (data or b"") for root in (b"/tmp/", b"/home/", b"/root/", b"/Users/")), path


def test_no_module_imports_pickle_or_its_like():
    """Numba's own cache is made of pickles too."""

    def pickles(node):
        if isinstance(node, ast.Import):
            return any(PICKLING & set(alias.name.split(".")) for alias in node.names)
        if isinstance(node, ast.ImportFrom):
            return PICKLING & {*(node.module or "").split("."), *(alias.name for alias in node.names)}
        if isinstance(node, ast.keyword):
            return node.arg in ("allow_pickle", "cache") and ast.unparse(node.value) != "False"
        return isinstance(node, ast.Attribute) and node.attr in ("to_pickle", "read_pickle", "enable_caching")

    files = [
        f
        for top in ("schemas", "collectors", "sql", "streams", "hoplens")
        for f in (ROOT / top).rglob("*.py")
    ]
    assert len(files) > 100
    assert [file for file in files if any(map(pickles, ast.walk(ast.parse(file.read_text()))))] == []


def test_no_library_unpickles_while_a_set_is_read(tmp_path):
    """Python reports each class that a pickle names. Numba pickles in memory as it compiles."""
    code = """if True:
        import pickle, sys, traceback

        def audit(event, what):
            if event == "pickle.find_class":
                frames = traceback.walk_stack(sys._getframe())
                if not any("/numba/" in frame.f_code.co_filename for frame, _ in frames):
                    seen.append(what)

        seen = []
        sys.addaudithook(audit)
        pickle.loads(pickle.dumps(range(1)))
        assert seen.pop()
        from tests.formats import sets, test_formats
        test_formats.read_everything(sets.unpack(sets.SETS[-1], sys.argv[1]))
        assert not seen, set(seen)
    """
    done = subprocess.run([sys.executable, "-c", code, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def read_everything(folder):
    expected = json.loads((folder / "expected.json").read_text())
    test_workers_go_on_from_the_checkpoints_and_the_unread_messages(folder, expected)
    test_recording_is_read(folder, expected)
    test_incident_messages_are_read(folder)
    with pytest.MonkeyPatch.context() as monkeypatch:
        test_spool_is_taken_over(folder, expected, monkeypatch)
