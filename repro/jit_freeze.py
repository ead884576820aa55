"""Tracing or freezing a module keeps its weights until the process exits.

Tracing turns a plain tensor attribute into a constant of the graph, and freezing does the same to
buffers and parameters. Every graph is registered in one process-wide CompilationUnit that never
forgets a function, so the constants outlive the module, its compiled copy and any collection.

The graphs themselves are kept too, so tracing without constants is still a small leak. The
workaround empties the CompilationUnit, and so breaks every other TorchScript module in the process.
"""

from __future__ import annotations

import gc
import sys

import torch

# 2.16 has dropped the public names torch.jit.trace, script and freeze; these work on every release.
from torch.jit import _recursive, _state
from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._trace import trace

VARIANTS = {
    "trace_attribute": {"role": "case", "about": "Trace a module whose weight is an attribute."},
    "trace_freeze": {"role": "case", "about": "Trace, then freeze; the weight is a buffer."},
    "script_freeze": {"role": "case", "about": "Script, then freeze; the weight is a buffer."},
    "trace_buffer": {
        "role": "control",
        "about": "Trace alone, with the weight as a buffer.",
        "for": ["trace_attribute", "trace_freeze"],
    },
    "script_only": {
        "role": "control",
        "about": "Script alone, with the weight as a buffer.",
        "for": ["script_freeze"],
    },
    "drop_all_functions": {
        "role": "workaround",
        "about": "Trace with the attribute, then empty the global CompilationUnit.",
        "for": ["trace_attribute"],
        "warning": "It can crash the process: on calling any TorchScript module made before it, "
        "and on scripting a class again unless its cached type is dropped too, as the source does.",
    },
}
# The weight has ten float32 columns: 16 MB and 400 MB.
SIZES = {"quick": {"rows": 400_000}, "report": {"rows": 10_000_000}}
DEVICES = {"cpu": "home", "cuda": "home", "mps": "home"}
UPSTREAM = {
    "url": "https://github.com/pytorch/pytorch/issues/96726",
    "claim": "Neither del nor gc frees a weight once trace or freeze has made it a constant.",
    "device": "cpu",
    "introduced": None,
    "fixed": None,
    "removed": "2.16.0",
    "api": "torch.jit.trace, script and freeze",
    "also": ["https://github.com/pytorch/pytorch/issues/35600"],
    "symptoms": [
        "memory is not released after torch.jit.trace, torch.jit.script or torch.jit.freeze",
        "host RAM (RSS) grows with each TorchScript model",
        "del and gc.collect do not help",
    ],
}
TIMED = True
# A quarter of the report's: every step of a case keeps 100 MB.
TIMING_SIZE = {"rows": 2_500_000}


class AddWeight(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, weight: torch.Tensor, as_buffer: bool) -> None:
        super().__init__()
        if as_buffer:
            self.register_buffer("weight", weight)
        else:
            self.weight = weight

    def forward(self, column: torch.Tensor) -> torch.Tensor:
        return self.weight + column


def drop_all_functions() -> None:
    if hasattr(_state._python_cu, "drop_all_functions"):
        _state._python_cu.drop_all_functions()
    else:  # the oldest releases lack it; letting go of the whole unit does the same
        _state._python_cu = torch._C.CompilationUnit()
    # Cached module types point at the dropped methods: scripting one again would segfault.
    _recursive.concrete_type_store = _recursive.ConcreteTypeStore()


def setup(device: str, variant: str, size: str) -> tuple[str, torch.Tensor]:
    return variant, torch.zeros(SIZES[size]["rows"], 1, device=device)


def step(state: tuple[str, torch.Tensor]) -> None:
    variant, column = state
    weight = torch.ones(len(column), 10, device=column.device)
    model = AddWeight(weight, as_buffer=variant not in ("trace_attribute", "drop_all_functions"))
    model.eval()
    # The tracer's self-check plays no part in the leak, and would take most of the step's time.
    compiled = script(model) if "script" in variant else trace(model, column, check_trace=False)
    if variant.endswith("freeze"):
        freeze(compiled)
    del compiled, model, weight
    gc.collect()  # as in the report: a traced module sits in an ordinary cycle too
    if variant == "drop_all_functions":
        drop_all_functions()


if __name__ == "__main__":
    import resource

    variant, device, size = sys.argv[1:] + ["trace_attribute", "cpu", "quick"][len(sys.argv) - 1 :]
    state = setup(device, variant, size)
    for done in range(1, 9):
        step(state)
        print(f"step {done}: ru_maxrss {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:,}")
        if device == "cuda":
            print(f"  on the device: {torch.cuda.memory_allocated():,} B")
        elif device == "mps":
            print(f"  on the device: {torch.mps.current_allocated_memory():,} B")
