import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchleak.measuring.peak_rule import PeakProgress
from torchleak.peak.largest import bracket, next_number
from torchleak.protocol.peak import Stepped
from torchleak.trace.model import Limits
from torchleak.trace.steps import Loop, LoopProgress, StepKind


def search(low, high, need, room, fits_up_to):
    needs = {}
    while (n := next_number(low, high, needs, room)) is not None:
        assert low <= n <= high and n not in needs
        needs[n] = need(n) if n <= fits_up_to else None
    return bracket(low, high, needs)[0], needs


@given(st.integers(0, 50), st.integers(0, 5000), st.integers(-1, 6000), st.integers(0, 3))
def test_the_answer_was_seen_to_fit_and_the_next_to_fail(low, span, limit, power):
    high = low + span
    found, needs = search(low, high, lambda n: 7 + n**power, 7 + 1000**power, limit)
    assert found == max(low - 1, min(limit, high))
    assert found < low or needs[found] is not None
    assert found == high or needs[found + 1] is None
    assert len(needs) <= 9 + span.bit_length()


def test_memory_that_is_linear_takes_four_runs():
    found, needs = search(1, 4096, lambda n: 500 + 30 * n, 16_000, 516)
    assert (found, list(needs)) == (516, [1, 4, 516, 517])


def steps_followed(sources, *, running=(), hurried=False, mentions=False, **limits):
    """Each step takes a second, and the budget is two."""
    course = PeakProgress(Limits(budget=2, **limits), is_short_run=hurried)
    for number, source in enumerate(sources, 1):
        step = Stepped(StepKind(source), number, running, source == "model", True, mentions)
        if course.is_enough_with(step, number):
            return number
    return None


TRAINING = ["optimizer"] * 50
EPOCH = Loop("train.py", 2, around=Loop("train.py", 1))


@pytest.mark.parametrize(
    ("sources", "options", "expected"),
    [
        (TRAINING, {}, 3),
        (TRAINING, {"min_steps": 7}, 7),
        (["backward"] * 8 + TRAINING, {}, 11),
        (["model"] * 4 + TRAINING, {}, 7),
        (["model"] * 80 + TRAINING, {"running": (LoopProgress(EPOCH, 35),)}, 83),
        (["model"] * 80 + TRAINING, {}, 31),
        (TRAINING[:9] + ["model"] * 5 + TRAINING, {"mentions": True}, 15),
        (TRAINING[:9] + ["model"] * 5 + TRAINING, {"running": (LoopProgress(EPOCH, 5),)}, 15),
        (TRAINING, {"running": (LoopProgress(EPOCH, 500),)}, 3),
        (TRAINING, {"mentions": True}, 31),
        (TRAINING, {"mentions": True, "hurried": True}, 3),
        (TRAINING, {"mentions": True, "max_steps": 10}, 10),
    ],
)
def test_it_waits_for_the_optimizer_and_for_validation(sources, options, expected):
    assert steps_followed(sources, **options) == expected


def test_the_time_to_compile_a_first_evaluation_is_not_counted():
    progress = PeakProgress(Limits(budget=2))
    for number, now in enumerate((0, 200, 201, 202, 203)):
        step = Stepped(StepKind("model"), number, (), True, True, True)
        assert not progress.is_enough_with(step, now)
    assert progress.awaits_optimizer


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"variation": "varied", "running": (LoopProgress(EPOCH, 40),)}, 21),
        ({"variation": "varied", "running": (LoopProgress(EPOCH, 500),)}, 3),
        ({"variation": "varied"}, 31),
        ({"variation": "passes_agree"}, 3),
        ({"running": (LoopProgress(Loop("train.py", 1), 2),)}, 7),
        ({"awaits_largest": True}, 91),
    ],
)
def test_it_waits_for_a_whole_pass_only_where_one_can_be_had(fields, expected):
    course = PeakProgress(Limits(budget=2))
    step = Stepped(StepKind("optimizer"), 1, (), False, True, False)
    step = dataclasses.replace(step, **fields)
    assert next(n for n in range(1, 200) if course.is_enough_with(step, n)) == expected
