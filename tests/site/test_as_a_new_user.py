"""What someone who comes to the site with a memory problem tries, in headless Chromium."""

import re
from pathlib import Path
from urllib.parse import quote

import pytest
from browsed_site import BEGAN, FIXED, MARKUP, RELEASES
from PIL import Image

PAGES = ["index.html", "search.html", "scenarios/heavy.html", "scenarios/import_torch.html"]
PAGES += [f"compare.html#{BEGAN}..{FIXED}"]
# Of each element that has text of its own: its contrast with the nearest background behind it.
WORST_CONTRAST = """() => {
  const channels = colour => colour.match(/[\\d.]+/g).map(Number);
  const light = colour => [0.2126, 0.7152, 0.0722].reduce(
    (sum, share, n) => sum + share * ((channels(colour)[n] / 255 + 0.055) / 1.055) ** 2.4, 0.05);
  const behind = element => {
    const colour = getComputedStyle(element).backgroundColor;
    return channels(colour)[3] === 0 ? behind(element.parentElement) : colour;
  };
  return Math.min(...[...document.querySelectorAll("body *")]
    .filter(e => e.offsetParent && [...e.childNodes].some(node => node.data?.trim()))
    .map(e => light(getComputedStyle(e).color) / light(behind(e)))
    .map(ratio => Math.max(ratio, 1 / ratio)));
}"""


def commands(page):
    return "\n".join(page.locator("#reproduce pre").all_inner_texts()).splitlines()


def found(page):
    return page.locator("#results h2").all_inner_texts()


def test_a_fault_of_mps_is_reproduced_on_mps_in_a_release_that_is_said_to_have_it(page, visit):
    for name, release in (("copy_cast", "2.1.2"), ("maxpool2d", "2.3.0")):
        visit(f"scenarios/{name}.html")
        assert commands(page) == [f"torchleak check {name} --torch {release} --device mps"]
        assert "Not measured here" in page.inner_text("#reproduce")
    assert "macOS before 15.4" in page.inner_text("#reproduce")


def test_conv_softmax_gives_the_capacity_at_which_it_fits_and_that_at_which_it_fails(page, visit):
    visit("scenarios/conv_softmax.html")
    assert commands(page)[0].endswith(f"--torch {BEGAN} --device nullcuda --capacity 14GiB")
    notice = page.inner_text("main > .notice")
    assert re.search("16 GiB, in which .* fits. .* out of memory with 14 GiB", notice)


def test_a_workaround_stands_beside_its_own_case_and_with_its_warning(page, visit):
    visit(f"index.html#torch-{BEGAN}")
    row = {
        case: page.locator(".release:visible tr", has_text=case).inner_text()
        for case in ("native_softmax", "scale_after_conv", "trace_attribute", "script_freeze")
    }
    assert [case for case in row if "scale_in_call" in row[case]] == ["scale_after_conv"]
    assert [case for case in row if "drop_all_functions" in row[case]] == ["trace_attribute"]
    assert "crash" in row["trace_attribute"]

    visit("scenarios/jit_freeze.html")
    assert "crash" in page.inner_text("dt:has-text('drop_all_functions') + dd")
    assert "crash" in page.inner_text(".facts tr:has-text('drop_all_functions')")
    visit("search.html?q=drop_all_functions")
    assert "crash" in page.inner_text("#results [data-label=Workaround]")


def test_search_finds_symptoms_apis_and_error_text(page, visit):
    visit("search.html")
    for query, expected in {
        "torch.compile": ["compile_closure_cells"],
        "oom on a mac": ["maxpool2d", "requires_grad_alias"],
        "F.conv_transpose2d()": ["conv_softmax"],  # only the source names it
        "memory increasing on my Mac with float16": ["copy_cast"],
        "slower sort": ["heavy"],
    }.items():
        page.fill("#search input", query)
        assert found(page) == expected, query
    page.fill(
        "#search input", "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB"
    )
    assert found(page)[0] == "conv_softmax"


def test_a_search_starts_on_any_page_and_its_address_can_be_shared(page, site):
    page.goto(f"{site}machines/laptop/scenarios/drip.html")
    page.fill("#search input", "OOM")
    page.keyboard.press("Enter")
    page.wait_for_url("**/machines/laptop/search.html?q=OOM")
    page.fill("#search input", "trace & freeze")
    page.goto(page.evaluate("location.href"))
    assert (page.input_value("#search input"), found(page)) == ("trace & freeze", ["jit_freeze"])


def test_a_search_that_finds_nothing_says_what_to_try_and_stays_text(page, visit):
    query = "<xmp id=zzz>(*"
    visit(f"search.html?q={quote(query)}")
    assert (found(page), page.inner_text("#summary")) == ([], f"No scenario matches “{query}”.")
    assert "torchleak check" in page.inner_text("#nothing")
    page.click("#nothing >> text=OOM")
    page.locator("#results h2", has_text="conv_softmax").wait_for()
    page.fill("#search input", MARKUP)
    assert MARKUP in page.inner_text("#results") and page.locator(".planted").count() == 0
    page.fill("#search input", "torch==2.5.1+cu121")
    page.click("#to-release a")
    page.locator("#torch-2\\.5\\.1").wait_for()


def test_a_release_shows_what_is_claimed_of_it_for_mps_and_cuda(page, visit):
    visit("index.html#torch-2.1.2")
    claims = page.locator(".release:visible .claims tr")
    assert re.search("mps.*said to be affected", claims.filter(has_text="copy_cast").inner_text())
    assert re.search("cuda.*not ruled out", claims.filter(has_text="conv_softmax").inner_text())
    page.select_option("#chooser", "2.2.0")
    assert claims.filter(has_text="copy_cast").count() == 0
    assert "other releases: copy_cast" in page.inner_text(".release:visible")
    page.select_option("#chooser", "1.11.0")  # before there was mps
    assert claims.filter(has_text="maxpool2d").count() == 0


def test_a_release_is_taken_as_it_was_meant_or_said_to_be_unknown(page, visit):
    for address, release, said in [
        ("torch-2.5", "2.5.1", "newest patch of 2.5"),
        ("torch-2.1", "2.1.2", "newest patch of 2.1"),
        ("torch-2.5.1+cu121", "2.5.1", "+cu121 may differ"),
        ("2.5.0%2Bcpu", "2.5.0", "+cpu may differ"),
        ("torch-2.6.0.dev20241112+cu121", "2.6.0", "not an official release"),
        ("torch-2.5.7", "", "not a known release. Nearest here: 2.5.1 and 2.6.0"),
        ("torch-<b>%", "", "“<b>%” is not a torch release"),
    ]:
        visit(f"index.html#{address}")
        page.locator("#taken", has_text=said).wait_for()
        shown = page.eval_on_selector_all(".release:visible", "all => all.map(one => one.id)")
        assert shown == [f"torch-{release}"] * bool(release)
        assert page.input_value("#chooser") == release
    visit("machines/laptop/index.html#torch-2.5")
    assert "torchleak run --torch 2.5.1" in page.inner_text("#taken")


def test_links_arrive_at_the_top_of_a_page(page, visit):
    page.set_viewport_size({"width": 390, "height": 700})
    visit("index.html")
    page.locator(".matrix").last.get_by_role("link", name="drip").click()
    page.wait_for_url("**/drip.html")
    assert page.evaluate("scrollY") == 0
    page.locator(f'[data-release="{BEGAN}"] a').first.click()
    page.wait_for_url(f"**/index.html#torch-{BEGAN}")
    assert page.evaluate("scrollY") == 0
    assert page.locator(".release:visible h2").bounding_box()["y"] < 700


@pytest.mark.parametrize("more", [8, 60])
def test_the_last_column_is_whole_at_1280_px_with_more_releases_to_come(page, checkout, more):
    front = (checkout / "html" / "index.html").read_text()
    one_column = rf'<t[hd] [^>]*(title|data-release)="{re.escape(BEGAN)}\b.*?</t[hd]>'
    front = re.sub(one_column, r"\g<0>" * (more + 1), front)
    Path("wider.html").write_text(front.replace('"static/', f'"{checkout.as_uri()}/html/static/'))
    page.goto(Path("wider.html").absolute().as_uri())
    assert (
        page.locator(".matrix").first.locator("[data-release]").count() == len(RELEASES) + 1 + more
    )
    for frame in page.locator(".scroll:has(.matrix)").all():
        outer, last = frame.bounding_box(), frame.locator("th.status").bounding_box()
        assert last["x"] + last["width"] <= outer["x"] + outer["width"] + 1 <= 1280
        assert more > 8 or frame.evaluate("frame => frame.scrollWidth <= frame.clientWidth")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_pages_follow_the_colour_scheme_and_stay_legible(page, visit, scheme):
    page.emulate_media(color_scheme=scheme)
    for address in (f"index.html#torch-{BEGAN}", *PAGES[1::3], "scenarios/jit_freeze.html"):
        visit(address)
        assert page.evaluate(WORST_CONTRAST) >= 4.5, address
    for name, element in (("plot", "figure img"), ("text", "h1")):
        page.locator(element).first.screenshot(path=f"{name}.png")
        _, commonest = max(Image.open(f"{name}.png").convert("L").getcolors())
        assert commonest < 40 if scheme == "dark" else commonest > 240


def test_time_and_peak_are_given_with_their_intervals(page, visit):
    visit("scenarios/heavy.html")
    page.get_by_text("Time and peak on older releases").press("Enter")
    row = page.locator(".figures tr", has_text=f"{BEGAN} copying").inner_text()
    assert "500 ms 490 ms to 510 ms\t150 MiB ±1,024 KiB\t200 MiB ±2,048 KiB" in row
    assert all("A bar is" in caption for caption in page.locator("figcaption").all_inner_texts())
    links = page.eval_on_selector_all("main a[href*='asv/']", "all => all.map(a => a.hash)")
    assert [link.partition("?")[0] for link in links] == [
        "#heavy.time_step",
        "#heavy.track_peak_work_bytes",
    ]
    assert all("p-device=%27cpu%27" in link for link in links)


def test_a_raised_cost_is_shown_as_the_fault_and_never_as_clean(page, visit):
    visit(f"index.html#torch-{BEGAN}")
    row = page.locator(".release:visible tr", has_text="heavy").inner_text()
    assert f"higher peak, 3.0 times\n150 MiB, against 50 MiB on {RELEASES[29]}" in row
    assert "It overwrites." in row
    rows = page.locator(".matrix tr", has_text="heavy")
    peak, time = ("".join(row.locator("td[title]").all_inner_texts()[28:35]) for row in rows.all())
    assert (peak, time) == ("==PPP==", "·······")
    assert f"3.0 times\tfixed in {FIXED}" in rows.first.inner_text()

    visit("scenarios/heavy.html")
    assert f"\tin {BEGAN}\tin {FIXED}" in page.inner_text("#found + table")
    ends = f"--good {RELEASES[29]} --bad {BEGAN}"
    assert commands(page) == [f"torchleak bisect heavy --metric peak {ends}"]
    assert "clean" not in page.inner_text("main")
    visit("search.html?q=heavy")
    assert f"3.0 times on cpu, {BEGAN} to {RELEASES[32]}" in page.inner_text("#results")


def test_everything_is_reached_by_keyboard(page, visit):
    focused = page.locator(":focus")
    for address in PAGES:
        visit(address)
        page.focus(".skip")
        assert focused.bounding_box()["y"] >= 0
        page.keyboard.press("Enter")
        page.keyboard.press("Tab")
        assert page.locator("main :focus").count() == 1, address
        assert focused.evaluate("e => getComputedStyle(e).outlineStyle") == "solid"
        assert page.locator(":is(.scroll, pre):not([tabindex='0'])").count() == 0
    visit("index.html")
    page.focus("#chooser")
    for key in ("Tab", "Tab", "Tab", "ArrowLeft", "Tab"):
        page.keyboard.press(key)
    assert focused.inner_text() == page.inner_text(".matrix tbody a")
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    page.locator(f".release:focus[id='torch-{RELEASES[-1]}']").wait_for()
