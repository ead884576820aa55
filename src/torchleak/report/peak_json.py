"""A peak as JSON, and the allocator's snapshot as the file that PyTorch's viewer opens."""

import dataclasses
import functools
import pickle
from typing import Any

from torchleak.peak.advice import advise, pinned_segments
from torchleak.peak.largest import LargestSearch
from torchleak.peak.model import Peak, add_up, categories, highest_in_step
from torchleak.protocol.findings import Frame
from torchleak.protocol.peak import BlockGroup, Moment, Profile
from torchleak.report.peak import notes, search_facts
from torchleak.report.peak_doubts import guesses_of, reasons_to_doubt
from torchleak.support.masking import Mask
from torchleak.targets.target import Target

_MOST_TENSORS = 20
_NOTHING = Moment(0, 0, None, None, ())


def peak_json(peak: Peak, search: LargestSearch | None = None) -> dict[str, Any]:
    request, profile = peak.request, peak.profile
    roomy, doubts = peak.with_room, reasons_to_doubt(peak)
    whole = (roomy and roomy.profile) or profile
    fields = {
        "scenario": request.target.name,
        "variant": request.variant,
        "device": request.device,
        "torch": peak.torch,
        "peak_bytes": profile and profile.peak.allocated,
        "reserved_bytes": profile and profile.reserved,
        "fits": peak.fits,
        "unsure": list(roomy.unsure if roomy else peak.unsure),
        "needed_bytes": peak.needed,
        "shortfall_bytes": peak.shortfall,
        "gpus": peak.gpus,
        "gpu": profile.gpu if profile and request.device.endswith("cuda") else None,
        "host_peak_bytes": (roomy or peak).host_peak,
        "pinned_bytes": whole and whole.pinned_bytes,
        "convolution_workspace_bytes": whole and list(whole.convolution_workspace),
        "capacity_bytes": peak.room.capacity,
        "context_bytes": peak.room.context,
        "nccl_bytes": peak.room.nccl,
        "error": peak.failure if peak.is_error else None,
        "step_source": peak.step_source,
        "steps": profile.steps if profile else 0,
        **_moment(profile.peak if profile else _NOTHING, request.target),
        "highest_in_step": highest_in_step(profile) if profile else {},
        "phases": profile.phases if profile else {},
        "out_of_memory": profile and _refusal(profile, request.target),
        "with_room": roomy and roomy.profile and _moment(roomy.profile.peak, request.target),
        "data": [
            {
                "batches_seen": scan.seen,
                "batches": scan.length,
                "sizes_vary": scan.varies,
                "largest_batch": scan.largest if scan.varies else None,
            }
            for scan in (profile.scans if profile else ())
        ],
        "made_up": [{"kind": guess.kind, **_place(guess.site)} for guess in guesses_of(peak)],
        "pinned_segments": [
            {"bytes": s.size, "stranded_bytes": s.size - s.allocated, "pinned_by": _tensor(s.pin)}
            for s in (pinned_segments(profile) if profile else ())
        ],
        "advice": list(map(dataclasses.asdict, advise(peak))),
        "estimate": bool(doubts),
        "estimate_reasons": doubts,
        "processes": [
            {**dataclasses.asdict(each.process), "peak_bytes": each.peak.allocated}
            for each in peak.processes
        ],
        "notes": list(notes(peak)),
    }
    if search:
        fields["largest"] = search.largest
        fields["notes"] = [*search_facts(search), *notes(peak)]
        fields["tries"] = [
            {"n": n, "fits": each.fits, "peak_bytes": each.profile and each.profile.peak.allocated}
            for n, each in search.tries.items()
        ]
    return fields


def snapshot_file(snapshot: dict[str, Any], mask: Mask) -> bytes:
    """Frames are shared between entries, so each is masked once and stays shared."""
    masked = functools.cache(mask.text)
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    entries = [entry for trace in snapshot["device_traces"] for entry in trace]
    holders = (*snapshot["segments"], *blocks, *entries)
    frames = {id(frame): frame for holder in holders for frame in holder.get("frames", ())}
    for frame in frames.values():
        frame["filename"] = masked(frame["filename"])
    return pickle.dumps(snapshot, protocol=4)


def _refusal(profile: Profile, target: Target) -> dict[str, Any] | None:
    if (refusal := profile.refusal) is None:
        return None
    return {
        "requested_bytes": refusal.requested,
        "allocated_bytes": refusal.moment.allocated,
        "reserved_bytes": refusal.reserved,
        "free_bytes": refusal.free,
        **_moment(refusal.moment, target),
    }


def _moment(moment: Moment, target: Target) -> dict[str, Any]:
    holdings = moment.holdings
    return {
        "step": moment.step or None,
        "phase": moment.phase,
        **_place(moment.site),
        "operator": moment.operator,
        "batch": moment.batch,
        "categories": categories(moment),
        "sites": [
            {**_place(site), "source": target.source_line(site), "bytes": size}
            for site, size in add_up(holdings, lambda holding: holding.site)
        ],
        "modules": [
            {"module": name, "bytes": size}
            for name, size in add_up(holdings, lambda holding: holding.module)
        ],
        "tensors": list(map(_tensor, holdings[:_MOST_TENSORS])),
    }


def _place(site: Frame | None) -> dict[str, Any]:
    return {"file": site and site.file, "line": site and site.line}


def _tensor(holding: BlockGroup) -> dict[str, Any]:
    return {
        "bytes": holding.size,
        "count": holding.count,
        "shape": holding.shape,
        "dtype": holding.dtype,
        "category": holding.category,
        "module": holding.module,
        "operator": holding.operator,
        "name": holding.name,
        **_place(holding.site),
    }
