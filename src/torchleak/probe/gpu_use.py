"""Which GPU this process has taken to, and whether it looked for CUDA in vain. CUDA is not started.

torch.compile knows `torch.cuda.is_available` by identity, and warnings name their caller, so the
public functions stay as they are. The hooks replace two private tests that those call first.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from types import FrameType
from typing import Any, Callable

from torchleak.probe import allocator
from torchleak.probe.origin import origin_of
from torchleak.probe.program import compiler
from torchleak.protocol.messages import AskedForCuda, Message, OnDevice, StartedCuda

# They pass a caller's question on. The rest of torch asks for reasons of its own.
_FORWARDING = ("torch.cuda", "torch.accelerator")


class GpuUse:
    def __init__(self) -> None:
        self.tell: Callable[[Message], None] = lambda message: None
        self._found: tuple[int, str] | None = None
        self._idle_metal_bytes: int | None = None

    def find(self) -> str | None:
        """`cuda` or `mps`, from the first time that this process has had memory there."""
        if self._found and self._found[0] == os.getpid():
            return self._found[1]
        torch = sys.modules.get("torch")
        name = "cuda" if _has_used_cuda(torch) else "mps" if self._has_used_mps(torch) else None
        if name:
            self._found = os.getpid(), name
            self.tell(OnDevice(name))
        return name

    def _has_used_mps(self, torch: Any) -> bool:
        backend = getattr(getattr(torch, "backends", None), "mps", None)
        mps: Any = sys.modules.get("torch.mps")
        if not (backend and hasattr(mps, "driver_allocated_memory")):
            return False
        if getattr(mps, "_is_in_bad_fork", bool)() or not backend.is_available():
            return False
        # Metal holds a little before any tensor. A step's temporaries show only in the cache.
        held = mps.driver_allocated_memory()
        if self._idle_metal_bytes is None:
            self._idle_metal_bytes = held
        return bool(mps.current_allocated_memory() or held > self._idle_metal_bytes)


gpu_use = GpuUse()


def _has_used_cuda(torch: Any) -> bool:
    cuda = getattr(torch, "cuda", None)
    return bool(cuda and (allocator.why_uncounted(cuda) or allocator.gpus_with_memory(cuda)))


def report_gpu_use(tell: Callable[[Message], None]) -> None:
    """Call it as soon as torch is imported."""

    def tell_quietly(message: Message) -> None:
        with contextlib.suppress(OSError):  # it is called from inside the program's own calls
            tell(message)

    gpu_use.tell = tell_quietly
    atexit.register(_look_a_last_time)
    cuda = getattr(sys.modules["torch"], "cuda", None)
    if hasattr(cuda, "_lazy_call"):
        _CudaQuestions(cuda).install()


def _look_a_last_time() -> None:
    with contextlib.suppress(Exception):
        gpu_use.find()


class _CudaQuestions:
    """Tested on torch 2.1.2 and 2.8.0."""

    def __init__(self, cuda: Any) -> None:
        self._cuda, self._has_asked = cuda, False
        self._is_in_bad_fork = cuda._is_in_bad_fork
        public = (getattr(f, "__wrapped__", f) for f in (cuda.is_available, cuda.device_count))
        self._questions = {function.__code__: function for function in public}

    def install(self) -> None:
        cuda, start = self._cuda, self._cuda._lazy_init.__code__
        is_compiled: Any = getattr(cuda, "_is_compiled", None)

        def _is_compiled() -> bool:
            caller = sys._getframe(1)
            if self._has_asked or caller.f_code not in self._questions:
                return bool(is_compiled())
            # Where there is no GPU the caller returns at once, and so warns only once.
            return self._may_have_gpu(caller) and bool(is_compiled())

        def _is_in_bad_fork() -> bool:
            caller = sys._getframe(1)
            if not self._has_asked and caller.f_code is start:
                self._note_start(caller)
            return bool(self._is_in_bad_fork())

        compiler.hide(_is_compiled, _is_in_bad_fork)
        for method in ("_may_have_gpu", "_note_start", "_started"):
            compiler.never_compile(self, method)
        if is_compiled:
            cuda._is_compiled = _is_compiled
        cuda._is_in_bad_fork = _is_in_bad_fork
        cuda._lazy_call(lambda: self._started())

    def _may_have_gpu(self, question: FrameType) -> bool:
        place = _place_of_asker(question)
        if place is None:
            return True
        self._has_asked = True
        if self._questions[question.f_code]():
            return True
        gpu_use.tell(AskedForCuda(place))
        return False

    def _note_start(self, start: FrameType) -> None:
        """The program may catch the error. If there is none, StartedCuda follows."""
        place = _place_of_asker(start, through_all_of_torch=True)
        if place is not None:
            self._has_asked = True
            gpu_use.tell(AskedForCuda(place))

    def _started(self) -> None:
        self._has_asked = True
        self._cuda._is_in_bad_fork = self._is_in_bad_fork
        gpu_use.tell(StartedCuda())


def _place_of_asker(frame: FrameType | None, *, through_all_of_torch: bool = False) -> str | None:
    """The user's line that led here, or empty if none did. None if it is not the program's wish."""
    has_left_torch = False
    while frame:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        origin = origin_of(code.co_filename)
        if origin == "user":
            return f"{os.path.basename(code.co_filename)}:{frame.f_lineno}"
        if code.co_name == "<module>" and module != "__main__":
            return None  # a library looks around as it is imported
        if not has_left_torch:
            has_left_torch = module.partition(".")[0] != "torch"
            passes_it_on = has_left_torch or through_all_of_torch or module in _FORWARDING
            if origin == "probe" or not passes_it_on:
                return None
        frame = frame.f_back
    return ""
