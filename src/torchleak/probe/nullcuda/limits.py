"""Tells an error that is nullcuda's from one that is the program's, and names the way out."""

from __future__ import annotations

import os
import re

from torchleak.protocol.gpus import DEVICES_VARIABLE

LIMIT = "nullcuda cannot"
"""The probe's own refusals begin so."""


def why_unserved(error_text: str) -> str | None:
    if found := re.search(rf"{LIMIT} .*", error_text):
        return found[0]
    if re.search("working triton installation|No module named 'triton'", error_text):
        return "the workload needs Triton, which could not be installed; add one with --with"
    if re.search(r"invalid device (ordinal|id|argument)", error_text, re.IGNORECASE):
        count = os.environ.get(DEVICES_VARIABLE, "1")
        return f"the workload asks for more GPUs than the {count} that it was given; raise --gpus"
    return None
