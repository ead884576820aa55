"""compare.html, and the column of a build, in headless Chromium."""

import contextlib
import io
import re

import pytest
from browsed_site import BEGAN, BUILD, FIXED, RELEASES

from torchleak.cli.main import main

BEFORE = RELEASES[29]
LISTED = """all => all.flatMap(row => {
  const [name, before, after, note] = [row.querySelector("a"), ...row.querySelectorAll("td")];
  const heading = row.closest("section").querySelector("h2");
  return [[heading, name, before, after, note].map(element => element.textContent)];
})"""


def on_page(page):
    return page.eval_on_selector_all("#changes tbody tr", LISTED)


def in_terminal(before, after):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        main(["compare", before, after, "--machine", "lab"])
    _, *sections, _ = out.getvalue().strip().split("\n\n")
    form = r"  (.*? on \w+): (.*?) -> (.*?)(?:(?:; |, (?=[\d.]+ times))(.*))?"
    return [
        [heading, *re.fullmatch(form, row).groups("")]
        for heading, *rows in map(str.splitlines, sections)
        for row in rows
    ]


@pytest.mark.parametrize(
    "pair",
    [(BEFORE, BEGAN), (BEGAN, BEFORE), (BEGAN, FIXED), ("2.3.0", "2.3.1"), (BEGAN, BUILD)],
    ids="..".join,
)
def test_the_page_lists_what_the_command_lists(page, visit, checkout, monkeypatch, pair):
    monkeypatch.chdir(checkout)
    monkeypatch.setenv("COLUMNS", "500")
    visit(f"compare.html#{'..'.join(pair)}")
    assert on_page(page) == in_terminal(*pair) != []


def test_leaks_times_and_peaks_go_the_right_way_and_the_address_follows(page, site):
    page.goto(f"{site}index.html#torch-{BEGAN}")
    page.get_by_role("link", name=f"What changed since {BEFORE}").click()
    page.wait_for_url(f"**/compare.html#{BEFORE}..{BEGAN}")
    assert {
        ("Began to leak", "drip [kept] on cpu", "clean", "leak 900 B/step", ""),
        ("Slower", "model_net [training] on cpu", "100 ms ±2%", "200 ms ±2%", "2.00 times"),
        ("Higher peak", "heavy [copying] on cpu", "50 MiB", "150 MiB", "3.00 times"),
    } <= set(map(tuple, on_page(page)))
    assert "Slower: 1" in page.locator("#overview button").all_inner_texts()
    page.get_by_role("button", name="Swap").click()
    page.goto(page.evaluate("document.getElementById('share').href"))
    page.reload()
    assert ["Lower peak", "heavy [copying] on cpu", "150 MiB", "50 MiB", "0.33 times"] in on_page(
        page
    )
    page.select_option("[name=after]", BEGAN)
    assert (on_page(page), page.evaluate("location.hash")) == ([], f"#{BEGAN}..{BEGAN}")
    assert "No change was found" in page.inner_text("#totals")


@pytest.mark.parametrize(
    ("address", "said", "is_shown"),
    [
        ("compare.html#2.3..2.5", "Showing 2.5.1, the newest patch", True),
        ("compare.html#2.3.0..2.5.7", "2.5.7 is not a known release", False),
        ("compare.html#<b>", "“<b>” is not two releases", False),
        ("machines/laptop/compare.html#2.3.0..2.5.1", "torchleak run --torch 2.3.0", False),
        (f"machines/laptop/compare.html#{BEGAN}..{BUILD}", "was measured on lab", False),
    ],
)
def test_a_pair_is_taken_as_it_was_meant_or_refused(page, visit, address, said, is_shown):
    visit(address)
    assert said in page.inner_text("#taken")
    assert bool(page.inner_text("#totals")) == is_shown


def test_a_change_of_time_is_not_described_as_the_scenarios_leak(page, visit):
    visit(f"compare.html#{RELEASES[-7]}..{RELEASES[-4]}")
    hook = page.locator("#changes section:has(h2:text('Slower')) tr", has_text="full_backward_hook")
    assert "leaks" not in hook.inner_text() and hook.locator(".about").inner_text()


def test_a_comparison_fits_a_phone_and_goes_along_to_another_machine(page, visit):
    page.set_viewport_size({"width": 375, "height": 700})
    visit(f"machines/laptop/compare.html#{BEGAN}..{BUILD}")
    page.click(".machines a[data-name=lab]")
    page.locator("#changes tr", has_text="metal on cpu").wait_for()
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_a_build_has_a_column_and_its_faults_but_fixes_nothing(page, visit):
    visit("index.html")
    page.locator(".matrix").first.get_by_role("link", name=f"{BUILD} build").click()
    panel = page.locator(".release:visible", has_text="a build, and no official release")
    assert "leak 68.4 KiB/step" in panel.locator("tr", has_text="A Metal").inner_text()
    drip = page.locator(".matrix tr", has_text="drip").first
    assert drip.locator("td.chosen").inner_text() == "✓"
    assert drip.locator(".status").inner_text() == f"began in {BEGAN}"
    visit("scenarios/model_net.html")
    assert "400 ms" in page.inner_text(f".figures tr:has-text('{BUILD}')")
    visit("scenarios/drip.html")
    assert f"still in {RELEASES[-1]}" in page.inner_text("#found + table")
