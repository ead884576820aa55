"""Each load of an AOTInductor model leaves its weights mapped.

With force_mmap_weights, and for large models, the weights are appended to the compiled library, and
the model maps them from that file when it is loaded. Its destructor did not unmap them. A server
that swaps models kept a mapping for every one that it had loaded. The report loads a package, which
unpacks a new library each time; here it is unpacked once, so that only the weights can pile up.
"""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import zipfile
from unittest import mock

import torch

VARIANTS = {
    "mapped": {
        "role": "case",
        "about": "A model compiled with force_mmap_weights is loaded and dropped.",
    },
    "linked": {"role": "control", "about": "The weights are linked into the library."},
}
SIZES = {"quick": {"width": 16}, "report": {"width": 16}}
DEVICES = {"cpu": "home"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/issues/193915",
    "claim": "The mapping of the weights outlives the runner, so loading and deleting a package "
    "piles up mappings; reported in August 2026, with a fix proposed that month.",
    "device": "cpu",
    "introduced": None,
    "fixed": None,
    "also": ["https://github.com/pytorch/pytorch/pull/195090"],
    "symptoms": [
        "memory grows with each model load",
        "torch._inductor.aoti_load_package",
        "aot_inductor.force_mmap_weights",
        "torch.export",
        "wrapper.so stays in /proc/self/maps",
    ],
}
PRELOAD = ("torch._dynamo",)


class Product(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(width, width))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return rows @ self.weight


def setup(variant: str, size: str) -> tuple[str, object]:
    from torch._inductor import aoti_compile_and_package, config

    if not shutil.which(config.cpp.cxx[-1]):
        raise NotImplementedError("needs a C++ compiler; install one, or name it in CXX")
    width = SIZES[size]["width"]
    folder = tempfile.TemporaryDirectory()
    options = {
        "aot_inductor.force_mmap_weights": variant == "mapped",
        # The rest only shortens the compilation, where the release knows the option.
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "aot_inductor.precompile_headers": False,
        "compile_threads": 1,
        "cpp.vec_isa_ok": False,
        "pattern_matcher": False,
    }
    known = config.get_config_copy()
    with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=folder.name):
        package = aoti_compile_and_package(
            torch.export.export(Product(width), (torch.ones(1, width),)),
            package_path=os.path.join(folder.name, "product.pt2"),
            inductor_configs={name: value for name, value in options.items() if name in known},
        )
    with zipfile.ZipFile(package) as archive:
        archive.extractall(folder.name)
        (library,) = (name for name in archive.namelist() if name.endswith(".so"))
    return os.path.join(folder.name, library), folder  # dropping this removes the folder


def step(state: tuple[str, object]) -> None:
    torch._export.aot_load(state[0], "cpu")


if __name__ == "__main__":
    variant, device, size = sys.argv[1:] + ["mapped", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(variant, size)
    for done in range(50, 251, 50):
        for _ in range(50):
            step(state)
        with open("/proc/self/maps") as mappings:  # Linux only
            print(f"step {done}: mappings {len(mappings.readlines()):,}")
