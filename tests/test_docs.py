import re
import runpy

from hoplens_schemas.site import load_site
from tests.support.guides import PAGES
from tests.support.needs import ROOT


def test_reference_pages_are_current():
    stale = [
        page.name
        for page, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]().items()
        if page.read_text() != text
    ]
    assert stale == [], "run `make docs`"


def test_links_lead_to_files_and_the_readme_lists_every_page():
    links = {page: re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()) for page in PAGES}
    assert [
        (page.name, link) for page in PAGES for link in links[page] if not (page.parent / link).exists()
    ] == []
    assert {ROOT / link for link in links[PAGES[0]]} >= set(PAGES[1:])


def test_links_lead_to_headings():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    assert [
        (page.name, f"{file}#{anchor}")
        for page in PAGES
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text())
        if anchor not in anchors(page.parent / file if file else page)
    ] == []


def test_example_site_file_loads(tmp_path):
    (example,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs" / "site-file.md").read_text(), re.DOTALL)
    (tmp_path / "site.toml").write_text(example)
    assert load_site(tmp_path / "site.toml").node_of("10.9.0.5") == "gpu-3"
