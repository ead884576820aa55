"""What could mislead a reader of the site, in headless Chromium."""

import re
from urllib.request import urlopen

import pytest
from browsed_site import BEGAN, RELEASES
from npm_once import needs_npm
from packaging.version import Version

CUDA_OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total "
    "capacity of 23.64 GiB of which 1.5 GiB is free. If reserved but unallocated memory is large "
    "try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation."
)
ON_CUDA = {"attention_math_upcast", "backward_create_graph", "conv_softmax", "full_backward_hook"}
ON_CUDA |= {"requires_grad_alias"}
ON_MPS = {"maxpool2d", "requires_grad_alias"}
LABELS = """() => [...document.querySelectorAll("text")].map(
  label => label.getBoundingClientRect().toJSON())"""


def search(page, query):
    page.fill("#search input", query)
    return page.locator("#results h2").all_inner_texts()


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (CUDA_OOM, ON_CUDA),
        (f'File "train.py", line 7, in forward  RuntimeError: {CUDA_OOM[24:70]}', ON_CUDA),
        ("RuntimeError: MPS backend out of memory (MPS allocated: 17.5 GB)", ON_MPS),
    ],
    ids=["cuda", "traceback", "mps"],
)
def test_a_pasted_error_finds_every_scenario_that_ends_in_it(page, visit, error, expected):
    visit("search.html")
    assert set(search(page, error)) == expected


def test_a_version_in_a_search_keeps_the_faults_of_that_release(page, visit):
    visit("search.html")
    assert search(page, "compile 2.3.0") == ["compile_closure_cells"]
    assert search(page, "compile torch 2.3.1") == []
    assert "Left out, with no fault known there:" in page.inner_text("#summary")
    assert set(search(page, "torch==2.5.1+cu121")) >= {"attention_math_upcast", "maxpool2d"}
    assert "drip" not in search(page, RELEASES[29])
    assert "drip" in search(page, BEGAN)
    assert search(page, "drip 2.5.7") == ["drip"]
    assert "not a known release" in page.inner_text("#to-release")


def test_a_releases_faults_are_given_in_words(page, visit):
    visit(f"index.html#torch-{BEGAN}")
    assert "Every step keeps a tensor." in page.inner_text(".chosen tr:has-text('drip')")
    told = page.inner_text(".chosen tr:has-text('script_freeze')")
    assert "keeps its weights" in told and "Script, then freeze" in told


def test_a_claim_that_names_the_release_says_so(page, visit):
    visit("index.html#torch-2.5.1")
    assert "said to be affected" in page.inner_text(".chosen tr:has-text('attention_math')")


def test_a_fixed_fault_is_not_present_for_the_sake_of_another_leak(page, visit):
    visit("index.html#torch-2.5.1")
    assert page.locator(".release.chosen tr", has_text="compile_closure_cells").count() == 0
    assert "the reported fault was fixed in 2.3.1" in page.inner_text(".release.chosen li")
    assert page.inner_text(".matrix tr:has-text('compile_closure') .status") == "fixed in 2.3.1"
    visit("search.html?q=closure")
    assert page.locator(".found:visible").all_inner_texts() == ["leak 254 KiB/step on cpu, 2.3.0"]


def test_an_injected_leak_is_kept_apart_from_pytorchs_own(page, visit):
    visit(f"index.html#torch-{BEGAN}")
    assert page.locator(".release.chosen tr", has_text="requires_grad_alias").count() == 0
    assert "injected" in page.inner_text(".release.chosen li:has-text('requires_grad_alias')")
    assert "requires_grad_alias" in page.inner_text(".divide:has-text('Injected') + tr")


@needs_npm
def test_regressions_omits_a_rise_that_has_gone_and_sorts_releases_by_number(page, visit):
    visit("asv/index.html#/regressions?sort=2&dir=asc")
    page.locator("#regressions-body th.asc", has_text="Release").first.wait_for()
    assert "full_backward_hook" not in page.inner_text("#regressions-body")
    cells = page.locator("#regressions-body td:nth-child(3):visible").all_inner_texts()
    releases = [Version(cell.partition("..")[0]) for cell in cells]
    assert releases == sorted(releases) != sorted(releases, key=str)


def test_a_fault_is_not_still_in_a_release_that_lacks_its_api(page, visit):
    visit("scenarios/jit_freeze.html")
    assert "still in 2.16.0" not in page.inner_text("main")
    assert "2.16.0 removed torch.jit.trace" in page.inner_text("#found + table")
    assert f"--torch {BEGAN}" in page.inner_text("#reproduce")


def test_a_workarounds_small_leak_does_not_look_like_the_cases(page, visit):
    visit("scenarios/jit_freeze.html")
    colour = "element => getComputedStyle(element).backgroundColor"
    for table, mark in ((".matrix", f"td[title^='{BEGAN}']"), ("h3 + .facts", ".badge")):
        case, workaround = (
            page.locator(f"{table} tr", has_text=name).first.locator(mark)
            for name in ("trace_attribute", "drop_all_functions")
        )
        assert case.evaluate(colour) != workaround.evaluate(colour)
        assert case.inner_text() != workaround.inner_text()


def test_plots_can_be_read_on_a_phone(page, served):
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(f"{served}html/scenarios/jit_freeze.html")
    shown = page.eval_on_selector_all("figure img", "all => all.map(i => [i.currentSrc, i.width])")
    assert len(shown) == 2
    for address, width in shown:
        with urlopen(address) as response:
            picture = response.read().decode()
        drawn, font = re.search(r'viewBox="0 0 (\d+).*?font-size="(\d+)', picture).groups()
        assert int(font) * width / int(drawn) >= 12
        page.set_content(f'<body style="margin: 0">{picture}')
        assert all(box["left"] >= -1 and box["right"] <= 376 for box in page.evaluate(LABELS))


def test_a_model_has_figures_and_is_no_fault(page, visit):
    visit(f"index.html#torch-{BEGAN}")
    row = page.inner_text(".release.chosen .models tr:has-text('model_net')")
    assert f"200 ms ±2% 2.0 times that of {RELEASES[29]} 40 MiB 0.50 times" in " ".join(row.split())
    assert page.locator(".matrix tr", has_text="model_net").count() == 0
    visit("scenarios/model_net.html")
    with urlopen(page.evaluate("document.querySelector('figure img').currentSrc")) as plot:
        [line] = re.findall(r'<polyline points="(.*?)"', plot.read().decode())
    assert len(line.split()) == 3
    assert "no reported fault" in page.inner_text("#found + p")
    assert "--scenario model_net --device cpu --timings-only" in page.inner_text("#reproduce")
