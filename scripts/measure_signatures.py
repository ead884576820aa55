"""Measures the frames in which the catalogue's leaks allocate, by which `explain` knows them.

    python scripts/measure_signatures.py [--torch 2.16.0,2.8.0,2.1.2]

Each case is traced on each of these releases on which the shipped history has its fault.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from torchleak.explain.known import SIGNATURES, Signature, growing_frames, shipped_cases
from torchleak.explain.rerun import inspecting
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.protocol.findings import AllocationTrace
from torchleak.protocol.inspections import Inspect
from torchleak.targets.load import load_target
from torchleak.trace.steps import Identity, StepKind

# What any leak of tensors, views, graphs or gradients allocates.
ORDINARY = """
import torch
kept = []
def step():
    layer = torch.nn.Linear(8, 8)
    leaf = torch.ones(8, 8, requires_grad=True)
    result = layer(leaf).exp().sigmoid().tanh().flatten()
    result.sum().backward(retain_graph=True)
    made = torch.zeros_like(leaf), torch.empty(8), torch.neg(leaf), leaf.detach().clone()
    kept.append((result, made))
"""


def trace(measurer: Measurer, request: Request, rate: int, *, cycle: bool) -> AllocationTrace:
    stride = 2 if rate > 1_000_000 else 10 if rate > 2000 else 100
    marks = tuple(range(2 * stride, 7 * stride, stride))
    job = inspecting(request)
    measurer.run(
        Inspect(StepKind("scenario"), Identity(), "host_trace", marks, "heap", cycle, 120), job
    )
    if not (found := job.last(AllocationTrace)):
        raise SystemExit(f"{request.target.name} could not be traced")
    return found


def measure(release: str, ordinary: Path) -> Iterator[Signature]:
    with Measurer(release) as measurer:
        usual = trace(measurer, Request(load_target(str(ordinary))), 10_000, cycle=False)
        for (name, variant), series in shipped_cases().items():
            record = series.records.get(release)
            seen = series.verdict_on(release)
            if not (record and record.counter == "heap" and seen.fault) or series.is_leftover(seen):
                continue
            request, is_cycle = Request(series.target, "cpu", variant), record.verdict == "cycle"
            frames = growing_frames(
                trace(measurer, request, record.bytes_per_step or 0, cycle=is_cycle)
            )
            own = frames - growing_frames(usual)
            print(f"{series.name} on {release}: {len(own)} frames of its own", flush=True)
            if own:
                yield Signature(name, variant, release, sorted(own), sorted(frames - own))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--torch", default="2.16.0,2.8.0,2.1.2")
    releases = parser.parse_args().torch.split(",")
    with tempfile.TemporaryDirectory() as scratch:
        (ordinary := Path(scratch, "ordinary.py")).write_text(ORDINARY)
        found = [each for release in releases for each in measure(release, ordinary)]
    found.sort(key=lambda each: (each.scenario, each.variant))
    SIGNATURES.write_bytes(msgspec.json.format(msgspec.json.encode(found), indent=1) + b"\n")


if __name__ == "__main__":
    main()
