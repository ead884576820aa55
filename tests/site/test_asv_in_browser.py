"""asv's pages in headless Chromium, as `torchleak publish` and stock `asv publish` write them."""

import shutil
import subprocess
import sys

import pytest
from asv_world import BEGAN, NEWEST, keep_history
from npm_once import needs_npm
from site_world import make_checkout

from torchleak.history.load import load_history
from torchleak.site.asv_pages import asv_link
from torchleak.site.build import publish
from torchleak.support.units import KIB
from torchleak.targets.catalogue import catalogued

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = needs_npm

LEAK, TIME = "gpu.track_leaked_bytes_per_step", "costly.time_step"
PAGES = {
    "#/": ".tile-range:not(:empty)",
    "#/summarylist": "#summarylist-body td",
    "#/regressions": "#regressions-body td",
    f"#{TIME}": "#graph-values td",
}


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """The site, a copy of it into which stock asv has published, and links from its pages."""
    folder = make_checkout(tmp_path_factory.mktemp("checkout"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        keep_history()
        publish()
        shutil.copytree("html", "stock")
        subprocess.run([sys.executable, "-m", "asv", "publish", "-o", "stock/asv"], check=True)
        [machine] = load_history().machines
        links = {
            "cpu": asv_link(machine, catalogued("drip"), "leak", "cpu"),
            "nullcuda": asv_link(machine, catalogued("drip"), "leak", "nullcuda"),
            "peak": asv_link(machine, catalogued("costly"), "peak", "cpu", "large"),
        }
    return folder.as_uri(), links


@pytest.fixture(scope="module")
def tab(browser, sites):
    """One for all tests, since each new one starts a process. Addresses start at asv's pages."""
    page, problems = browser.new_page(base_url=f"{sites[0]}/html/asv/index.html"), []
    page.set_default_timeout(120_000)
    expect.set_options(timeout=120_000)
    page.on("pageerror", lambda error: problems.append(str(error)))
    # jQuery only logs what goes wrong in a callback.
    page.on("console", lambda line: "exception" in line.text and problems.append(line.text))
    return page, problems


@pytest.fixture
def page(tab):
    """Any error in a script fails the test."""
    page, problems = tab
    page.goto("about:blank")
    page.set_viewport_size({"width": 1280, "height": 720})
    problems.clear()
    yield page
    assert problems == []


either_publisher = pytest.mark.parametrize("front", ["index.html", "../../stock/asv/index.html"])


def expect_values(page, headings, newest):
    """The table under a graph has the very points that are drawn."""
    expect(page.locator("#graph-values thead th")).to_have_text(["PyTorch release", *headings])
    expect(page.locator("#graph-values tbody tr:first-child > *")).to_have_text(
        [f"v{NEWEST}", *newest]
    )


def tab_to(page, target):
    target.wait_for()
    for _ in range(60):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            assert target.evaluate("element => getComputedStyle(element).outlineStyle") != "none"
            return
    pytest.fail(f"Tab never reaches {target}")


@either_publisher
def test_the_grid_shows_the_cases_leak_and_leads_to_what_was_measured(page, front):
    page.goto(front)
    tile = page.locator(f'.benchmark-container[href="#{LEAK}"]')
    tile.scroll_into_view_if_needed()
    expect(tile.locator(".tile-range")).to_have_text("0 B to 64 KiB")
    expect(tile.locator(".tile-line")).to_have_text("lost (case) on nullcuda")
    drawn = tile.locator(".benchmark-plot").evaluate(
        "plot => $(plot).data('plot').getData()[0].data"
    )
    assert [point[1] for point in drawn] == [0] * 3 + [64 * KIB] * 3
    tile.click()
    expect_values(page, ["tidy, nullcuda", "lost, nullcuda"], ["0 B", "64 KiB"])


def test_each_tile_has_the_case_and_device_with_that_figures_fault(page):
    page.goto("#/")
    for benchmark, line in {
        TIME: "slow (case) on cpu",
        "costly.track_peak_work_bytes": "large (case) on cpu",
        "drip.track_leaked_bytes_per_step": "kept (case) on nullcuda",
    }.items():
        expect(page.locator(f'[href="#{benchmark}"] .tile-line')).to_have_text(line)


def test_a_link_opens_its_device_and_figure(page, sites):
    for link, heading, value in [
        ("cpu", "kept, cpu", "0 B"),
        ("nullcuda", "kept, nullcuda", "512 B"),
        ("peak", "large", "100 MiB (99 MiB to 101 MiB)"),
    ]:
        page.goto(f"../{sites[1][link]}")
        expect_values(page, [heading], [value])


def test_an_empty_graph_says_why(page):
    page.goto(f"#{LEAK}?p-device='cuda'")
    expect(page.locator("#graph-message")).to_contain_text("Nothing was measured")
    expect(page.get_by_role("button", name="cuda not measured")).to_be_visible()
    page.get_by_role("button", name="nullcuda").click()
    expect(page.locator("#graph-message")).to_be_hidden()
    expect(page.locator("#reference")).to_be_hidden()  # nothing is relative to 0 B
    page.get_by_role("button", name="log scale").click()
    expect(page.locator("#graph-message")).to_contain_text("leaves out the points at zero")
    page.goto("#gone.time_step")
    page.set_viewport_size({"width": 900, "height": 700})
    expect(page.locator("#graph-message")).to_contain_text("No results are published")


def test_the_list_has_what_was_measured_with_its_noise(page):
    page.goto("#/summarylist")
    rows = page.locator("#summarylist-body tbody tr")
    expect(rows.filter(has_text="time per step ('slow'")).to_contain_text("20 ms ± 2%")
    expect(rows.filter(has_text="gpu: ")).to_have_count(2)
    rows.get_by_text("gpu: bytes leaked").first.click()
    expect_values(page, ["tidy, nullcuda", "lost, nullcuda"], ["0 B", "64 KiB"])


def test_regressions_are_the_leak_the_time_and_the_peak_and_no_noise(page):
    page.goto("#/regressions")
    rows = page.locator("#regressions-body tbody tr")
    expect(rows).to_have_count(3)
    cells = (row.split("\t") for row in rows.all_inner_texts())
    assert {name: figures[:4] for name, _, *figures in cells} == {
        f"{LEAK}('lost', 'nullcuda')": [f"v{BEGAN}", "new", "0 B", "64 KiB"],
        f"{TIME}('slow', 'cpu')": [f"v{BEGAN}", "2.00x", "10 ms", "20 ms"],
        "costly.track_peak_work_bytes('large', 'cpu')": [f"v{BEGAN}", "2.00x", "50 MiB", "100 MiB"],
    }
    rows.get_by_text(LEAK).click()
    expect_values(page, ["lost, nullcuda"], ["64 KiB"])


@pytest.mark.parametrize("address", ["#/regressions", "#/summarylist", f"#{LEAK}"])
def test_back_leaves_a_page_at_once(page, address):
    page.goto("../index.html")
    page.goto(address)
    page.locator("th.asc, th.desc, #graph-values td").first.wait_for()
    page.go_back()
    assert page.url.endswith("/html/index.html")


def test_axes_have_units_and_releases(page):
    for address, label, tick in [
        (f"#{LEAK}", "bytes leaked per step", "60 KiB"),
        (f"#{TIME}", "time per step (seconds)", "20 ms"),
        (f"#{TIME}?y-axis-scale=log", "time per step (seconds)", "100 ms"),
    ]:
        page.goto(address)
        expect(page.locator("#main-graph .flot-y-axis")).to_contain_text(tick)
        expect(page.locator("#graph-y-label")).to_have_text(label)
        expect(page.locator("#graph-x-label")).to_have_text("PyTorch release")
    for address, content in {
        **PAGES,
        f"#{TIME}?x-axis=variant": "#graph-values th:text('slow')",
    }.items():
        page.goto(address)
        page.locator(content).first.wait_for()
        assert "commit" not in page.inner_text("body").lower()


def test_times_are_drawn_and_written_with_their_intervals(page):
    page.goto(f"#{TIME}?p-variant='shaky'")
    expect_values(page, ["shaky"], ["20 ms (10 ms to 30 ms)"])
    paint = """(graph, seconds) => {
        const plot = $(graph).data("plot");
        const {left, top} = plot.pointOffset({x: plot.getData()[0].data.at(-2)[0], y: seconds});
        return plot.getCanvas().getContext("2d").getImageData(left + 2, top, 1, 1).data[3];
    }"""
    within, below = (page.locator("#main-graph").evaluate(paint, at) for at in (0.027, 0.007))
    assert within > 0 and below == 0


@either_publisher
def test_there_is_a_way_back_to_torchleaks_pages(page, front):
    page.goto(f"{front}#{LEAK}")
    page.get_by_role("link", name="About this scenario").click()
    page.wait_for_url("**/scenarios/gpu.html")
    page.go_back()
    page.get_by_role("link", name="Leak matrix").click()
    page.locator(".matrix").first.wait_for()


FAINT_TEXT = """() => {
    const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
    const light = (colour) => [0.2126, 0.7152, 0.0722]
        .reduce((sum, share, n) => sum + share * (channels(colour)[n] / 255) ** 2.2, 0.05);
    const behind = (element) => {
        const colour = getComputedStyle(element).backgroundColor;
        return channels(colour)[3] === 0 ? behind(element.parentElement) : colour;
    };
    const texts = $("body :visible").contents().toArray().filter((node) => node.data?.trim());
    const faint = texts.filter(({nodeType, parentElement: element}) => {
        const ratio = light(getComputedStyle(element).color) / light(behind(element));
        return nodeType === Node.TEXT_NODE && Math.max(ratio, 1 / ratio) < 4.5;
    });
    return [light(behind(document.body)) < 0.2, faint.map((node) => node.data)];
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_page_follows_the_colour_scheme_and_can_be_read(page, scheme):
    page.emulate_media(color_scheme=scheme)
    for address, content in PAGES.items():
        page.goto(address)
        page.locator(content).first.wait_for()
        assert page.evaluate(FAINT_TEXT) == [scheme == "dark", []], address


def test_every_page_fits_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 700})
    sticking_out = """() => $("body :visible:not(#graph-values *)").toArray()
        .filter((one) => one.getBoundingClientRect().right > 390.5).map((one) => one.outerHTML)"""
    for address, content in PAGES.items():
        page.goto(address)
        page.locator(content).first.wait_for()
        assert page.evaluate(sticking_out) == [], address
    assert page.locator("#main-graph").bounding_box()["width"] > 300
    assert "device-width" in page.get_attribute("meta[name=viewport]", "content")


def test_a_graph_is_reached_changed_and_read_by_keyboard(page):
    page.goto("#/")
    tab_to(page, page.locator(f'.benchmark-container[href="#{TIME}"]'))
    page.keyboard.press("Enter")
    tab_to(page, page.locator("#main-graph"))
    for _ in range(4):
        page.keyboard.press("ArrowRight")
    expect(page.locator("#graph-reading")).to_have_text(
        f"slow, v{BEGAN}: 20 ms (19.6 ms to 20.4 ms)"
    )

    shaky = page.get_by_role("button", name="shaky")
    tab_to(page, shaky)
    page.keyboard.press("Space")
    expect(page.locator("#graph-legend .legendLabel")).to_have_text(["slow", "large"])
    expect(shaky).to_be_focused()
    expect(shaky).to_have_attribute("aria-pressed", "false")

    tab_to(page, page.get_by_role("button", name="gpu"))
    page.keyboard.press("Enter")
    tab_to(page, page.get_by_role("link", name="gpu: bytes leaked"))
    page.keyboard.press("Enter")
    expect(page.locator("#title")).to_have_text("gpu: bytes leaked per step")


@pytest.mark.parametrize(
    ("address", "heading", "cell", "least"),
    [("#/regressions", "Best after", 6, "20 ms"), ("#/summarylist", "Latest value", 2, "0 B")],
)
def test_tables_sort_by_keyboard(page, address, heading, cell, least):
    page.goto(address)
    page.locator("th.asc, th.desc").first.wait_for()
    column = page.locator("th:visible", has_text=heading)
    tab_to(page, column)
    page.keyboard.press("Enter")
    expect(column).to_have_attribute("aria-sort", "ascending")
    expect(page.locator(f"td:nth-child({cell}):visible").first).to_have_text(least)
