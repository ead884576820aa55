"""A catalogue scenario's search starts where the shipped history has its fault."""

import pytest

from torchleak.bisection.evidence import Evidence
from torchleak.bisection.hints import shipped_hints
from torchleak.bisection.search import ReleaseSearch
from torchleak.history.observation import Observation
from torchleak.measuring.request import Request
from torchleak.releases.table import all_releases, version_key
from torchleak.targets.catalogue import catalogued

RELEASES = [each.version for each in all_releases() if version_key(each.version) >= (1, 13)]


def request(name="compile_aliased_args_guard", **options):
    return Request(catalogued(name), **options)


def search(first, last):
    """On a machine where the fault is in these releases."""
    hints = shipped_hints(request(), "leak", RELEASES)
    timeline, searching = {}, ReleaseSearch(RELEASES, hints=hints)
    while release := searching.next_release(timeline):
        leaks = version_key(first) <= version_key(release) <= version_key(last)
        timeline[release] = Observation("leak", {"heap": 65_000}) if leaks else Observation("clean")
    return [(span.first, span.last) for span in Evidence(RELEASES, timeline).ranges()], timeline


def test_where_this_machine_agrees_only_the_edges_are_measured():
    ranges, timeline = search("2.4.0", "2.6.0")
    assert ranges == [("2.4.0", "2.6.0")]
    assert set(timeline) == {"2.3.1", "2.4.0", "2.6.0", "2.7.0"}


@pytest.mark.parametrize("truth", [("2.2.0", "2.6.0"), ("2.4.1", "2.9.0"), ("2.11.0", "2.12.0")])
def test_where_it_disagrees_its_own_verdicts_decide(truth):
    assert search(*truth)[0] == [truth]


def test_a_cost_has_hints_too_but_other_settings_have_none():
    assert set(shipped_hints(request("attention_math_upcast"), "peak", RELEASES).values()) == {
        True,
        False,
    }
    assert shipped_hints(request(threads=4), "leak", RELEASES) == {}
    assert shipped_hints(request(), "time", RELEASES) == {}
