"""The lab's ClickHouse, as a child process."""

import secrets
import sys
from pathlib import Path

from hoplens.lab.process import LOOPBACK, Server, ports, write_private

USER = "hoplens"


class Database(Server):
    """Keeps its data in FOLDER/clickhouse. With `pem`, a key and its certificate, it speaks HTTPS."""

    def __init__(self, folder: Path, pem: Path | None = None) -> None:
        (self.port,) = ports(folder / "clickhouse.ports", 1)
        kept = folder / "clickhouse.password"
        if not kept.exists():
            write_private(kept, secrets.token_hex(16))
        self.password = kept.read_text().strip()
        self.url = f"{'https' if pem else 'http'}://{USER}:{self.password}@{LOOPBACK}:{self.port}"
        arguments = [folder.resolve() / "clickhouse", self.port, *([pem] if pem else [])]
        command = [sys.executable, "-P", "-m", "hoplens.lab.front", *map(str, arguments)]
        super().__init__("clickhouse", folder, command, {"HOPLENS_DB_PASSWORD": self.password})
