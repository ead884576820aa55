"""The measured side of nullcuda: prepares torch, and asks the runtime what it had to make up."""

from __future__ import annotations

import os
from typing import Callable

from torchleak.probe.nullcuda import compile_caches, constants, convolutions, kernels
from torchleak.probe.nullcuda.runtime import Pretence, has_pretended, runtime, unimplemented_calls
from torchleak.protocol.jobs import COMPILE_CACHE, Job
from torchleak.protocol.peak import Doubt

__all__ = [
    "attach",
    "convolutions",
    "doubts",
    "has_read_back",
    "mapped_bytes",
    "notes",
    "prepare",
    "unimplemented_calls",
    "used_bytes",
]

_NOTES = {
    Pretence.READ_BACK: "The workload read values back from the device that no kernel had "
    "computed, mostly zeros: branches and shapes that depend on them are not real.",
    Pretence.TIMED_EVENTS: "The workload timed CUDA events: those times are not real.",
    Pretence.CUDNN: "cuDNN took no workspace. On a GPU it takes one for the length of each call.",
    Pretence.CUFFT: "cuFFT took no workspace. On a GPU it may take 1 to 8 times the signal's size.",
    Pretence.UNSIZED_WORKSPACE: "A factorisation or a CTC loss took no workspace. On a GPU it "
    "takes one, which may be several times its input.",
    Pretence.GRAPHS: "The workload captured CUDA graphs. Their pools count as reserved memory, and "
    "a replay allocates nothing.",
    Pretence.MANAGED_MEMORY: "Managed memory, such as a paged optimizer's state, is not counted: "
    "it moves to the host when a GPU is full.",
}
_DOUBTS: dict[Pretence, Doubt] = {
    Pretence.READ_BACK: "read_back",
    Pretence.CUDNN: "cudnn",
    Pretence.CUFFT: "cufft",
    Pretence.UNSIZED_WORKSPACE: "unsized_workspace",
}


def attach(job: Job, folder: str, on_missed_triton: Callable[[], object]) -> None:
    """Call once in a job's process, before the workload imports anything."""
    if job.device == "nullcuda":
        compile_caches.redirect_to(os.path.join(folder, COMPILE_CACHE))
        kernels.stand_in()
        constants.fold_on_the_host()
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


def has_read_back() -> bool:
    return has_pretended(Pretence.READ_BACK)


def doubts() -> set[Doubt]:
    """Why a peak of this process is an estimate."""
    found = {doubt for what, doubt in _DOUBTS.items() if has_pretended(what)}
    return found | {"unimplemented"} if unimplemented_calls() else found


def notes() -> list[str]:
    """What a reader of this result has to know."""
    sentences = ["nullcuda computes nothing: it only accounts for memory."]
    sentences += [note for what, note in _NOTES.items() if has_pretended(what)]
    if refused := unimplemented_calls():
        sentences.append(
            f"nullcuda does not implement these calls, which failed: {', '.join(refused)}."
        )
    return sentences
