"""cuDNN is on, as with a GPU, but takes no workspace. This gives the range of a real one."""

from __future__ import annotations

import ctypes
from typing import Any

from torchleak.probe.nullcuda.runtime import runtime


def prepare(torch: Any) -> None:
    """A build that carries its own cuDNN names no version in its metadata."""
    if torch.backends.cudnn.is_available() and not runtime().cudnnGetVersion():
        major, minor, patch = torch._C._cudnn.getCompileVersion()
        number = major * (10_000 if major >= 9 else 1000) + minor * 100 + patch
        runtime().nullcuda_set_cudnn_version(ctypes.c_size_t(number))


def workspace_range() -> tuple[int, int]:
    """The least and most bytes by which cuDNN's and cuFFT's workspaces might raise the peak so far.

    The least is 0: PyTorch falls back on smaller workspaces when one does not fit. The most is the
    highest that the memory in use at a call, plus that call's workspace, would have come above the
    peak. cudnn.c, recurrent.c and solvers.c give the basis of each. It is no hard limit: with room
    to spare, `cudnn.benchmark` tries larger ones.
    """
    return 0, int(runtime().nullcuda_most_workspace_at_peak())
