import random

import pytest

from torchleak.support.estimate import Estimate, estimate_in_turns, estimate_median


@pytest.mark.parametrize(("count", "low", "high"), [(6, 1, 6), (9, 2, 8), (25, 8, 18)])
def test_the_interval_is_the_sign_tests(count, low, high):
    found = estimate_median(range(1, count + 1))
    assert (found.low, found.high, found.is_steady) == (low, high, False)


def test_too_few_samples_are_never_steady():
    assert not estimate_median([1.0] * 5).is_steady
    assert estimate_median([1.0] * 6).is_steady


def test_worse_is_beyond_the_noise_and_beyond_a_few_percent():
    base = Estimate(100, 99, 101)
    assert Estimate(110, 107, 113).is_worse_than(base)
    assert not base.is_worse_than(Estimate(110, 107, 113))
    assert not Estimate(150, 100, 200).is_worse_than(base)
    assert not Estimate(104, 103, 105).is_worse_than(base)


def test_drift_cancels():
    chance = random.Random(0)
    moods = [chance.uniform(1, 3) for _ in range(25)]
    first, same, slower = estimate_in_turns(
        [[mood * cost * chance.gauss(1, 0.02) for mood in moods] for cost in (1, 1, 1.1)]
    )
    assert slower.is_steady and slower.is_worse_than(first) and slower.is_worse_than(same)
    assert not same.is_worse_than(first) and not first.is_worse_than(same)
    assert slower.value / first.value == pytest.approx(1.1, abs=0.02)
