"""On aarch64, torch 2.10 took its tensors out of the heap counter's sight. That is no fix."""

from pathlib import Path

import pytest
from site_world import keep, record

from torchleak.bisection.evidence import Evidence
from torchleak.history.change import Span
from torchleak.history.comparison import compare
from torchleak.history.load import load_history
from torchleak.history.observation import observe

BLIND = {"details": {"blind_counter": "heap"}}


@pytest.mark.parametrize(
    ("before", "its_fields", "after", "is_fix"),
    [
        ("cycle", {}, "clean", False),
        (8000, {}, 300, False),
        (8000, {}, "clean", False),
        (1 << 20, {}, "clean", True),
        (300, BLIND, "clean", True),
        (512, {"counter": "device_allocated"}, "clean", True),
    ],
    ids=["cycle", "shrinks", "small", "plain to see", "both blind", "on the device"],
)
def test_only_a_fault_that_would_have_shown_is_fixed(before, its_fields, after, is_fix):
    records = {
        "2.9.1": record("2.9.1", before, **its_fields),
        "2.10.0": record("2.10.0", after, **BLIND),
    }
    evidence = Evidence(list(records), {release: observe(r) for release, r in records.items()})
    assert evidence.ranges() == [Span(["2.9.1"], None, "2.10.0" if is_fix else None)]
    assert evidence.skipped == ([] if is_fix else ["2.10.0"])

    keep(*records.values())
    (machine,) = load_history(Path("results")).machines
    [(series, change)] = (c for c in compare(machine, *records).changes.items() if c[0].records)
    assert change.kind == ("ceased" if is_fix else "not_compared")
    assert series.spans[0].is_relieved == is_fix
    assert bool(series.nearest_without(change.before)) == is_fix
