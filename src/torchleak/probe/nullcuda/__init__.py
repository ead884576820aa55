"""The measured side of nullcuda: prepares torch, and asks the runtime what it had to make up."""

from __future__ import annotations

import itertools
import os
from typing import Callable

from torchleak.probe.nullcuda import compile_caches, convolutions, kernels
from torchleak.probe.nullcuda.runtime import runtime
from torchleak.protocol.jobs import COMPILE_CACHE, Job

# `enum pretence` in nullcuda.h
_READ_BACK, _TIMED_EVENTS = 0, 1


def attach(job: Job, folder: str, on_missed_triton: Callable[[], object]) -> None:
    """Call once in a job's process, before the workload imports anything."""
    if job.device == "nullcuda":
        compile_caches.redirect_to(os.path.join(folder, COMPILE_CACHE))
        kernels.stand_in()
        if job.offers_triton:
            kernels.call_if_triton_is_missed(on_missed_triton)


def prepare() -> None:
    """Call once after `import torch`, before the workload. It does not initialise CUDA."""
    import torch

    runtime()
    convolutions.prepare(torch)


def mapped_bytes() -> int:
    """The part of this process's address space that stands for device memory."""
    return int(runtime().nullcuda_mapped_bytes())


def used_bytes() -> int:
    """All that this process has taken of the device, through any allocator."""
    return int(runtime().nullcuda_used_bytes())


def unimplemented_calls() -> list[str]:
    """The functions that were called and are neither implemented nor deliberate no-ops."""
    names = map(runtime().nullcuda_unimplemented_name, itertools.count())
    return [name.decode("ascii", "replace") for name in itertools.takewhile(bool, names)]


def has_read_back() -> bool:
    return bool(runtime().nullcuda_pretence_count(_READ_BACK))


def notes() -> list[str]:
    """What a reader of this result has to know."""
    sentences = [
        "nullcuda computes nothing and cuDNN is off: convolutions and RNNs use PyTorch's own"
        " kernels, whose temporary memory differs from cuDNN's."
    ]
    if has_read_back():
        sentences.append(
            "The workload read values back from the device and got zeros: branches and shapes"
            " that depend on them are not real."
        )
    if runtime().nullcuda_pretence_count(_TIMED_EVENTS):
        sentences.append("The workload timed CUDA events: those times are not real.")
    refused = unimplemented_calls()
    if refused:
        sentences.append(
            f"nullcuda does not implement these calls, which failed: {', '.join(refused)}."
        )
    return sentences
