"""ClickHouse's own HTTP and native listeners, with the compose stack's accounts, on loopback.

As a program, it stores a folder's Arrow files in whichever engine Python finds, reads every view, and answers
the queries in its queries.json.
"""

import json
import secrets
import sys
from pathlib import Path
from xml.etree import ElementTree

import pyarrow as pa

from hoplens.lab.process import is_listening, ports
from hoplens_schemas.errors import InputError
from hoplens_schemas.record import Batch
from hoplens_schemas.records import all_records
from hoplens_sql.rollup import Rollup
from hoplens_sql.store import Store
from tests.support import needs
from tests.support.targets import Servers

# chDB has no public call that listens. The engine serves for as long as the script's last query runs.
_SERVE = """
import os, sys, chdb
os.chdir(sys.argv[1])  # It reads config.xml there.
chdb._chdb.query(
    "SYSTEM START LISTEN HTTP; SYSTEM START LISTEN TCP;"
    "SELECT sleepEachRow(1) FROM numbers(3600) SETTINGS max_block_size = 1",
    "TabSeparated",  # It becomes the default of every client, as on a server.
    path=sys.argv[1],
)
"""


class ClickHouse(Servers):
    def launch(self):
        self.http, self.native = ports(self.folder / "ports", 2)
        self.passwords = {user: secrets.token_hex() for user in ("hoplens", "reader")}
        config = ElementTree.parse(needs.ROOT / "deploy/clickhouse/reader.xml")
        root, anywhere = config.getroot(), "<networks><ip>::/0</ip></networks>"
        root.find("profiles").append(ElementTree.Element("default"))
        # The engine runs the script as `default`, and can give no password.
        for user, password in (("default", ""), ("hoplens", self.passwords["hoplens"])):
            account = f"<{user}><password>{password}</password>{anywhere}<profile>default</profile></{user}>"
            root.find("users").append(ElementTree.fromstring(account))
        ElementTree.SubElement(ElementTree.SubElement(root, "quotas"), "default")
        settings = {"listen_host": "127.0.0.1", "http_port": self.http, "tcp_port": self.native}
        for key, value in (settings | {"users_config": self.folder / "config.xml"}).items():
            ElementTree.SubElement(root, key).text = str(value)
        config.write(self.folder / "config.xml")
        command = [sys.executable, "-c", _SERVE, self.folder]
        self.start("clickhouse", command, {"READER_PASSWORD": self.passwords["reader"]})
        self.wait(self._connect)
        return self

    def url(self, user):
        return f"http://{user}:{self.passwords[user]}@127.0.0.1:{self.http}"

    def _connect(self):
        if not (is_listening(self.http) and is_listening(self.native)):
            raise ConnectionRefusedError


def fill(store, batches):
    rollup = Rollup(store.client)
    for batch in batches:
        store.insert(batch)
        rollup.note(batch)
    rollup.refresh()


def _answer(store, sql):
    try:
        return b"".join(store.formatted(sql, "TSV"))[:100].decode(errors="replace")
    except InputError as error:
        return f"FAILED: {error}"


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with Store(folder / "db") as store:
        files = folder.glob("*.arrow")
        fill(store, [Batch(all_records()[file.stem], pa.ipc.open_stream(file).read_all()) for file in files])
        views = store.rows("SELECT name FROM system.tables WHERE database = 'hoplens' AND engine = 'View'")
        given = json.loads((folder / "queries.json").read_text())
        queries = {row["name"]: f"SELECT * FROM {row['name']}" for row in views} | given
        json.dump({name: _answer(store, sql) for name, sql in queries.items()}, sys.stdout)
