"""An invented history for asv's pages: a leak, a time and a peak that begin in one release."""

from pathlib import Path

import msgspec
from site_world import import_timing, keep, keep_series

from torchleak.records.model import TIMING_METHOD
from torchleak.releases.table import all_releases
from torchleak.support.units import KIB, MIB
from torchleak.targets.catalogue import catalogued

RELEASES = [release.version for release in all_releases()][-6:]
BEGAN, NEWEST = RELEASES[3], RELEASES[-1]
# With so many variants asv would draw the first device alone, and that was never measured.
GPU = '''"""Device memory is lost."""
VARIANTS = {
    "tidy": {"role": "control"}, "lost": {"role": "case"}, "freed": {"role": "workaround"},
    "other": {"role": "control"}, "another": {"role": "control"},
}
DEVICES = {"cuda": "home"}
def step(): pass
'''
COSTLY = '''"""Some releases take more."""
VARIANTS = {
    "slow": {"role": "case", "figure": "time"}, "large": {"role": "case", "figure": "peak"},
    "shaky": {"role": "control"},
}
DEVICES = {"cpu": "home"}
TIMING_SIZE = {"rows": 1}
def step(): pass
'''


def timing(release, variant, seconds, spread=0.02, work=50 * MIB):
    target = catalogued("costly")
    return msgspec.structs.replace(
        import_timing(release, seconds),
        scenario=target.name,
        variant=variant,
        workload=target.version,
        size=target.timed_size("cpu"),
        method=TIMING_METHOD,
        interval=(seconds * (1 - spread), seconds * (1 + spread)),
        anchor=RELEASES[0],
        anchor_seconds=0.01,
        peak_resident_bytes=work + (200 + 50 * RELEASES.index(release)) * MIB,
        resident_at_import_bytes=(200 + 50 * RELEASES.index(release)) * MIB,
        peak_work_bytes=work,
        peak_work_noise_bytes=MIB,
    )


def keep_history():
    """In a checkout that is the current folder."""
    Path("repro/gpu.py").write_text(GPU)
    Path("repro/costly.py").write_text(COSTLY)
    for number, release in enumerate(RELEASES):
        factor = 2 if number >= RELEASES.index(BEGAN) else 1
        on_gpu = {"scenario": "gpu", "device": "nullcuda"}
        keep_series({release: 64 * KIB if factor > 1 else "clean"}, variant="lost", **on_gpu)
        keep_series({release: "clean"}, variant="tidy", **on_gpu)
        keep_series({release: "clean"})
        keep_series({release: 512}, device="nullcuda")
        keep(
            timing(release, "slow", 0.01 * factor),
            timing(release, "large", 0.01, work=50 * MIB * factor),
            timing(release, "shaky", 0.01 * factor, spread=0.5),
        )
