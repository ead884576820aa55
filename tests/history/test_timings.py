"""Times and peaks in `compare`, the site and asv's pages: a change shows only beyond its noise."""

import json
from pathlib import Path

import pytest
from site_world import by_first_method, import_timing, in_turns, keep

from torchleak.history.comparison import changes_beyond_noise
from torchleak.history.load import load_history
from torchleak.releases.table import all_releases, version_key
from torchleak.support.units import MIB
from torchleak.targets.catalogue import catalogued


def changes(torchleak):
    [machine] = json.loads(torchleak("compare", "2.5.1", "2.6.0", "--json")[1])["machines"]
    return {cost["figure"]: cost["change"] for cost in machine["costs"]}


def shown():
    [machine] = load_history().machines
    return {timing.torch: timing.time and timing.time.value for timing in machine.timings}


@pytest.mark.parametrize(
    ("after", "time", "peak"),
    [
        ({"seconds": 1.1, "work": 40 * MIB}, "worse", "better"),
        ({"seconds": 0.9, "work": 60 * MIB}, "better", "worse"),
        ({"seconds": 1.04, "noise": 0, "work": 51 * MIB}, "within_noise", "within_noise"),
        ({"seconds": 1.5, "noise": 0.4}, "within_noise", "within_noise"),
    ],
)
def test_compare_calls_a_change_only_beyond_noise(torchleak, after, time, peak):
    keep(in_turns("2.5.1", 1.0), in_turns("2.6.0", **after))
    assert changes(torchleak) == {"time": time, "peak": peak}
    out = torchleak("compare", "2.5.1", "2.6.0")[1]
    assert ("Slower" in out, "Lower peak" in out) == (time == "worse", peak == "better")
    assert ("Unsteady" in out) == (after.get("noise") == 0.4)


@pytest.mark.parametrize(
    ("jitter", "seconds", "time"),
    [(0.0, 1.1, "worse"), (0.06, 1.1, "within_noise"), (0.06, 1.4, "worse")],
)
def test_the_scatter_of_a_series_is_part_of_its_noise(torchleak, jitter, seconds, time):
    earlier = ["2.0.0", "2.0.1", "2.1.0", "2.1.1", "2.2.0", "2.2.1", "2.3.0", "2.3.1"]
    keep(*(in_turns(release, 1 + jitter * (n % 2)) for n, release in enumerate(earlier)))
    keep(in_turns("2.5.1", 1.0), in_turns("2.6.0", seconds))
    assert changes(torchleak)["time"] == time
    [machine] = load_history().machines
    listed = [change.after.release for _, change in changes_beyond_noise(machine.timings)]
    assert listed == ["2.6.0"] * (time == "worse")


def test_the_first_method_stands_only_until_there_is_a_newer_timing(torchleak):
    keep(by_first_method("2.5.1", 1.0), by_first_method("2.6.0", 3.0))
    assert shown() == {"2.5.1": 1.0, "2.6.0": 3.0}
    assert changes_beyond_noise(load_history().machines[0].timings) == []
    keep(in_turns("2.6.0", 2.0))
    assert shown() == {"2.6.0": 2.0}
    assert "1 timings do not compare" in load_history().notes[0]


def test_resident_peaks_with_mapped_files_stand_until_their_scenario_has_one_without(torchleak):
    def resident():
        return [
            t.resident_peak and t.resident_peak.value for t in load_history().machines[0].timings
        ]

    keep(in_turns("2.5.1", 1.0))
    assert resident() == [200 * MIB]
    mended = {"peak_resident_bytes": 150 * MIB, "resident_at_import_bytes": 90 * MIB}
    keep(in_turns("2.6.0", 2.0, work=60 * MIB, **mended))
    assert resident() == [None, 150 * MIB]
    assert changes(torchleak) == {"time": "worse", "peak": "worse"}


def test_merged_shards_come_to_one_scale_and_another_anchor_stays_apart():
    later = {"date": "2026-02-01T00:00:00Z"}
    keep(in_turns("2.5.1", 1.0), in_turns("2.6.0", 3.3, anchor_seconds=3.0, **later))
    keep(in_turns("2.7.0", 9.0, anchor="2.7.0", **later))
    assert shown() == {"2.5.1": 1.0, "2.6.0": 1.1}


def test_another_timing_size_starts_another_series(shipped):
    scenario = shipped / "repro" / "drip.py"
    source, workload = scenario.read_text(), catalogued("drip").version
    scenario.write_text(source + "TIMING_SIZE = {'rows': 1}\n")
    keep(in_turns("2.5.1", 1.0, size=catalogued("drip").timed_size("cpu")))
    scenario.write_text(source + "TIMING_SIZE = {'rows': 2}\n")
    keep(in_turns("2.6.0", 2.0, size=catalogued("drip").timed_size("cpu")))
    assert shown() == {"2.6.0": 2.0} and catalogued("drip").version == workload


def test_the_pages_list_only_what_is_beyond_noise(torchleak):
    for release in (known.version for known in all_releases()):
        later = version_key(release) >= (2, 9)
        keep(
            in_turns(release, 1.1 if later else 1.0),
            in_turns(release, 1.6 if later else 1.0, noise=0.4, variant="dropped"),
            import_timing(release, 3.0 if later else 1.0),
        )
    assert torchleak("publish")[0] == 0
    regressions = json.loads(Path("html/asv/regressions.json").read_text())["regressions"]
    assert [name for name, *_ in regressions] == ["drip.time_step('kept', 'cpu')"]
    [page] = Path("html").rglob("drip.html")
    assert page.read_text().count("time, worse") == 1 and "dropped on 2.9.0" in page.read_text()
