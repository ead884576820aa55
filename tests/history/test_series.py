import pytest
from site_world import keep, keep_series, record

from torchleak.bisection.evidence import Evidence
from torchleak.history.change import Change
from torchleak.history.load import load_history
from torchleak.report import wording


def case(outcomes):
    keep_series(outcomes)
    return load_history().machines[0].series[0]


def extent(span):
    return wording.stretch(span.first, span.last)


def nearest(outcomes, release):
    keep_series(outcomes)
    return wording.nearest_without(load_history().machines[0].faults(release)[0])


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        ({"2.4.1": "clean", "2.5.0": 900, "2.5.1": 900, "2.6.0": "bounded"}, "2.4.1 or 2.6.0"),
        ({"2.4.1": "clean", "2.5.0": 900, "2.5.1": "clean"}, "2.5.1 or 2.4.1"),
        ({"2.4.1": "unsupported", "2.5.0": 900, "2.5.1": "error"}, "none found"),
        ({"2.5.0": 900, "2.5.1": "inconclusive", "2.10.0": "clean"}, "2.10.0"),
        ({"2.5.0": 900, "2.5.1": 90}, "none found"),
        (
            {"2.5.0": 900, "2.5.1": 64, "2.6.0": 64, "2.7.0": "clean"},
            "2.5.1 (a much smaller leak remains, 64 B/step) or 2.7.0",
        ),
        ({"2.5.0": 900, "2.6.0": "cycle"}, "2.6.0 (cycle 48.8 KiB/step instead)"),
        ({"2.5.0": "cycle", "2.6.0": 64}, "none found"),
    ],
)
def test_the_nearest_release_without_a_leak_was_measured_without_it(outcomes, expected):
    assert nearest(outcomes, "2.5.0") == expected


def test_a_descriptor_leak_is_not_a_smaller_leak_of_bytes():
    keep(record("2.6.0", 0, counter="descriptors", growth={"descriptors": 1.0}))
    assert nearest({"2.5.0": 900}, "2.5.0") == "none found"


def test_the_history_and_a_bisection_agree_on_where_one_fault_gives_way_to_another():
    keep(record("2.6.0", 0, counter="descriptors", growth={"descriptors": 1.0}))
    keep(record("2.5.1", 80_000, counter="resident"))
    series = case({"2.5.0": 90_000})
    assert list(map(extent, series.spans)) == ["2.5.0 to 2.5.1", "2.6.0"]
    verdicts = series.verdicts
    assert Evidence(list(verdicts), verdicts).affected == ["2.5.0", "2.5.1"]
    assert Change(verdicts["2.5.1"], verdicts["2.6.0"]).kind == "worsened"


def test_a_leak_that_returns_has_two_spans():
    series = case({"2.4.0": 900, "2.4.1": "clean", "2.5.0": 900, "2.5.1": "error", "2.6.0": 950})
    first, second = series.spans
    assert wording.introduced(series, first).startswith("already in 2.4.0")
    assert wording.fixed(series, first) == "in 2.4.1"
    assert extent(second) == "2.5.0 to 2.6.0"
    assert wording.fixed(series, second).startswith("still in 2.6.0")
    assert wording.status(series) == "began in 2.5.0"


def test_a_change_across_unmeasured_releases_is_not_pinned_on_one():
    series = case({"2.1.0": "clean", "2.5.0": 900, "2.8.0": "clean"})
    assert wording.introduced(series, series.spans[0]) == "after 2.1.0, by 2.5.0"
    assert wording.status(series) == "fixed by 2.8.0"


def test_getting_worse_is_no_fix():
    series = case({"2.5.0": "cycle", "2.5.1": 900})
    assert wording.fixed(series, series.spans[0]) == "no: it got worse in 2.5.1"


def test_a_later_failure_does_not_hide_a_verdict():
    keep(record("2.5.0", "error", date="2027-01-01T00:00:00Z"))
    assert case({"2.5.0": 900}).records["2.5.0"].verdict == "leak"


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"workload": "edited"}, "another version of their scenario"),
        ({"method": 0}, "another measuring method"),
        ({"settings": "abc"}, "standard settings"),
        ({"torch": "../2.5.1"}, "official release"),
        ({"torch": None}, "official release"),
        ({"variant": "gone"}, "catalogue lacks"),
        ({"device": "mps"}, "catalogue lacks"),
    ],
)
def test_records_that_are_not_current_are_left_out_and_counted(fields, why):
    keep(record("2.5.0", "clean"), record("2.5.1", 900, **fields))
    history = load_history()
    assert history.machines[0].releases == ["2.5.0"]
    assert len(history.notes) == 1
    assert why in history.notes[0]


def test_a_stale_record_that_was_measured_again_is_not_mentioned():
    keep(record("2.5.0", 900, workload="edited"), record("2.5.0", "clean"))
    assert not load_history().notes


def test_machines_are_kept_apart_and_the_users_are_marked(shipped):
    keep_series({"2.5.0": 900}, machine="reference", folder=shipped)
    keep_series({"2.5.1": "clean", "2.6.0": "clean"}, machine="laptop")
    reference, laptop = load_history().machines
    assert (reference.name, reference.is_yours, laptop.is_yours) == ("reference", False, True)
    assert not reference.faults("2.5.0")[0].nearest_without


def test_one_name_in_both_folders_is_joined_openly(shipped):
    keep_series({"2.5.0": 900}, folder=shipped)
    keep_series({"2.5.1": "clean"})
    history = load_history()
    assert history.machines[0].releases == ["2.5.0", "2.5.1"]
    assert "joined" in history.notes[0]
