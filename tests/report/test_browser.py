"""The page in headless Chromium."""

from datetime import datetime

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import hoplens
from hoplens.advice import Scope
from hoplens.report.build import build_report
from hoplens_schemas.record import Batch
from hoplens_schemas.records import all_records
from hoplens_schemas.site import Site
from hoplens_sql.store import Store
from tests.support import story

SECTIONS = ["replicas", "request", "hops", "layers", "objectives", "tenants", "workloads", "load", "bursts"]
NAMES = {
    "sim-gpu-3": '</script><img src="x" onerror="alert(1)">',
    "sim-llm": "'; DROP TABLE requests; -- {service:String} %(x)s \\",
    "vllm-1": "<img src=x onerror=alert(3)> %{x} '); --",
    "atlas-8b": "<b>model</b> {model:String}",
    "support": "=1+1 <script>",
    "finetune": '=HYPERLINK("x") {{ 7 * 7 }} <!--',
    "/v1/chat/completions": "/<script>alert(2)</script>",
    "10.34.": '<a href="x">%{y}</a> &lt; $x$ ',
    "10.30.2.2": "<b>port</b>\N{RIGHT-TO-LEFT OVERRIDE}",
    "A1": "<i>type</i> %{x}",
}


def renamed(column):
    if pa.types.is_list(column.type):
        return pa.ListArray.from_arrays(column.offsets, renamed(column.values))
    for old, new in NAMES.items() if pa.types.is_string(column.type) else ():
        column = pc.replace_substring(column, old, new)
    return column


@pytest.fixture
def hostile_page(demo_db, tmp_path):
    with Store(demo_db) as store:
        stored = [record for record in all_records().values() if record.stored]
        tables = {record: record.conform(store.arrow(f"SELECT * FROM {record.name}")) for record in stored}
    with Store(tmp_path / "db") as store:
        for record, table in tables.items():
            columns = [renamed(column.combine_chunks()) for column in table.columns]
            store.insert(Batch(record, pa.table(columns, schema=table.schema)))
    hoplens.write_report(tmp_path / "all.html", db=tmp_path / "db")
    hoplens.write_report(tmp_path / "one.html", db=tmp_path / "db", service=NAMES["sim-llm"])
    return tmp_path / "all.html", tmp_path / "one.html"


@pytest.fixture(scope="module")
def story_page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("story")
    with Store(folder / "db") as store:
        story.tell(store)
        (folder / "r.html").write_text(build_report(store, Site(), Scope()))
    return folder / "r.html"


def seconds_shown(chart):
    """The ends of its time axis, in seconds from the story's start."""
    ends = chart.evaluate("chart => chart.layout.xaxis.range")
    return [round(datetime.fromisoformat(f"{end}Z").timestamp() - story.T0 / 1e9) for end in ends]


def test_demo_report_opens_on_the_real_story_and_draws_every_section(demo_db, browse):
    with browse(demo_db / "report.html", timezone_id="Asia/Kolkata") as page:
        sections = page.eval_on_selector_all("section", "all => all.map(one => one.id)")
        assert sections == ["models", "verdict", "incidents", *SECTIONS, "advice"]
        assert page.inner_text("#models li:first-child").split()[:2] == ["atlas-8b", "Degraded"]
        assert page.inner_text("h1") == "Slow replica: vllm-1"
        assert "simulated" not in page.inner_text("#verdict")
        assert "#1" in page.text_content("#replicas-1 .chart")
        # The times are UTC in any zone.
        assert "08:22" in page.text_content("#hops-1 .chart")
        for button in page.locator(".choices button:last-child").all():
            button.press("Enter")
            view = page.locator(f"#{button.get_attribute('aria-controls')}")
            assert view.is_visible()
            assert view.locator(".point, .js-line, tbody tr").count() > 0, button.inner_text()
        assert "simulated" in page.inner_text("#hops .view:visible h3")


def test_reader_on_a_phone_goes_from_a_model_to_its_replica_to_a_request_and_zooms(story_page, browse):
    with browse(story_page, 360, has_touch=True) as page:
        assert (
            page.locator("#models").bounding_box()["y"] + page.locator("#models").bounding_box()["height"]
            < 400
        )
        for link in page.locator("nav a").all():
            assert link.bounding_box()["x"] + link.bounding_box()["width"] <= 360
        page.tap("#models li:has-text('borei') >> text=Replicas")
        assert page.inner_text("#replicas .view:visible h3") == "borei"
        page.tap("#replicas .view:visible >> text=Its latest failure")
        assert page.inner_text("#request .view:visible .alarm").startswith("It failed")
        assert 0 <= page.locator("#request .view:visible").bounding_box()["y"] < 200

        page.tap("#incident-2 summary")
        page.tap("#incident-2 >> text=The hops at that time")
        chart = page.locator("#hops .view:visible .chart")
        assert seconds_shown(chart) == [220, 599]
        page.tap("#hops .view:visible [aria-label='Show all']")
        assert seconds_shown(chart) == [0, 600]
        page.tap("#hops .view:visible [aria-label='Zoom in']")
        assert seconds_shown(chart) == [150, 450]
        for key, shown in (("ArrowRight", [225, 525]), ("-", [75, 675]), ("0", [0, 600])):
            chart.press(key)
            assert seconds_shown(chart) == shown

        chart.scroll_into_view_if_needed()
        box, touch = chart.locator(".nsewdrag").bounding_box(), page.context.new_cdp_session(page)
        for kind, apart in (("touchStart", 30), ("touchMove", 60), ("touchMove", 90)):
            x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
            fingers = [{"x": x + side * apart, "y": y, "id": side + 1} for side in (-1, 1)]
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        # Touches are delivered with the next frame.
        page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        assert seconds_shown(chart) == pytest.approx([200, 400], abs=3)
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_policy_stops_any_other_script_and_any_request(store, tmp_path, browse):
    (tmp_path / "r.html").write_text(build_report(store, Site(), Scope()))
    attempt = """async () => {
        const script = document.createElement("script");
        script.textContent = "window.ran = true";
        document.body.append(script);
        return [window.ran, await fetch("data:,x").then(() => "fetched", () => "refused")];
    }"""
    with (
        pytest.raises(AssertionError, match="Content Security Policy"),
        browse(tmp_path / "r.html") as page,
    ):
        outcome = page.evaluate(attempt)
    assert outcome == [None, "refused"]


def test_names_like_html_sql_formulas_and_chart_markup_stay_text_on_a_phone_and_on_paper(
    hostile_page, browse
):
    whole, one_service = hostile_page
    assert "DROP TABLE requests" in one_service.read_text().partition("</header>")[0]
    with browse(whole, 360, has_touch=True, color_scheme="dark") as page:
        page.click("#layers button:has-text('onerror')")
        text = page.text_content("main")
        for name in (
            "sim-gpu-3",
            "sim-llm",
            "vllm-1",
            "atlas-8b",
            "support",
            "finetune",
            "/v1/chat/completions",
        ):
            assert NAMES[name] in text
        assert "<b>port</b>\\u202e" in page.inner_text("#bursts")
        page.evaluate(
            """() => {
                const chart = document.querySelector("#workloads-1 .chart");
                const curveNumber = chart.data.findIndex(trace => trace.name.includes("type"));
                Plotly.Fx.hover(chart, [{ curveNumber, pointNumber: 0 }]);
            }"""
        )
        page.wait_for_selector("#workloads-1 .hovertext")
        tip = page.text_content("#workloads-1 .hovertext")
        assert NAMES["10.34."] in tip
        assert NAMES["A1"] in tip
        assert page.locator("main img, main i, .chart a, main script:not([type])").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        widths = "all => [...new Set(all.map(chart => chart.getBoundingClientRect().width))]"
        assert page.eval_on_selector_all(".chart .main-svg", widths) == [340]
        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        assert page.eval_on_selector_all(".chart .main-svg", widths) == [680]
        assert page.locator("details:not([open])").count() == 0
