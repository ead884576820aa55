"""Growth within one pass of validation, beside training that is healthy."""

import dataclasses

import pytest
from verdict.test_traces import load

from torchleak.measuring.results import record_of
from torchleak.support.units import GIB
from torchleak.trace.model import Ending, Exhaustion, Room
from torchleak.verdict.judge import judge


def long_validation(steps):
    """The recorded one, as if its pass had this many steps. Each keeps 36 KB."""
    trace = load("validation_too_long_to_fit")
    (process,) = trace.processes
    *outer, inner = process.running
    share = judge(trace).steps / steps
    process.running = (*outer, dataclasses.replace(inner, share_done=share))
    trace.room = Room(4 * GIB)
    return trace


@pytest.mark.parametrize(
    ("name", "source", "size"),
    [
        ("outputs_of_an_epoch", "optimizer", 90 * 36_000),
        ("outputs_of_validation", "model", 40 * 36_000),
    ],
)
def test_what_a_pass_lets_go_is_found_and_is_no_fault(name, source, size):
    verdict = judge(trace := load(name))
    assert (verdict.outcome, verdict.build_up.step_kind.source) == ("clean", source)
    assert verdict.build_up.size == pytest.approx(size, rel=0.1)
    assert any("`torchleak explain`" in note for note in record_of(trace, verdict).notes)


@pytest.mark.parametrize("name", ["healthy", "log", "replay_buffer", "short_test_pass"])
def test_a_level_program_has_none(name):
    assert judge(load(name)).build_up is None


@pytest.mark.parametrize(("steps", "outcome"), [(100_000, "clean"), (140_000, "leak")])
def test_it_is_a_fault_only_where_the_whole_pass_would_not_fit(steps, outcome):
    assert judge(long_validation(steps)).outcome == outcome


def test_a_pass_of_unknown_length_is_not_projected():
    trace = long_validation(10**8)
    trace.processes[0].running = ()
    assert judge(trace).outcome == "clean"


def test_growth_that_is_tolerated_is_not_projected():
    trace = long_validation(10**8)
    trace.policy = dataclasses.replace(trace.policy, tolerate=40_000)
    assert judge(trace).outcome == "clean"


@pytest.mark.parametrize(("factor", "outcome"), [(1, "error"), (100, "leak")])
def test_running_out_is_laid_at_a_pass_that_had_piled_up_much(factor, outcome):
    trace = long_validation(1000)
    for series in trace.processes[0].series:
        if series.step_kind.loop == trace.processes[0].running[-1].loop:
            heap = series.samples["heap"]
            series.samples["heap"] = [heap[0] + factor * (value - heap[0]) for value in heap]
    trace.ending = Ending("failed", "ran out", Exhaustion("host", "ran out of memory"))
    assert judge(trace).outcome == outcome
