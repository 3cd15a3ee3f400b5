"""The examples in the README and the guides, and the files that a reader is taken to have.

A block of `sh`, `sql` or `python` is run, unless one of these lines stands before it:

    <!-- needs: what CI lacks -->
    <!-- tested: the file that runs it -->
"""

import re
import shlex
import shutil
from typing import NamedTuple

from backports import zstd

from hoplens import demo
from tests.support.needs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
KAFKA = re.compile(r"[\w.-]+:9092")
CLICKHOUSE = re.compile(r"http://[\w.-]+:8123")
_BLOCK = re.compile(r"(?ms)^(?:<!-- (needs|tested): ([^\n]+) -->\n\n?)?```(\w*)\n(.*?)^```$")
_FILES = {
    "gpu.csv": "timestamp, index, utilization.gpu [%]\n2026/12/25 08:19:20.000, 0, 93 %\n",
    "scrapes/vllm.prom": 'vllm:num_requests_waiting{model_name="m"} 2 1798186760000\n',
    "sacct.txt": "JobID|Start|End|NodeList\n7|2026-12-25T08:19:00|2026-12-25T08:20:00|llama-1\n",
    "policy.toml": '[command.note]\nrun = ["/bin/echo", "{node}"]\nundo = ["/bin/echo"]\ncauses = ["xid"]\n',
}


class Block(NamedTuple):
    mark: str
    reason: str
    language: str
    text: str

    @property
    def is_live(self):
        return self.language == "sh" and bool(KAFKA.search(self.text) or CLICKHOUSE.search(self.text))

    def commands(self):
        """The words of each command, up to any pipe or redirection."""
        words, rest = [], ""
        for line in self.text.replace("\\\n", " ").splitlines(keepends=True):
            rest += line
            try:
                words, rest = shlex.split(rest, comments=True), ""
            except ValueError:
                continue
            if words:
                yield words[
                    : next((i for i, word in enumerate(words) if word in ("|", ">", "&&", "&")), None)
                ]


def blocks(page):
    return [Block(*found) for found in _BLOCK.findall(page.read_text())]


def to_run(page, *, live):
    runnable = (b for b in blocks(page) if not b.mark and b.language in ("sh", "sql", "python"))
    return [block for block in runnable if block.is_live == live]


def furnish(folder, database=None):
    """The recording that ships, its site file, small telemetry files, a policy and the demo's database."""
    for tap, path in demo.TAPS.items():
        with zstd.open(path) as packed:
            (folder / f"{tap}.pcap").write_bytes(packed.read())
    shutil.copy(demo.SITE_FILE, folder)
    for name, text in _FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    for name in ("hoplens-demo", "hoplens-data") if database else ():
        shutil.copytree(database, folder / name, symlinks=True)
