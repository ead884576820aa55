"""The published site in headless Chromium, from disk and served."""

import os
import shutil
import subprocess
import sys
from itertools import pairwise

from browsed_site import BEGAN, MARKUP, ODD_NAME, RELEASES
from npm_once import needs_npm

from torchleak.site.names import slug


def test_choosing_a_release_lists_its_leaks(page, site):
    page.goto(f"{site}index.html")
    assert page.locator(".release:visible").count() == 0
    page.select_option("#chooser", BEGAN)
    row = page.locator(".release:visible tr", has_text="drip").first.inner_text()
    assert all(text in row for text in ("leak 900 B/step", RELEASES[29], "cleared"))

    page.locator(".matrix td.unsupported").first.click()
    page.locator(".release:visible", has_text="Unsupported, so not known to be clean").wait_for()
    page.reload()
    assert page.input_value("#chooser") == RELEASES[0]


def test_a_release_can_be_chosen_without_scripts(browser, checkout):
    page = browser.new_page(java_script_enabled=False)
    page.goto(f"{checkout.as_uri()}/html/index.html#torch-{BEGAN}")
    assert "leak 900 B/step" in page.locator(".release:visible").inner_text()
    page.close()


def test_the_matrix_reads_without_colour(page, served):
    page.goto(f"{served}html/index.html")
    cells = page.locator(".matrix").first.locator("tr", has_text="metal").locator("td[title]")
    glyphs = cells.all_inner_texts()
    unsupported, error, unmeasured, clean = (glyphs[n] for n in (0, 1, 2, 30))
    assert len({unsupported, error, unmeasured, clean}) == 4
    assert page.locator('td.unsupported:not([aria-label="unsupported"])').count() == 0
    assert "stand-in" in page.inner_text("#nullcuda")
    assert "It rusts. Said to be fixed in 2.2.0." in page.inner_text("main")


def test_a_scenario_page_tells_the_whole_story(page, site):
    page.goto(f"{site}scenarios/drip.html")
    text = page.inner_text("main")
    told = ("A list holds it.", "example.org/drip", f"in {BEGAN}", "The list is cleared.")
    assert all(part in text for part in told)
    assert f"torchleak bisect drip --good {RELEASES[29]} --bad {RELEASES[-1]}" in text
    assert f"torchleak check drip --torch {BEGAN} --device nullcuda" in text
    assert "def step(): pass" in text
    widths = page.eval_on_selector_all("figure img", "all => all.map(image => image.naturalWidth)")
    assert len(widths) == 4
    assert all(widths)
    page.get_by_text("Your measurements").click()
    page.wait_for_url("**/machines/laptop/scenarios/drip.html")
    assert "leak 900" not in page.inner_text("main")


def test_every_page_fits_a_phone_links_to_what_exists_and_keeps_text_as_text(page, checkout):
    html = checkout / "html"
    page.set_viewport_size({"width": 375, "height": 700})
    odd_machine = html / "machines" / slug(ODD_NAME) / "index.html"
    for path in [*html.glob("*.html"), odd_machine, *html.glob("scenarios/*.html")]:
        page.goto(f"{path.as_uri()}#torch-{BEGAN}")
        page.eval_on_selector_all("details", "all => all.forEach(one => one.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375, path
        assert page.locator(".planted").count() == 0, path
        widths = page.eval_on_selector_all("figure img", "all => all.map(image => image.width)")
        assert all(width <= 375 for width in widths), path
        links = page.eval_on_selector_all("a", "all => all.map(a => [a.protocol, a.pathname])")
        assert all(kind == "https:" or os.path.isfile(target) for kind, target in links), path
    page.goto((html / "scenarios" / f"{slug(ODD_NAME)}.html").as_uri())
    assert page.inner_text("h1") == ODD_NAME
    assert MARKUP in page.inner_text(".source")


def check_asv_pages(page, address):
    page.goto(f"{address}#/regressions")
    row = page.locator("#regressions-body tr", has_text="drip.track_leaked").first
    assert f"v{BEGAN}\tnew" in row.inner_text()

    row.locator("a").first.click()
    labels = page.locator('#main-graph > div[style*="-2ex"]:visible')
    labels.nth(len(RELEASES) - 1).wait_for()
    assert labels.all_inner_texts() == [f"v{release}" for release in RELEASES]
    boxes = labels.evaluate_all("all => all.map(label => label.getBoundingClientRect().toJSON())")
    assert all(one["right"] <= other["left"] for one, other in pairwise(boxes))

    page.get_by_text("Benchmark list").click()
    page.locator("#summarylist-body tr", has_text="drip").first.wait_for()
    page.get_by_text("Benchmark grid").click()
    tile = page.locator('[id="summarygrid-metal.track_leaked_bytes_per_step"]').last
    tile.scroll_into_view_if_needed()  # only then is it drawn
    tile.locator("canvas").last.hover()
    assert "<b class=planted>" in page.locator(".tooltip-inner", has_text="Metal").inner_text()
    assert page.locator(".planted").count() == 0
    page.goto(f"{address}#import_torch.time_import")
    page.wait_for_load_state("networkidle")
    page.locator("#main-graph canvas").first.wait_for()
    page.goto(f"{address}#mine.track_it?machine=laptop")
    page.locator("#graphdisplay-navigation .btn", has_text="class=planted").first.wait_for()
    assert page.locator(".planted").count() == 0


@needs_npm
def test_asv_pages_work_offline_with_every_release_legible(page, site):
    check_asv_pages(page, f"{site}asv/index.html")
    page.get_by_role("link", name="Search", exact=True).click()
    page.wait_for_url(f"{site}search.html")


@needs_npm
def test_so_do_those_of_stock_asv(page, checkout, served):
    shutil.rmtree(checkout / "results" / ODD_NAME)
    command = [sys.executable, "-m", "asv", "publish", "--html-dir", "stock"]
    subprocess.run(command, cwd=checkout, check=True)
    check_asv_pages(page, f"{served}stock/index.html")
