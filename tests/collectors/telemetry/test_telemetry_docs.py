"""The settings in the telemetry reference work as printed."""

import re

from hoplens_schemas.site import load_site
from tests.support import needs
from tests.support.telemetry import saved


def blocks():
    return re.findall(r"(?s)```toml\n(.*?)```", (needs.ROOT / "docs/reference/telemetry.md").read_text())


def test_the_settings_load(tmp_path):
    telemetry = load_site(saved(tmp_path / "site.toml", "\n".join(blocks()))).telemetry
    assert (list(telemetry.scrape), list(telemetry.switches)) == (["triton", "leaves"], ["leaves"])
