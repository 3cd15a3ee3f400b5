"""Every example in the README and the guides runs, or says why it is not run here."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hoplens_sql.store import Store
from tests.support import guides
from tests.support.cli import parse
from tests.support.needs import ROOT


def pages(condition):
    return pytest.mark.parametrize("page", list(filter(condition, guides.PAGES)), ids=lambda page: page.stem)


@pages(guides.blocks)
def test_blocks_are_marked_and_their_commands_exist(page):
    targets = re.findall(r"(?m)^(\w+):", (ROOT / "Makefile").read_text())
    for block in guides.blocks(page):
        assert block.language in ("sh", "sql", "python", "toml", "json", "yaml", "text"), block.text
        assert block.mark != "tested" or (ROOT / block.reason).is_file()
        for words in block.commands() if block.language == "sh" and block.mark else ():
            if words[0] == "hoplens":
                parse(words[1:])
            elif words[0] == "make":
                assert words[1] in targets
            elif words[:2] == ["python", "-m"]:
                assert importlib.util.find_spec(words[2])


@pages(lambda page: guides.to_run(page, live=False))
def test_examples_run(page, demo_db, tmp_path):
    guides.furnish(tmp_path, demo_db)
    env = {name: value for name, value in os.environ.items() if not name.startswith("HOPLENS_")}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    shells = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}
    for block in guides.to_run(page, live=False):
        if block.language == "sql":
            with Store(tmp_path / "hoplens-demo", create=False) as store:
                assert b"".join(store.formatted(block.text, "TSVWithNames")), block.text
        else:
            command = [*shells[block.language], block.text]
            done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, input="")
            assert done.returncode == 0, f"{block.text}\n{done.stdout[-2000:]}\n{done.stderr}"
