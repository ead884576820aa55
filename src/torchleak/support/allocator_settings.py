"""Advice on the CUDA allocator's settings that keeps those that the user has."""

from __future__ import annotations

import re
import shlex

_EVERY_RELEASE_READS = "PYTORCH_CUDA_ALLOC_CONF"


def with_expandable_segments(settings: str) -> str | None:
    """`settings` is NAME=VALUE, or empty. None where they are on already, or cannot be had.

    torch reads one variable only, so advice that set another would drop the user's.
    """
    name, _, value = settings.replace(" ", "").partition("=")
    if "expandable_segments:True" in value or "backend:cudaMallocAsync" in value:
        return None
    kept = re.sub(r"expandable_segments:\w+,?", "", value).strip(",")
    name = name if name == "PYTORCH_HIP_ALLOC_CONF" else _EVERY_RELEASE_READS
    return f"{name}={shlex.quote(kept + ',' * bool(kept) + 'expandable_segments:True')}"
