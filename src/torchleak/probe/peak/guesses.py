"""The lines at which nullcuda's lack of values may have changed what the program allocates."""

from __future__ import annotations

import ctypes
import itertools
import os
import sys
from typing import Iterator

import torch

from torchleak.probe.nullcuda.runtime import runtime
from torchleak.probe.origin import frame_at, origin_of
from torchleak.probe.peak.ledger import Call, Ledger, calls_from
from torchleak.probe.peak.value_shapes import take_largest_sizes
from torchleak.probe.peak.value_uses import uses_of_value
from torchleak.probe.program import compiler
from torchleak.protocol.findings import Frame
from torchleak.protocol.peak import Guess, GuessKind

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PRINTING = _TORCH + "_tensor_str.py"  # it selects the finite values
_THIN_WRAPPERS = ("_tensor.py", "functional.py", "_jit_internal.py", "overrides.py", "_device.py")
_CALLERS_FOLLOWED = 4


class Guesses:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._found: dict[Guess, None] = {}
        self._reads: dict[tuple[Call, ...], set[str] | None] = {}
        self._on_read_back = ctypes.CFUNCTYPE(None)(lambda: self._read_back())
        for method in ("_read_back", "_made_up_a_size"):
            compiler.never_compile(self, method)
        runtime().nullcuda_call_on_read_back(self._on_read_back)
        take_largest_sizes(lambda kind: self._made_up_a_size(kind))

    def all(self, empty_input: Frame | None) -> tuple[Guess, ...]:
        """A made-up mask selects nothing, so `empty_input` after a read-back is a made-up size."""
        if empty_input and self._reads:
            self._found[Guess("size", empty_input)] = None
        for calls, uses in list(self._reads.items()):
            if uses is None:
                uses = self._reads[calls] = uses_of_value(calls)
                kind: GuessKind = "size" if "size" in uses else "branch"
                self._found.update({Guess(kind, frame_at(*calls[0])): None} if uses else {})
        return tuple(self._found)

    def _read_back(self) -> None:
        """torch's own checks, its printing and its saving are not the program's choices."""
        calls = (call for call in _outside_the_probe() if not _is_thin_wrapper(call[1]))
        first = next(calls, None)
        if first and not first[1].startswith(_TORCH):
            callers = (call for call in calls if not call[1].startswith(_TORCH))
            self._reads.setdefault((first, *itertools.islice(callers, _CALLERS_FOLLOWED)), None)

    def _made_up_a_size(self, kind: GuessKind) -> None:
        calls = list(_outside_the_probe())
        if any(call[1] == _PRINTING for call in calls):
            return
        call = next((call for call in calls if not call[1].startswith(_TORCH)), None)
        if call or not self._found:  # backward repeats what a forward line has done
            self._found[Guess(kind, frame_at(*call) if call else self._ledger.context.site)] = None


def _outside_the_probe() -> Iterator[Call]:
    return (call for call in calls_from(sys._getframe()) if origin_of(call[1]) != "probe")


def _is_thin_wrapper(file: str) -> bool:
    is_compilers = file.endswith("eval_frame.py")  # it wraps what is not to be compiled
    return file.startswith(_TORCH) and (file.endswith(_THIN_WRAPPERS) or is_compilers)
