"""One published site and one browser, for the tests of torchleak's own pages."""

import re
import shutil
import threading

import pytest
from site_world import (
    HEAVY,
    MODEL,
    ROOT,
    import_timing,
    in_turns,
    keep,
    keep_series,
    make_checkout,
    record,
)

from torchleak.records.own_results import AsvDescription, AsvRow, OwnResult, keep_own
from torchleak.releases.table import all_releases
from torchleak.site.build import publish
from torchleak.support.server import open_server
from torchleak.support.units import MIB

RELEASES = [release.version for release in all_releases()][-41:]
BEGAN, FIXED = RELEASES[30], RELEASES[33]
BUILD = "9.0.0.dev20270104+cpu"
MARKUP = "<img src=x class=planted>$\\bad{$"
ODD_NAME = "odd <b class=planted> & name"
ODD_SOURCE = f"""{MARKUP + chr(10) * 2 + MARKUP!r}
VARIANTS = {{{MARKUP!r}: {{"about": {MARKUP!r}}}}}
UPSTREAM = {{
    "url": "javascript:void(0)", "claim": {MARKUP!r}, "device": "mps", "symptoms": [{MARKUP!r}]
}}
def step(): pass  # </code></pre>{MARKUP}
"""


def keep_own_benchmark(results):
    own = AsvDescription("mine.track_it", MARKUP, "track", MARKUP, "1", [MARKUP], [[MARKUP, "2"]])
    for number, release in enumerate(RELEASES[:2]):
        keep_own(results, "laptop", release, [OwnResult(own, AsvRow(1, 1.0, [number + 1, 5]))])


def keep_reported_scenarios(folder):
    """The catalogue's own files, with invented records."""
    for name in [
        "attention_math_upcast",
        "backward_create_graph",
        "compile_closure_cells",
        "conv_softmax",
        "copy_cast",
        "full_backward_hook",
        "jit_freeze",
        "maxpool2d",
        "requires_grad_alias",
    ]:
        shutil.copy(ROOT / "repro" / f"{name}.py", folder / "repro")
    keep(record(BEGAN, "clean", "copy_cast"), record(BEGAN, "clean", "maxpool2d"))
    for variant in ("trace_attribute", "script_freeze"):
        keep(record(BEGAN, 16_000_000, "jit_freeze", variant=variant))
    keep(record(BEGAN, 1500, "jit_freeze", variant="drop_all_functions"))
    keep(record("2.16.0", 16_000_000, "jit_freeze"))
    keep_series({"2.3.0": 260_000, "2.3.1": 339, "2.5.1": 339}, scenario="compile_closure_cells")
    keep_series({"2.3.1": 338, "2.5.1": 338}, scenario="compile_closure_cells", variant="passed")
    on_stand_in = {"device": "nullcuda", "size": "report", "details": {"follow_up": "fits"}}
    stranded = {"stranded_bytes": 3968 * MIB, "counter": "device_reserved", **on_stand_in}
    for variant in ("native_softmax", "scale_after_conv"):
        keep(record(BEGAN, "fragmentation", "conv_softmax", variant=variant, **stranded))
    keep(record(BEGAN, "clean", "conv_softmax", variant="scale_in_call", **on_stand_in))


def keep_raised_costs(folder):
    """The peak is three times as high from BEGAN, until FIXED."""
    (folder / "repro" / "heavy.py").write_text(HEAVY)
    for release in RELEASES[28:35]:
        work = (150 if release in RELEASES[30:33] else 50) * MIB
        keep(in_turns(release, 0.5, work=work, scenario="heavy"))
        keep(
            record(release, "clean", "heavy"), record(release, "clean", "heavy", variant="sorting")
        )


def keep_rise_that_has_gone():
    """It ends in a fall too small to be a step of its own."""
    for release, ms in zip(RELEASES[-7:], (3.85, 3.86, 4.2, 4.21, 4.22, 4.21, 3.97), strict=True):
        keep(in_turns(release, ms / 1000, 0.01, scenario="full_backward_hook"))


def keep_model(folder):
    (folder / "repro" / "model_net.py").write_text(MODEL)
    for release, seconds, work in (
        (RELEASES[25], 0.1, 80),
        (RELEASES[29], 0.1, 80),
        (BEGAN, 0.2, 40),
    ):
        keep(in_turns(release, seconds, work=work * MIB, scenario="model_net"))


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    folder = make_checkout(tmp_path_factory.mktemp("checkout"))
    (folder / "repro" / f"{ODD_NAME}.py").write_text(ODD_SOURCE)
    metal = folder / "repro" / "metal.py"
    metal.write_text(metal.read_text().replace("A Metal", "<b class=planted>A Metal"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("TORCHLEAK_MACHINE", "laptop")
        keep_series({r: "clean" if n < 30 else 900 for n, r in enumerate(RELEASES)})
        keep_series(dict.fromkeys(RELEASES, "clean"), variant="cleared")
        keep_series({BEGAN: 512}, device="nullcuda")
        keep_series({RELEASES[0]: "unsupported", BEGAN: "clean"}, scenario="metal")
        keep(record(RELEASES[1], "error", "metal", reason=f'">{MARKUP}'))
        keep(record(BEGAN, 900, ODD_NAME, reason=MARKUP), import_timing(BEGAN, 1.5))
        keep_series({BEGAN: "clean"}, machine="laptop")
        keep_series({BEGAN: "unsupported"}, machine=ODD_NAME)
        keep_own_benchmark(folder / "results")
        keep_reported_scenarios(folder)
        keep_raised_costs(folder)
        keep_model(folder)
        keep_rise_that_has_gone()
        keep_series({"2.9.1": "clean", "2.10.0": 4000}, scenario="backward_create_graph")
        keep(record(BEGAN, 130_000, "requires_grad_alias"))
        build = {"build": "external", "build_id": "0123abcd"}
        keep(record(BUILD, "clean", **build), record(BUILD, 70_000, "metal", **build))
        keep(in_turns(BUILD, 0.4, scenario="model_net", **build))
        publish()
    return folder


@pytest.fixture(scope="session")
def served(checkout):
    with open_server(checkout, 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.url
        server.shutdown()


@pytest.fixture(params=["served", "from disk"])
def site(request, checkout, served):
    return f"{served}html/" if request.param == "served" else f"{checkout.as_uri()}/html/"


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright runs, no other test can have an event loop."""
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture(scope="module")
def browser_tab(browser, served):
    """With what went wrong in it: a console error, or a request that would leave the site."""
    problems = []

    def refuse(route):
        problems.append(f"outside request: {route.request.url}")
        route.abort()

    tab = browser.new_page()
    tab.set_default_timeout(120_000)
    tab.route(re.compile(f"^(?!file:|{re.escape(served)})"), refuse)
    tab.on("console", lambda message: message.type == "error" and problems.append(message.text))
    tab.on("pageerror", lambda error: problems.append(str(error)))
    return tab, problems


@pytest.fixture
def page(browser_tab):
    tab, problems = browser_tab
    tab.goto("about:blank")
    tab.set_viewport_size({"width": 1280, "height": 800})
    tab.emulate_media(color_scheme="light")
    problems.clear()
    yield tab
    assert problems == []


@pytest.fixture
def visit(page, checkout):
    return lambda address: page.goto(f"{checkout.as_uri()}/html/{address}")
