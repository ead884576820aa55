"""A fault that is a raised time or peak, in the history and in `list`."""

import json
import runpy

import pytest
from site_world import HEAVY, ROOT, in_turns, keep, keep_series, record

from torchleak.history.change import LEAST_RISE, against_earlier
from torchleak.history.load import load_history
from torchleak.history.observation import Observation
from torchleak.report import wording
from torchleak.site.reproduce import recipes
from torchleak.support.estimate import Estimate
from torchleak.support.units import MIB

GLYPHS = {"raised": "R", "not raised": "=", "inconclusive": "?"}
UNSTEADY = Estimate(1.3, 0.9, 1.7, is_steady=False)


@pytest.fixture(autouse=True)
def heavy(shipped):
    (shipped / "repro" / "heavy.py").write_text(HEAVY)


def keep_peaks(mebibytes, variant="copying"):
    for release, peak in mebibytes.items():
        keep(in_turns(release, 1.0, work=peak * MIB, scenario="heavy", variant=variant))


def copying():
    return next(s for s in load_history().machines[0].series if s.variant == "copying")


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        pytest.param([1, 1, 3, 3, 1], "==RR=", id="introduced and fixed"),
        pytest.param([3, 3, 1, 1], "====", id="older than an optimisation"),
        pytest.param([3, 1, 3], "==R", id="an optimisation is lost"),
        pytest.param([1.07**n for n in range(12)], "=" * 12, id="drift"),
        pytest.param([1, 1.2, 1.45, 1.45], "==RR", id="in two steps"),
        pytest.param([1, 1.3, 1.3], "=RR", id="slight, and all that there is"),
        pytest.param([1, 1.3, 1.3, 6, 1.4], "===R=", id="slight, beside a steep one"),
        pytest.param([1, 50, 4, 1], "=RR=", id="mended by halves"),
        pytest.param([1, UNSTEADY, 1], "=?=", id="too unsteady to tell"),
        pytest.param([1, UNSTEADY.scaled(3)], "=R", id="unsteady, and far beyond it"),
        pytest.param([1, Estimate.around(1.5, 1)], "==", id="within noise"),
        pytest.param([0, 2], "=R", id="from nothing"),
        pytest.param([3], "?", id="nothing to compare with"),
    ],
)
def test_a_cost_is_raised_only_well_above_an_earlier_release(times, expected):
    estimates = (t if isinstance(t, Estimate) else Estimate.around(t, t / 100) for t in times)
    timeline = {
        str(n): Observation("inconclusive", release=str(n), metric="time", estimate=estimate)
        for n, estimate in enumerate(estimates)
    }
    costs = against_earlier(timeline, LEAST_RISE["time"])
    assert "".join(GLYPHS[cost.verdict] for cost in costs.values()) == expected


def test_a_regression_is_dated_only_as_closely_as_it_was_timed():
    keep_peaks({"2.1.2": 50, "2.5.0": 200, "2.5.1": 200, "2.6.0": 70})
    series = copying()
    [span] = series.spans
    assert (span.first, span.last) == ("2.5.0", "2.5.1")
    assert wording.introduced(series, span) == "after 2.1.2, by 2.5.0"
    assert wording.fixed(series, span) == "in 2.6.0; still 1.40 times that of 2.1.2"


def test_list_gives_the_rise_and_what_is_not_timed(torchleak):
    keep_peaks({"2.4.1": 50, "2.5.0": 150, "2.5.1": 150, "2.6.0": 50})
    keep_peaks({"2.5.1": 60}, "in_place")
    keep(record("2.5.1", "clean", "heavy"), record("2.5.1", "clean", "heavy", variant="sorting"))
    out = " ".join(torchleak("list", "--torch", "2.5.1")[1].split())
    assert "Faults in 1 of 1 case." in out
    assert "heavy [copying]: higher peak, 3.0 times (150 MiB, against 50 MiB on 2.4.1)" in out
    assert "nearest release without it: 2.6.0 or 2.4.1" in out
    assert "in_place (60 MiB, 0.40 times the case's) warning: It overwrites." in out
    assert "Not timed, so it is not known if the cost is raised: heavy [sorting] on cpu" in out

    [machine] = json.loads(torchleak("list", "--torch", "2.5.1", "--json")[1])["machines"]
    [raised] = machine["regressions"]
    assert (raised["figure"], raised["ratio"], raised["baseline"]["torch"]) == ("peak", 3, "2.4.1")
    assert (raised["warnings"], machine["faults"]) == ({"in_place": "It overwrites."}, [])


@pytest.mark.parametrize(("control", "shared"), [(140, True), (70, False)])
def test_a_rise_that_the_control_shares_is_not_put_down_to_the_mechanism(control, shared):
    keep_peaks({"2.4.1": 50, "2.5.0": 150})
    keep_peaks({"2.4.1": 50, "2.5.0": control}, "viewing")
    [known] = load_history().machines[0].faults("2.5.0")
    assert known.control_has_it == shared


def test_a_clean_verdict_says_nothing_of_a_cost_but_a_leak_still_shows():
    keep_series({"2.4.1": "unsupported", "2.5.0": "clean"}, scenario="heavy")
    series = copying()
    assert [series.on(r).verdict for r in ("2.4.1", "2.5.0")] == ["unsupported", "not timed"]
    assert wording.status(series) == "not timed"
    history = load_history()
    [recipe] = recipes(history.machines[0], history.targets[1])
    assert recipe.commands == ["torchleak bisect heavy --metric peak"]
    keep_series({"2.5.1": 900}, scenario="heavy")
    assert wording.headline(copying().on("2.5.1")) == "leak 900 B/step"


def test_the_readmes_picture_has_the_rise():
    keep_peaks({"2.4.1": 50, "2.5.0": 150})
    script = runpy.run_path(str(ROOT / "scripts" / "render_matrix.py"))
    [axes] = script["draw"](load_history().machines[0]).axes
    texts = {text.get_text() for text in axes.texts}
    assert {"P", "higher peak", "began in 2.5.0, up to 3.0 times"} <= texts
