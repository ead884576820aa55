from collections import UserDict
from pathlib import Path
from types import SimpleNamespace

import pytest

from torchleak.probe.peak.batch_sizes import LargestBatches
from torchleak.probe.peak.step_sizes import SizeSeries, larger_item_is_ahead, longer_line_is_ahead


class Array:
    shape, dtype = (), "float32"

    def __init__(self, *shape):
        self.shape = shape


def looked_through(batches):
    largest = LargestBatches()
    for batch in batches:
        largest.add(batch)
    return largest


@pytest.mark.parametrize(
    "batch_of",
    [
        lambda n: n,
        lambda n: "x" * n,
        lambda n: [0] * n,
        lambda n: (Array(8, n), Array(8)),
        lambda n: UserDict(ids=Array(8, n)),
        lambda n: SimpleNamespace(store={"nodes": Array(n, 3)}),
        lambda n: [{"image": Array(3, n, n)}] * 8,
    ],
)
def test_the_largest_batch_is_found_in_any_structure(batch_of):
    largest = looked_through(map(batch_of, [20] * 30 + [90] + [20] * 9))
    assert [kept.number for kept in largest.largest(steps_vary=False)] == [31]
    assert largest.can_explain_steps


def test_the_longest_batch_is_kept_beside_the_one_with_most_elements():
    largest = looked_through([Array(8, 10), Array(2, 50), Array(16, 10), Array(8, 10)])
    assert [kept.number for kept in largest.largest(steps_vary=True)] == [2, 3]


def test_labels_names_and_a_short_last_batch_are_no_variation():
    batches = [(Array(8, 3), n % 7, "x" * (n % 3)) for n in range(40)] + [(Array(5, 3), 0, "")]
    largest = looked_through(batches)
    assert not largest.can_explain_steps
    assert largest.largest(steps_vary=False) == []


@pytest.mark.parametrize(
    ("passes", "expected"),
    [
        ([[100] * 9], "constant"),
        ([[100, 100, 40], [100, 100]], "constant"),
        ([[100, 100, 300] * 3], "constant"),
        ([[100, 100, 300, 100]], "varied"),
        ([[100, 40]], "varied"),
        ([list(range(1000, 1030))], "varied"),
        ([[100] * 200 + [900] + [100] * 2000], "varied"),
        ([[100, 300, 200], [250]], "one_pass"),
        ([[100, 300, 200], [300, 200, 100], [100]], "passes_agree"),
        ([[100] * 3, [200] * 3, [300]], "varied"),
    ],
)
def test_steps_that_vary_need_a_whole_pass(passes, expected):
    series = SizeSeries(0)
    for number, sizes in enumerate(passes):
        for size in sizes:
            series.add(size, number)
    assert series.variation == expected


@pytest.mark.parametrize(("last", "expected"), [(900, True), (12, False)])
def test_a_longer_line_is_seen_ahead_in_a_file_that_is_open(last, expected):
    Path("texts.txt").write_text("".join("x" * n + "\n" for n in [10] * 50 + [last]))
    with Path("texts.txt").open() as file:
        next(file)
        assert longer_line_is_ahead(5) is expected
        assert len(list(file)) == 50


def test_a_larger_item_is_seen_ahead_in_a_list_that_is_indexed():
    lengths = [128] * 50 + [8192] + [128] * 46
    assert larger_item_is_ahead([10 / len(lengths)])
    assert not larger_item_is_ahead([60 / len(lengths)])
