"""A leak that the shipped history has on the same release need not be followed for long again."""

import dataclasses
import math
from collections.abc import Mapping

import msgspec

from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.measuring.results import Result
from torchleak.records.model import Key, Record, best
from torchleak.records.store import RecordStore
from torchleak.support.paths import suite_dir
from torchleak.trace.model import Limits

# With fewer steps, the first ones' warm-up would weigh on the rate.
_BRIEFLY = Limits(budget=0.5, min_steps=32)
# asv.conf.json takes a rise of 25% for a regression, so a brief rate must be well within that.
_RATE_TOLERANCE = 0.1
_NOTE = "It was followed briefly, since the shipped history has the same leak on this release."


def known_leaks(release: str) -> dict[Key, Record]:
    store = RecordStore(suite_dir() / "results")
    entries = (entry for machine in store.machines() for entry in store.load(machine, release))
    return {key: each for key, each in best(entries, Record).items() if each.verdict == "leak"}


def confirm_or_judge(measurer: Measurer, request: Request, known: Mapping[Key, Record]) -> Result:
    """A brief run stands only if it finds the same leak. Otherwise the full one decides."""
    if expected := known.get(request.key(measurer.release)):
        brief = measurer.verdict(dataclasses.replace(request, limits=_BRIEFLY))
        if _is_same_leak(found := brief.record, expected):
            standard = {"settings": expected.settings, "notes": [*found.notes, _NOTE]}
            return dataclasses.replace(brief, record=msgspec.structs.replace(found, **standard))
    return measurer.verdict(request)


def _is_same_leak(found: Record, expected: Record) -> bool:
    one, other = ((each.verdict, each.counter, each.size) for each in (found, expected))
    rates = (each.bytes_per_step or math.nan for each in (found, expected))
    return one == other and math.isclose(*rates, rel_tol=_RATE_TOLERANCE)
