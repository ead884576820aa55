"""A two-scenario checkout with invented records, for the tests of the history and the site."""

import shutil
from pathlib import Path

import msgspec
import pytest

from torchleak.cli.main import main
from torchleak.records.model import FORMAT, TIMING_METHOD, Record, Timing
from torchleak.records.store import RecordStore
from torchleak.support import paths
from torchleak.support.estimate import estimate_median
from torchleak.support.units import MIB
from torchleak.targets.catalogue import catalogued
from torchleak.trace.outcomes import METHOD

ROOT = Path(__file__).resolve().parents[1]

DRIP = '''"""Every step keeps a tensor.

A list holds it.
"""
VARIANTS = {
    "kept": {"role": "case", "about": "It is appended."},
    "dropped": {"role": "control", "about": "It is not."},
    "cleared": {"role": "workaround", "about": "The list is cleared."},
}
DEVICES = {"cpu": "home", "cuda": "home"}
UPSTREAM = {"url": "https://example.org/drip", "claim": "It drips.", "device": "cpu"}
def step(): pass
'''
METAL = '''"""A Metal buffer is lost."""
DEVICES = {"mps": "home", "cpu": "control"}
UPSTREAM = {
    "url": "https://example.org/metal", "claim": "It rusts.", "device": "mps", "fixed": "2.2.0",
}
def step(): pass
'''
HEAVY = '''"""A copy is made that was not before."""
VARIANTS = {
    "copying": {"role": "case", "figure": "peak", "about": "It copies."},
    "sorting": {"role": "case", "figure": "time", "about": "It sorts."},
    "viewing": {"role": "control", "for": ["copying"], "about": "It does not copy."},
    "in_place": {"role": "workaround", "for": ["copying"], "warning": "It overwrites."},
}
DEVICES = {"cpu": "home"}
def step(): pass
'''


MODEL = '''"""A small network in training."""
VARIANTS = {"training": {"role": "model", "about": "Forward and backward."}}
DEVICES = {"cpu": "home", "cuda": "home"}
def step(): pass
'''


def make_checkout(folder):
    (folder / "src" / "torchleak").mkdir(parents=True)
    (folder / "repro").mkdir()
    (folder / "repro" / "drip.py").write_text(DRIP)
    (folder / "repro" / "metal.py").write_text(METAL)
    shutil.copy(ROOT / "asv.conf.json", folder)
    return folder


@pytest.fixture(autouse=True)
def shipped(tmp_path_factory, monkeypatch):
    """What came with torchleak. The current folder starts empty, as a wheel's user has it."""
    folder = make_checkout(tmp_path_factory.mktemp("shipped"))
    monkeypatch.setattr(paths, "shipped_dir", lambda: folder)
    monkeypatch.setenv("TORCHLEAK_MACHINE", "this-one")
    return folder


@pytest.fixture
def torchleak(capsys):
    def run(*arguments):
        return (main(arguments), *capsys.readouterr())

    return run


def _identity(release, scenario):
    return {
        "format": FORMAT,
        "method": METHOD,
        "scenario": scenario,
        "size": "quick",
        "device": "cpu",
        "torch": release,
        "date": "2026-01-01T00:00:00Z",
    }


def record(release, outcome, scenario="drip", **fields):
    """`outcome` is a verdict, or a number of bytes leaked per step."""
    target = catalogued(scenario)
    size = outcome if isinstance(outcome, int) else {"cycle": 50_000, "clean": 0}.get(outcome)
    defaults = {
        **_identity(release, scenario),
        "variant": target.default_variant,
        "workload": target.version,
        "verdict": "leak" if isinstance(outcome, int) else outcome,
        "bytes_per_step": size,
        "counter": "heap" if size else None,
        "curve": [] if size is None else [(1, 0), (101, 100 * size)],
    }
    return Record(**{**defaults, **fields})


def import_timing(release, seconds):
    fields = _identity(release, "import_torch")
    return Timing(**fields, variant=None, workload="import", seconds=[seconds])


def by_first_method(release, seconds, scenario="drip"):
    target = catalogued(scenario)
    own = {"scenario": scenario, "variant": target.default_variant, "workload": target.version}
    return msgspec.structs.replace(import_timing(release, seconds), **own)


def in_turns(release, seconds, noise=0.02, work=50 * MIB, scenario="drip", **fields):
    time = estimate_median([seconds * (1 + noise * step) for step in (-1, -1, 0, 0, 0, 1, 1)])
    fields = {
        "method": TIMING_METHOD,
        "anchor": "2.5.1",
        "anchor_seconds": 1.0,
        "peak_resident_bytes": 200 * MIB,
        "peak_work_bytes": work,
        "peak_work_noise_bytes": MIB,
        **Timing.fields_of(time),
        **fields,
    }
    return msgspec.structs.replace(by_first_method(release, seconds, scenario), **fields)


def keep(*entries, machine="lab", folder="."):
    RecordStore(Path(folder, "results")).append(machine, entries)


def keep_series(outcomes, machine="lab", folder=".", **fields):
    entries = (record(release, outcome, **fields) for release, outcome in outcomes.items())
    keep(*entries, machine=machine, folder=folder)
