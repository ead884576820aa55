"""The judge, on the recorded traces of programs whose answer is known."""

import dataclasses
import gzip
from bisect import bisect_right
from pathlib import Path

import msgspec
import pytest
from verdict.programs import KNOWN

from torchleak.measuring.results import record_of
from torchleak.measuring.trace_file import SavedTrace
from torchleak.trace.model import Census, Weighed
from torchleak.verdict.judge import judge
from torchleak.verdict.stages import stages_of

FAULTY = [name for name, known in KNOWN.items() if known.counter]


def load(name):
    content = gzip.decompress((Path(__file__).with_name("traces") / f"{name}.json.gz").read_bytes())
    return msgspec.json.decode(content, type=SavedTrace).trace


def faults_of(trace):
    return {(fault.kind, fault.counter) for fault in judge(trace).faults}


@pytest.mark.parametrize("name", KNOWN)
def test_the_answer(name):
    known, record = KNOWN[name], record_of(trace := load(name), judge(trace))
    assert record.verdict == known.verdict, record.reason
    assert record.counter == known.counter or not known.counter
    if known.size:
        found = record.plateau_bytes or record.bytes_per_step
        assert found == pytest.approx(known.size, rel=0.15)


def test_every_fault_is_listed():
    assert [fault.kind for fault in judge(load("leak_and_cycle")).faults] == ["leak", "cycle"]


def test_a_tolerated_fault_hides_no_other():
    trace = load("leak_and_cycle")
    trace.policy = dataclasses.replace(trace.policy, tolerate=8000)
    verdict = judge(trace)
    assert (verdict.outcome, verdict.allowances[0].cause) == ("cycle", "tolerated")


def add_harmless_growth(trace, cause, rate):
    """To every stage: in its readings, and in the censuses that would have weighed it."""
    for process in trace.processes:
        for stage in stages_of(trace, process):
            steps, times, kind = stage.lead.samples["step"], stage.lead.times, stage.lead.step_kind
            for series in process.series:
                done = [steps[max(0, bisect_right(times, time) - 1)] for time in series.times]
                for name in ("heap", "rss"):
                    column = series.samples[name]
                    series.samples[name] = [n + rate * d for n, d in zip(column, done, strict=True)]
            if sum(census.step_kind == kind for census in process.censuses) < 2:
                process.censuses += [Census(kind, step, {}) for step in (1, steps[-1])]
            for census in (each for each in process.censuses if each.step_kind == kind):
                fill = {"length": census.step, "limit": 200_000} if cause == "limited" else {}
                census.owners["added"] = Weighed(cause, {"heap": rate * census.step}, **fill)
                if cause == "log" and (gathered := census.owners.get("gathered")):
                    gathered.amounts["heap"] += rate * census.step
    return trace


HARMLESS = [("log", 40), ("log", 4000), ("records", 60), ("limited", 50_000)]


@pytest.mark.parametrize(("cause", "rate"), HARMLESS)
@pytest.mark.parametrize("name", FAULTY)
def test_harmless_growth_removes_no_fault(name, cause, rate):
    assert faults_of(add_harmless_growth(load(name), cause, rate)) >= faults_of(load(name)) != set()


@pytest.mark.parametrize(("cause", "rate"), HARMLESS)
@pytest.mark.parametrize("name", sorted(KNOWN.keys() - FAULTY))
def test_harmless_growth_makes_no_fault(name, cause, rate):
    assert faults_of(add_harmless_growth(load(name), cause, rate)) == set()


@pytest.mark.parametrize("name", KNOWN)
def test_a_slower_machine_gives_the_same_verdict(name):
    trace = load(name)
    for series in (series for process in trace.processes for series in process.series):
        series.times = [5 * time for time in series.times]
    assert judge(trace).outcome == KNOWN[name].verdict


@pytest.mark.parametrize("name", KNOWN)
def test_a_trace_that_is_cut_anywhere_can_be_judged(name):
    for count in (1, 2, 3, 6, 7, 20):
        trace = load(name)
        for process in trace.processes:
            for series in process.series:
                series.times = series.times[:count]
                series.samples = {key: column[:count] for key, column in series.samples.items()}
            process.censuses = [each for each in process.censuses if each.step < count]
        assert record_of(trace, judge(trace)).reason
