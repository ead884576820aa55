"""Keeps cuDNN off."""

from __future__ import annotations

from typing import Any


def prepare(torch: Any) -> None:
    # cuDNN chooses its workspaces by running on the GPU, so no stand-in could size them.
    for name in ("_set_cudnn_enabled", "_set_sdp_use_cudnn"):
        if hasattr(torch._C, name):
            getattr(torch._C, name)(False)
            setattr(torch._C, name, _stay_off)
    # `torch.backends.cudnn.enabled = True` has its own reference to the setter.
    vars(type(torch.backends.cudnn))["enabled"].setter = _stay_off


def _stay_off(enabled: bool) -> None:
    pass
