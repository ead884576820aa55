"""Which changes of a line count as steps, and so reach the Regressions page."""

import math
from itertools import pairwise

import pytest
from asv.step_detect import detect_regressions
from hypothesis import given
from hypothesis import strategies as st

from torchleak.asv_plugin.levels import steps_of
from torchleak.support.estimate import LEAST_CHANGE, Estimate


def timed(value, spread=0.02):
    return Estimate.around(value, value * spread)


def listed(*figures):
    """The positions of the two releases of each entry."""
    points = dict(
        enumerate(each if isinstance(each, Estimate) else timed(each) for each in figures)
    )
    _, _, rises = detect_regressions(steps_of(points, LEAST_CHANGE, "time"), LEAST_CHANGE)
    return [rise[:2] for rise in rises or []]


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        ((1, 1, 1.15, 1.15), [(1, 2)]),
        ((1, 2), [(0, 1)]),
        ((1, 1, 1, 1, 1, 3), [(4, 5)]),
        ((1, 1, 2, 2, 4, 4), [(1, 2), (3, 4)]),
        ((1, 1, 4, 4, 2, 2), [(1, 2)]),
        ((1, 1, timed(1.5, 0.6), 2, 2), [(1, 3)]),
        ((1, 1, 1.06, 1.12, 1.12), [(1, 3)]),
        ((1, 2, 4), [(0, 1), (1, 2)]),
        ((1, 1, 1.11, 1.25, 1.25), [(1, 3)]),
        ((1,) * 4 + (1.11,) * 4, [(3, 4)]),
        ((1.05, 1, 1.05, 1, 1, 1.14, 1.2, 1.14, 1.14), []),
        ((1.85, 1.77, 1.9, 1.84, 1.49, 1.52, 1.75, 1.95, 1.89, 1.78, 1.9, 1.8), []),
        ((1, 1, 1.07, 1.07), []),
        ((1, 1, 1.3, 1.06, 1.06), []),
        ((1, 1, 0.88, 1.055, 1.055), []),
        ((1, 1, 1.11, 1.06, 1.06, 1.06), []),
        ((1, 1, timed(1.5, 0.4), timed(1.5, 0.4)), []),
        ((1, 1, 1, 1.15), []),
        ((1, 1, 0.7, 1, 1), []),
        ((1, 1, 2, 2, 1, 1), []),
        ((*(timed(ms, 0.01) for ms in (3.85, 3.86, 4.2, 4.21, 4.22, 4.21, 3.97)),), []),
        ((*(timed(ms, 0.01) for ms in (3, 3, 3.85, 3.86, 4.2, 4.21, 4.22, 3.97)),), [(1, 2)]),
        ((Estimate(1, -math.inf, math.inf), Estimate(3, -math.inf, math.inf)), []),
    ],
)
def test_only_a_rise_that_is_beyond_noise_and_still_there_is_listed(figures, expected):
    assert listed(*figures) == expected


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ((129, 129, 183, 1617, 1691), [(2, 3)]),
        ((129, 129, 183), []),
        ((129, 129, 183, 183), [(1, 2)]),
        ((129, 129, 300), [(1, 2)]),
        ((0, 0, 32), [(1, 2)]),
    ],
)
def test_a_leak_that_is_larger_in_one_release_alone_is_listed_once_it_has_doubled(rates, expected):
    points = {at: Estimate(rate, rate, rate) for at, rate in enumerate(rates)}
    _, _, rises = detect_regressions(steps_of(points, 0.25, "leak"), 0.25)
    assert [rise[:2] for rise in rises or []] == expected


@given(st.lists(st.builds(timed, st.floats(1, 2), st.floats(0, 0.3)), min_size=1, max_size=12))
def test_the_releases_at_a_steps_edge_differ_beyond_noise(figures):
    for before, after in pairwise(steps_of(dict(enumerate(figures)), LEAST_CHANGE)):
        one, other = figures[before.right - 1], figures[after.left]
        assert one.is_worse_than(other) or other.is_worse_than(one)
