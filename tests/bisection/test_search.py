import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from torchleak.bisection import pins
from torchleak.bisection.evidence import Evidence, minor
from torchleak.bisection.search import ReleaseSearch
from torchleak.history.observation import Observation

seeded = settings(derandomize=True, deadline=None, max_examples=120, database=None)

CLEAN = Observation("clean")
LEAK = Observation("leak", {"heap": 65_536})
SMALL = Observation("leak", {"heap": 300})
CYCLE = Observation("cycle", {"heap": 90_000})
SKIPS = [
    Observation("unsupported"),
    Observation("inconclusive"),
    Observation("error", reason="boom"),
]


def history(patches):
    return [f"2.{name}.{patch}" for name, count in enumerate(patches) for patch in range(count)]


RELEASES = history([2, 3, 3, 2, 2, 2, 1, 2, 1, 2, 1, 1, 2])
histories = st.lists(st.integers(1, 3), min_size=2, max_size=20).map(history)


def subsets(releases):
    return st.frozensets(st.sampled_from(releases))


def any_truth(releases):
    readings = st.sampled_from([CLEAN, CLEAN, LEAK, LEAK, SMALL, CYCLE, *SKIPS])
    each = st.lists(readings, min_size=len(releases), max_size=len(releases))
    return each.map(lambda drawn: dict(zip(releases, drawn, strict=True)))


def truth(*stretches, otherwise=CLEAN):
    verdicts = dict.fromkeys(RELEASES, otherwise)
    for first, last, reading in stretches:
        covered = RELEASES[RELEASES.index(first) : RELEASES.index(last) + 1]
        verdicts.update(dict.fromkeys(covered, reading))
    return verdicts


def follow(verdicts, readings=(), **options):
    search, readings = ReleaseSearch(list(verdicts), **options), dict(readings)
    while release := search.next_release(readings):
        assert release not in readings
        readings[release] = verdicts[release]
    return Evidence(search.releases, readings)


def affected(evidence):
    return [(span.first, span.last) for span in evidence.ranges()]


@seeded
@given(histories, st.booleans(), st.sampled_from([CLEAN, SMALL, CYCLE]), st.data())
def test_a_boundary_costs_at_most_log2_plus_two_whatever_is_at_hand(releases, fix, rest, data):
    edge = data.draw(st.integers(1, len(releases) - 1))
    verdicts = {r: LEAK if (index < edge) == fix else rest for index, r in enumerate(releases)}
    good, bad = (releases[-1], releases[0]) if fix else (releases[0], releases[-1])
    stored, installed = data.draw(subsets(releases)), data.draw(subsets(releases))

    evidence = follow(verdicts, good=good, bad=bad, stored=stored, installed=installed)

    assert evidence.boundaries() == [(releases[edge - 1], releases[edge])]
    assert len(evidence.timeline) <= math.ceil(math.log2(len(releases) - 1)) + 2


@seeded
@given(histories, st.sampled_from([CLEAN, SMALL]), st.data())
def test_mapping_finds_both_edges_of_any_range_that_holds_a_newest_patch(releases, rest, data):
    inside = releases.index(data.draw(st.sampled_from([*{minor(r): r for r in releases}.values()])))
    first = data.draw(st.integers(0, inside))
    last = data.draw(st.integers(inside, len(releases) - 1))
    verdicts = {r: LEAK if first <= index <= last else rest for index, r in enumerate(releases)}

    evidence = follow(
        verdicts, stored=data.draw(subsets(releases)), installed=data.draw(subsets(releases))
    )

    assert affected(evidence) == [(releases[first], releases[last])]
    assert all((evidence.state(r) == "affected") == (verdicts[r] is LEAK) for r in releases)


@seeded
@given(histories.flatmap(any_truth), st.booleans())
def test_nothing_that_runs_is_left_untried_inside_a_boundary(verdicts, told):
    releases = list(verdicts)
    ends = {"good": releases[0], "bad": releases[-1]} if told else {}
    evidence = follow(verdicts, **ends)
    if not ReleaseSearch(releases, **ends).contradicted(evidence.timeline):
        for older, newer in evidence.boundaries():
            assert not any(verdicts[r].is_conclusive for r in evidence.between(older, newer))


@seeded
@given(histories.flatmap(any_truth), st.data())
def test_a_resumed_search_ends_where_an_unbroken_one_does(verdicts, data):
    search, readings = ReleaseSearch(list(verdicts)), {}
    for _ in range(data.draw(st.integers(0, 8))):
        if release := search.next_release(readings):
            readings[release] = verdicts[release]
    assert follow(verdicts, readings).timeline == follow(verdicts).timeline


@seeded
@given(histories.flatmap(any_truth))
def test_the_pin_excludes_the_affected_and_the_doubtful_next_to_them_and_no_more(verdicts):
    releases = list(verdicts)
    evidence = follow(verdicts, every="release")
    unwanted = {r for span in evidence.ranges() for r in evidence.between(span.before, span.after)}

    pin = pins.specifier(releases, pins.excluded(releases, evidence.affected, evidence.unaffected))

    assert list(evidence.timeline) == releases
    assert (pin is None) == (not evidence.affected or not evidence.unaffected)
    if pin:
        for label in ("", "+cpu", "+cu121"):
            assert {r for r in releases if r + label not in SpecifierSet(pin)} == unwanted
        assert ("3.0.0" in SpecifierSet(pin)) == (releases[-1] not in unwanted)


@seeded
@given(st.lists(st.integers(3, 5), min_size=2, max_size=6), st.booleans(), st.data())
def test_ranges_and_fixes_that_last_three_minor_releases_are_never_missed(lengths, first, data):
    leaks = [index % 2 == first for index, length in enumerate(lengths) for _ in range(length)]
    releases = history([2] * len(leaks))
    verdicts = {r: LEAK if leaks[index // 2] else CLEAN for index, r in enumerate(releases)}

    evidence = follow(verdicts, installed=data.draw(subsets(releases)))

    assert all((evidence.state(r) == "affected") == (verdicts[r] is LEAK) for r in releases)


def test_two_clean_ends_are_no_answer():
    evidence = follow(truth())
    assert {minor(release) for release in evidence.timeline} == set(map(minor, RELEASES))
    assert len(evidence.timeline) < len(RELEASES)
    assert evidence.fault is None


def test_a_plain_leak_ends_the_probing():
    assert len(follow(truth(("2.3.0", "2.8.0", LEAK))).timeline) < len(follow(truth()).timeline)


def test_two_leaking_ends_do_not_hide_a_fix_that_was_undone():
    evidence = follow(truth(("2.9.0", "2.9.1", CLEAN), otherwise=LEAK))
    assert affected(evidence) == [("2.0.0", "2.8.0"), ("2.10.0", "2.12.1")]


@pytest.mark.parametrize(
    "options",
    [{"every": "minor"}, {"installed": frozenset({"2.11.0"})}, {"stored": frozenset({"2.11.0"})}],
)
def test_a_second_range_is_found(options):
    evidence = follow(truth(("2.2.0", "2.5.1", LEAK), ("2.11.0", "2.11.0", LEAK)), **options)
    assert affected(evidence) == [("2.2.0", "2.5.1"), ("2.11.0", "2.11.0")]


@pytest.mark.parametrize("milder", [SMALL, CYCLE])
def test_a_graver_fault_that_turns_up_late_takes_over(milder):
    evidence = follow(truth(("2.2.0", "2.2.2", LEAK), ("2.9.0", "2.12.1", milder)))
    assert affected(evidence) == [("2.2.0", "2.2.2")]
    assert [(o.first, o.last, o.worst_fault.verdict) for o in evidence.other_faults()] == [
        ("2.9.0", "2.12.1", milder.verdict)
    ]


def test_a_graver_fault_between_the_told_ends_gets_both_its_edges():
    verdicts = truth(("2.3.0", "2.7.1", LEAK), ("2.8.0", "2.12.1", CYCLE))
    assert affected(follow(verdicts, good="2.0.0", bad="2.12.1")) == [("2.3.0", "2.7.1")]


@pytest.mark.parametrize("stretch", [("2.4.1", "2.12.1", SMALL), ("2.0.0", "2.3.1", SKIPS[0])])
def test_a_leak_in_a_first_patch_alone_is_found_next_to_another_change(stretch):
    assert affected(follow(truth(stretch, ("2.4.0", "2.4.0", LEAK)))) == [("2.4.0", "2.4.0")]


def test_descriptors_outrank_a_trickle_of_bytes():
    both = Observation("leak", {"heap": 300, "descriptors": 1})
    evidence = follow(truth(("2.4.0", "2.6.0", both), otherwise=SMALL))
    assert (evidence.fault.counter, affected(evidence)) == ("descriptors", [("2.4.0", "2.6.0")])


def test_the_followed_counter_need_not_be_the_largest_on_every_release():
    mixed = Observation("leak", {"heap": 10_000, "mapped": 20_000})
    elsewhere = Observation("leak", {"mapped": 20_000})
    evidence = follow(
        truth(("2.2.0", "2.4.1", LEAK), ("2.5.0", "2.6.0", mixed), ("2.7.0", "2.8.0", elsewhere))
    )
    assert affected(evidence) == [("2.2.0", "2.6.0")]


def test_an_installed_release_is_preferred_only_while_the_bound_survives():
    releases = history([1] * 12)
    ends = {releases[0]: CLEAN, releases[-1]: LEAK}

    def first_probe(installed):
        search = ReleaseSearch(
            releases, releases[0], releases[-1], installed=frozenset({installed})
        )
        return search.next_release(ends)

    assert first_probe("2.3.0") == "2.3.0"
    assert first_probe("2.2.0") == "2.6.0"


def test_one_error_everywhere_stops_the_search_but_a_missing_api_does_not():
    assert len(follow(truth(otherwise=SKIPS[2])).timeline) == 4
    window = truth(("2.10.0", "2.10.0", LEAK), otherwise=SKIPS[0])
    assert affected(follow(window)) == [("2.10.0", "2.10.0")]


any_versions = st.builds(
    "{}{}{}".format,
    st.sampled_from(["", "", "1!"]),
    st.lists(st.sampled_from("012"), min_size=1, max_size=4).map(".".join),
    st.sampled_from(["", "", ".post0", ".post1"]),
)
any_histories = st.sets(any_versions.map(Version), min_size=2, max_size=20).map(
    lambda v: [*map(str, sorted(v))]
)
HUNDREDS = history([1, 3] * 150)


@seeded
@given(any_histories.flatmap(any_truth))
def test_any_versions_get_a_pin_that_keeps_out_just_what_it_should(verdicts):
    releases = list(verdicts)
    evidence = follow(verdicts, is_sparse=True)
    unwanted = pins.excluded(releases, evidence.affected, evidence.unaffected)
    if pin := pins.specifier(releases, unwanted):
        assert [release for release in releases if release not in SpecifierSet(pin)] == unwanted


@pytest.mark.parametrize("releases", [HUNDREDS[:12], HUNDREDS], ids=len)
@pytest.mark.parametrize("fault", [LEAK, SMALL])
def test_a_sparse_search_needs_no_ends_to_cost_log2_plus_two(releases, fault):
    for edge in range(1, len(releases), len(releases) // 12):
        verdicts = {r: fault if index >= edge else CLEAN for index, r in enumerate(releases)}
        evidence = follow(verdicts, is_sparse=True)
        assert evidence.boundaries() == [(releases[edge - 1], releases[edge])]
        assert len(evidence.timeline) <= math.ceil(math.log2(len(releases) - 1)) + 2


@pytest.mark.parametrize(("everywhere", "tried"), [(CLEAN, 16), (LEAK, 16), (SKIPS[0], 32)])
def test_a_sparse_search_that_meets_no_change_gives_up(everywhere, tried):
    assert len(follow(dict.fromkeys(HUNDREDS, everywhere), is_sparse=True).timeline) == tried


def test_a_sparse_search_finds_a_range_among_old_releases_that_do_not_run():
    stretches = [SKIPS[0]] * 250 + [CLEAN] * 10 + [LEAK] * 90 + [CLEAN] * 250
    evidence = follow(dict(zip(HUNDREDS, stretches, strict=True)), is_sparse=True)
    (span,) = evidence.ranges()
    assert (span.before, span.after) == (HUNDREDS[259], HUNDREDS[350])
    assert len(evidence.timeline) < 24
