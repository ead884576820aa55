"""Stream.record_event loses its new event when the recording fails.

The binding makes an Event, holds it by a bare pointer and records it. If that throws, as it does on
the CPU, which has no events, nothing releases the Event: some tens of bytes each time. Code that is
written for any device and falls back on the error meets it.
"""

from __future__ import annotations

import contextlib
import sys

import torch

VARIANTS = {
    "from_stream": {
        "role": "case",
        "about": "stream.record_event() fails on a CPU stream, and the error is caught.",
    },
    "from_event": {"role": "control", "about": "Event().record(stream) fails in the same way."},
}
SIZES = {"quick": {"events": 1}, "report": {"events": 1}}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": None,
    "claim": "No public report is known.",
    "device": "cpu",
    "introduced": None,
    "fixed": None,
    "symptoms": ["torch.Stream.record_event", "torch.Event", "backend doesn't support events"],
}


def setup(variant: str, size: str) -> tuple[str, torch.Stream, int]:
    if not hasattr(torch.Stream, "record_event"):
        raise NotImplementedError("needs torch.Stream.record_event")
    return variant, torch.Stream(device="cpu"), SIZES[size]["events"]


def step(state: tuple[str, torch.Stream, int]) -> None:
    variant, stream, events = state
    for _ in range(events):
        with contextlib.suppress(RuntimeError):
            if variant == "from_stream":
                stream.record_event()
            else:
                torch.Event(device="cpu").record(stream)


if __name__ == "__main__":
    import resource

    variant, device, size = sys.argv[1:] + ["from_stream", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(variant, size)
    for done in range(50000, 250001, 50000):
        for _ in range(50000):
            step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
