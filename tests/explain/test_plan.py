import pytest

from torchleak.explain.plan import census_marks, last_marks, plan_marks
from torchleak.explain.sites import growing_sites, steady_rates
from torchleak.protocol.findings import AllocationTrace, Frame, LiveStack
from torchleak.support.units import MIB
from torchleak.targets.target import Target


def samples(curve, end=2500):
    steps = [*range(min(50, end)), *range(50, end, 25), end]
    return {"step": steps, "heap": [curve(step) for step in steps]}


def test_a_steady_leak_is_traced_early_and_briefly():
    marks = plan_marks(samples(lambda step: 4000 * step), "heap", 4000)
    assert marks == [3, 13, 23, 33, 43]


def test_tracing_waits_for_a_cache_to_fill():
    curve = samples(lambda step: 4000 * step + 50_000 * min(step, 1200))
    assert 1200 <= plan_marks(curve, "heap", 4000)[0] <= 1250


def test_each_window_holds_a_leak_that_comes_on_one_step_in_50():
    marks = plan_marks(samples(lambda step: MIB * (step // 50)), "heap", MIB / 50)
    assert (marks[1] - marks[0]) % 50 == 0


def test_only_troughs_are_compared_where_the_verdict_rests_on_them():
    steps = [0, 1, 2, 38, 75, 112, 149, 186]
    heap = [4000 * step + MIB * (step > 38) for step in steps]
    assert plan_marks({"step": steps, "heap": heap}, "heap", 4000) == [75, 112, 149]


def test_a_large_leak_is_not_left_to_pile_up():
    marks = plan_marks(samples(lambda step: 40 * MIB * step, end=26), "heap", 40 * MIB)
    assert marks[-1] <= 8


@pytest.mark.parametrize("end", range(2, 20))
def test_marks_stay_within_a_short_run(end):
    marks = census_marks(last_marks(end))
    assert len(marks) == 3
    assert 0 <= marks[0] < marks[-1] <= end


@pytest.mark.parametrize(
    ("live", "rate"),
    [
        ([0, 100, 200, 300, 400], 10),
        ([500, 500, 500, 500, 500], 0),
        ([0, 0, 9000, 9000, 9000], 0),
        ([0, 900, 0, 900, 0], 0),
        ([0, 100, 9200, 9300, 9400], 10),
    ],
)
def test_only_steady_growth_has_a_rate(live, rate):
    assert steady_rates(live, [0, 10, 20, 30, 40])[0] == rate


@pytest.mark.parametrize("measured", [10, 30])
def test_a_lump_counts_only_if_the_untraced_run_had_it_too(measured, tmp_path):
    target = Target("train", tmp_path / "train.py", "scenario", "", "1")
    stacks = [LiveStack("heap", (), [0, 100, 1000, 1100, 1200])]
    trace = AllocationTrace([0, 10, 20, 30, 40], stacks)
    (site,), _ = growing_sites(trace, {"heap": measured}, target)
    assert (site.bytes_per_step, site.in_user_code) == (measured, False)


def test_a_site_is_the_innermost_frame_of_the_users(tmp_path):
    path = tmp_path / "train.py"
    target = Target("train", path, "scenario", "outer()\ninner()\n", "1")
    frames = (
        Frame("step", str(path), 1, "user"),
        Frame("helper", str(path), 2, "user"),
        Frame("forward", "linear.py", 9, "library"),
        Frame("malloc", "", 0, "native"),
    )
    stacks = [LiveStack("heap", frames, [0, 500, 1000])]
    (site,), _ = growing_sites(AllocationTrace([0, 10, 20], stacks), {"heap": 100}, target)
    assert (site.line, site.source, site.bytes_per_step, site.share) == (2, "inner()", 50, 0.5)
    assert [frame.function for frame in site.stack] == ["step", "helper", "forward", "malloc"]
