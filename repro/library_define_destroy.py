"""Every torch.library.Library leaves its creator's file name behind, even once destroyed.

The dispatcher keeps a bare pointer to the name of the Python file that opened a Library. So that
the pointer stays valid, the binding copies the name into a process-wide list that is not emptied
while the program runs. Code that opens and destroys libraries in a loop, as test suites and plug-in
reloaders do, loses about 100 bytes each time; the exact figure follows the length of the path.
"""

from __future__ import annotations

import sys

import torch

VARIANTS = {
    "new_library": {
        "role": "case",
        "about": "Each step opens a Library, defines an operator and destroys the Library.",
    },
    "one_library": {
        "role": "control",
        "about": "Each step defines the operator in one lasting Library and withdraws it again.",
    },
}
SIZES = {"quick": {"operators": 1}, "report": {"operators": 1}}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": None,
    "claim": "No public report is known. The source calls the list leaked_python_filenames_.",
    "device": "cpu",
    "introduced": None,
    "fixed": None,
    "symptoms": [
        "host RAM grows slowly when custom operators are registered again and again",
        "torch.library.Library",
    ],
}


def open_library() -> torch.library.Library:
    return torch.library.Library("short_lived", "FRAGMENT")


def setup(variant: str, size: str) -> tuple[torch.library.Library | None, int]:
    if not hasattr(torch.library.Library, "_destroy"):
        raise NotImplementedError("needs Library._destroy, added in 2.2")
    return open_library() if variant == "one_library" else None, SIZES[size]["operators"]


def step(state: tuple[torch.library.Library | None, int]) -> None:
    lasting, operators = state
    library = lasting or open_library()
    for index in range(operators):
        library.define(f"scale_{index}(Tensor values) -> Tensor")
    if lasting:
        library.m.reset()
    else:
        library._destroy()


if __name__ == "__main__":
    import resource

    variant, device, size = sys.argv[1:] + ["new_library", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(variant, size)
    for done in range(20000, 100001, 20000):
        for _ in range(20000):
            step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
