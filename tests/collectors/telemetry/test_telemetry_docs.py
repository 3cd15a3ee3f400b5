"""The settings in the telemetry pages work as printed."""

import re

from hoplens_schemas.site import load_site
from tests.support import needs
from tests.support.telemetry import saved


def blocks():
    pages = (needs.ROOT / "docs" / f"{name}.md" for name in ("host-collector", "telemetry-join"))
    return [block for page in pages for block in re.findall(r"(?s)```toml\n(.*?)```", page.read_text())]


def test_the_settings_load(tmp_path):
    telemetry = load_site(saved(tmp_path / "site.toml", "\n".join(blocks()))).telemetry
    assert (list(telemetry.scrape), list(telemetry.switches)) == (["triton", "leaves"], ["leaves"])
