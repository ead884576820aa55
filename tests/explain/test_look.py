"""A look's bounds, and how it divides what it finds among holders."""

import collections
import itertools
import sys
import types

import numpy
import pytest

from torchleak.measuring.holders import holders_seen, limits_reached
from torchleak.measuring.looks import objects_that_fit
from torchleak.probe.explain import outsized
from torchleak.probe.explain.bounded_graph import BoundedGraph
from torchleak.probe.explain.look import Bounds, take_look
from torchleak.probe.explain.roots import Root, Roots
from torchleak.support.units import MIB
from torchleak.trace.model import Room

FEW, SOME, ALL = 8_000, 100_000, 10**9


def roots(variables):
    return Roots([Root("main", "user", variables)], [types.SimpleNamespace])


def look(most=ALL, spent=0.0, **variables):
    return take_look(roots(variables), Bounds(most, lambda: spent, True))


def sizes(found):
    return {holder.chain[0]: holder.bytes for holder in found.holders}


def records(count):
    return [{"name": f"record {n}", "blob": bytes(100 + n % 200)} for n in range(count)]


SHARED = bytes(20 * MIB)
LARGE = {
    "records": lambda: records(10_000),
    "each refers to one large object": lambda: [(SHARED, bytes(999)) for _ in range(10_000)],
    "few objects, many times": lambda: [bytes(MIB + n) for n in range(20)] * 1000,
    "keys and values": lambda: {n + 1000: bytes(500 + n % 2) for n in range(20_000)},
    "a queue": lambda: collections.deque(records(10_000)),
    "a set": lambda: {str(n) * 50 for n in range(10_000, 30_000)},
    "many lists": lambda: [[bytes(99) for _ in range(3000)] for _ in range(10)],
}


@pytest.mark.parametrize("kind", LARGE)
def test_a_sample_stands_for_a_large_collection(kind):
    data = LARGE[kind]()
    sampled, whole = look(FEW, data=data), look(data=data)
    assert sum(sizes(sampled).values()) == pytest.approx(sum(sizes(whole).values()), rel=0.1)
    assert sampled.is_whole and sampled.holders[0].is_estimate and not whole.holders[0].is_estimate


def among_small_entries(entry):
    small = [[n] for n in range(50_000)]
    return [*small[:20_000], entry, *small[20_000:]]


OUTSIZED = {
    "bytes": lambda: bytes(64 * MIB),
    "an array": lambda: numpy.empty(8 * MIB),
    "in a record": lambda: types.SimpleNamespace(batch={"x": bytearray(64 * MIB)}),
    "a long list": lambda: [bytes(300) for _ in range(180_000)],
}


@pytest.mark.parametrize("kind", OUTSIZED)
@pytest.mark.parametrize("collect", [list, collections.deque, lambda each: dict(enumerate(each))])
def test_one_outsized_entry_is_not_missed(kind, collect):
    found = look(SOME, data=collect(among_small_entries(OUTSIZED[kind]())), other=bytes(20 * MIB))
    assert list(sizes(found)) == ["data[20000]", "other", "data"]
    assert sizes(found)["data[20000]"] == pytest.approx(64 * MIB, rel=0.05)


def test_an_outsized_entry_has_grown_only_if_the_earlier_look_would_have_seen_it(monkeypatch):
    data = among_small_entries(None)
    without = look(SOME, data=data)
    data[20_000] = bytes(64 * MIB)
    later = look(SOME, data=data)
    assert [h.grown_bytes for h in holders_seen(later, without)] == [sizes(later)["data[20000]"], 0]
    monkeypatch.setattr(outsized, "_page_faults", itertools.count(0, 10**6).__next__)
    beside_a_fork = look(SOME, data=data)
    assert list(sizes(beside_a_fork)) == ["data"]
    assert "may be missing" in limits_reached(beside_a_fork)[0] and not limits_reached(later)
    assert [h.grown_bytes for h in holders_seen(later, beside_a_fork)] == [None, 0]


def test_a_structure_that_cannot_be_sampled_is_cut_short():
    chain = None
    for _ in range(5 * FEW):
        chain = [chain]
    graph = BoundedGraph(roots({"chain": chain}), FEW, lambda: 0.0, is_still=True)
    assert "user" in graph.cut_short and len(graph.objects) < FEW
    assert not look(spent=1.0, data=records(10_000)).is_whole


def test_a_frameworks_variables_are_reached_however_large_the_modules_are():
    chain = None
    for _ in range(5 * FEW):
        chain = [chain]
    module = Root("module", "user", {"chain": chain}, prefix="tables.")
    function = Root("fit", "library", {"model": [[[bytes(9 * MIB)]]]}, frame=sys._getframe())
    found = take_look(Roots([module, function]), Bounds(FEW, lambda: 0.0, True))
    assert sizes(found)["model"] > 9 * MIB


def test_no_look_is_taken_where_it_could_kill_the_job():
    assert objects_that_fit(Room(60 * MIB), 1) == 0 < objects_that_fit(Room(600 * MIB), 1)
    assert objects_that_fit(Room(600 * MIB), 8) == 0


def test_a_collection_is_named_apart_from_its_owner():
    logs = {"train": [bytes(MIB + n) for n in range(4)], "epoch": 3}
    found = look(trainer=types.SimpleNamespace(weights=bytes(9 * MIB), logs=logs))
    expected = {"trainer": 9 * MIB, "trainer.logs['train']": 4 * MIB}
    assert sizes(found) == pytest.approx(expected, rel=0.01)


def test_every_variable_that_keeps_it_alive_is_named():
    model = [bytes(MIB + n) for n in range(8)]
    found = look(model=model, alias=model, optimizer=[tuple(model)], first=(model[0],))
    assert [(h.chain[0], set(h.also_held_by)) for h in found.holders] == [
        ("model", {"alias", "optimizer"})
    ]


def test_a_samples_noise_is_no_growth_but_new_entries_are():
    data = records(10_000)
    earlier = look(FEW, data=data)
    assert [h.grown_bytes for h in holders_seen(look(2 * FEW, data=data), earlier)] == [0]
    (later,) = holders_seen(look(FEW, data=data + records(200)), earlier)
    assert later.grown_bytes == pytest.approx(earlier.holders[0].bytes / 50, rel=0.1)


def test_what_a_shortened_look_missed_has_not_grown():
    data = records(10_000)
    earlier = look(spent=1.0, data=data)
    later = look(data=data, missed=bytes(MIB))
    assert sizes(later)["data"] > 1.2 * sizes(earlier)["data"]
    assert [h.grown_bytes for h in holders_seen(later, earlier)] == [0, None]


def test_memory_that_only_changes_its_name_has_not_grown():
    data = bytes(MIB)
    assert [h.grown_bytes for h in holders_seen(look(new=data), look(old=data))] == [None]


def test_two_threads_in_one_function_have_not_grown():
    threads = [Root(str(n), "user", {"rows": bytes(n * MIB)}, scope="in f()") for n in (1, 9)]
    earlier, later = (take_look(Roots(threads), Bounds(ALL, lambda: 0.0, True)) for _ in "12")
    assert not any(holder.grown_bytes for holder in holders_seen(later, earlier))


def test_a_doubly_linked_list_takes_no_walk_for_each_link(monkeypatch):
    nodes = [[] for _ in range(5000)]
    for earlier, later in itertools.pairwise(nodes):
        earlier.append(later)
        later.append(earlier)
    first = nodes[0]
    paths, path = [], BoundedGraph.path
    monkeypatch.setattr(BoundedGraph, "path", lambda *given: paths.append(0) or path(*given))
    assert sizes(look(first=first))["first"] > 300_000 and len(paths) < 10
