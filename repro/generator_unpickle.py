"""A Generator that was unpickled or copied is never freed.

Generator.__setstate__ calls the bindings of manual_seed and set_state. Each returns a new reference
to the generator, and it releases neither. pickle, copy.copy and copy.deepcopy all restore a
generator that way, so each copy stays, with almost 3 KB of state.
"""

from __future__ import annotations

import sys
from typing import Any

import torch

VARIANTS = {
    "unpickled": {
        "role": "case",
        "about": "A new generator is restored by __setstate__, as pickle does, and dropped.",
    },
    "set_state": {"role": "control", "about": "It is restored by set_state."},
}
SIZES = {"quick": {"generators": 1}, "report": {"generators": 1}}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": None,
    "claim": "No public report is known.",
    "device": "cpu",
    "introduced": None,
    "fixed": None,
    "symptoms": [
        "torch.Generator",
        "copy.deepcopy of a model that holds a generator",
        "pickle.loads",
        "restoring the random state leaks",
    ],
}


def setup(variant: str, size: str) -> tuple[str, Any, int]:
    if not hasattr(torch.Generator, "__setstate__"):
        raise NotImplementedError("needs a torch.Generator that can be pickled")
    original = torch.Generator()
    # Taken once: on some releases each __reduce__ drops a reference to None, until Python crashes.
    saved = original.__reduce__()[2] if variant == "unpickled" else original.get_state()
    return variant, saved, SIZES[size]["generators"]


def step(state: tuple[str, Any, int]) -> None:
    variant, saved, generators = state
    for _ in range(generators):
        if variant == "unpickled":
            torch.Generator().__setstate__(saved)
        else:
            torch.Generator().set_state(saved)


if __name__ == "__main__":
    import resource

    variant, device, size = sys.argv[1:] + ["unpickled", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(variant, size)
    for done in range(5000, 25001, 5000):
        for _ in range(5000):
            step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
