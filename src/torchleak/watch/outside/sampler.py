"""Reads a process and its descendants by the clock. It sends them nothing, and changes nothing."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from torchleak.probe.darwin import footprint
from torchleak.probe.libc import IS_DARWIN
from torchleak.probe.processes import descendants
from torchleak.probe.resident import kernel_figures
from torchleak.protocol.messages import Hello, Message, OnDevice, Remarks
from torchleak.trace.steps import TICKS_PER_SECOND
from torchleak.watch.job import MOST_PROCESSES
from torchleak.watch.outside.gpus import Gpus, GpuUse
from torchleak.watch.outside.track import Track

# A program may be over in seconds, so the pause between readings grows with the youngest one's age.
_SHARE_OF_ITS_AGE, _LONGEST_PAUSE = 1 / 100, 0.25
# A listing reads all of /proc, and each process's descriptors.
_SECONDS_BETWEEN_LISTINGS = 0.1
_SHARE_OF_A_CORE_TO_READ, _SHARE_OF_A_CORE_TO_LIST = 0.05, 0.01
_NO_REMARKS = Remarks(())
_GPU_UNSEEN = Remarks(
    (
        "It uses a GPU, and the driver does not tell which memory is this process's, as in a "
        "container that shares the GPU. Only its host memory was followed.",
    )
)


def pause_at(age: float) -> float:
    return min(max(age * _SHARE_OF_ITS_AGE, 1 / TICKS_PER_SECOND), _LONGEST_PAUSE)


def resident_bytes(process: psutil.Process) -> int:
    """Without mapped files, which the kernel can drop, and with what it has swapped out.

    0 once it has ended: a zombie has no memory, and psutil knows an id that is used again.
    """
    pid = process.pid
    if IS_DARWIN:
        return footprint(pid) if process.is_running() else 0

    def told_by(task: object) -> int:
        path = f"/proc/{pid}/task/{task}/status"
        return sum(kernel_figures(path, b"RssAnon", b"RssShmem", b"VmSwap"))

    with contextlib.suppress(OSError):
        # The first thread may end before the others.
        size = told_by(pid) or next(filter(None, map(told_by, os.listdir(f"/proc/{pid}/task"))), 0)
        return size if process.is_running() else 0
    return 0


@dataclass
class _Followed:
    process: psutil.Process
    track: Track
    is_introduced: bool = False
    device: str | None = None
    remarks: Remarks = _NO_REMARKS


class Sampler(threading.Thread):
    """Tells what a probe would, in the probe's messages. It ends with `root`."""

    def __init__(self, root: psutil.Process) -> None:
        super().__init__(daemon=True)
        self._root, self._gpus = root, Gpus()
        self._followed = {root.pid: _Followed(root, Track(time.monotonic()))}
        self._descendants = 0
        self._letters: queue.SimpleQueue[tuple[int, Message]] = queue.SimpleQueue()
        self._must_stop = threading.Event()
        self.programs: frozenset[str] = frozenset()
        """The names of those that have lived long enough to be judged."""

    def messages(self) -> Iterator[tuple[int, Message]]:
        while not self._letters.empty():
            yield self._letters.get()

    def follows(self, pid: int) -> bool:
        return pid in self._followed

    def stop(self, patience: float = 0.0) -> None:
        self._must_stop.set()
        self.join(patience)

    def run(self) -> None:
        next_listing = 0.0
        while self.follows(self._root.pid):
            now, started = time.monotonic(), time.thread_time()
            if now >= next_listing:
                self._list(now)
                cost, started = time.thread_time() - started, time.thread_time()
                next_listing = now + max(_SECONDS_BETWEEN_LISTINGS, cost / _SHARE_OF_A_CORE_TO_LIST)
            age = now - max(each.track.began for each in self._followed.values())
            self._read()
            affordable = (time.thread_time() - started) / _SHARE_OF_A_CORE_TO_READ
            if self._must_stop.wait(max(pause_at(age), affordable)):
                break

    def _list(self, now: float) -> None:
        """An orphan is still followed. We may ourselves be a descendant, as of a shell."""
        found = descendants(self._root.pid, without=[os.getpid()])
        self._descendants = len(found)
        for pid in found:
            if pid not in self._followed and len(self._followed) < MOST_PROCESSES:
                with contextlib.suppress(psutil.Error):
                    if resident_bytes(process := psutil.Process(pid)):
                        self._followed[pid] = _Followed(process, Track(now))
        for pid in self._followed:
            with contextlib.suppress(OSError):
                self._gpus.look_for(pid)

    def _read(self) -> None:
        uses = self._gpus.read()
        for pid, each in list(self._followed.items()):
            if resident := resident_bytes(each.process):
                each.track.add(self._values(pid, resident, uses.get(pid)), time.monotonic())
                for message in self._news_of(each, uses.get(pid)):
                    self._letters.put((pid, message))
            else:
                del self._followed[pid]
                self._gpus.forget(pid)

    def _values(self, pid: int, resident: int, use: GpuUse | None) -> dict[str, int]:
        (from_files,) = kernel_figures(f"/proc/{pid}/status", b"RssFile")
        values = {"resident": resident, "from_files": from_files}
        if pid == self._root.pid:  # children that pile up need not grow
            values["processes"] = self._descendants
        if use:
            values["device_used"] = use.used
        if use and use.room is not None:
            values["device_room"] = use.room
        return values

    def _news_of(self, each: _Followed, use: GpuUse | None) -> Iterator[Message]:
        pid, root = each.process.pid, self._root.pid
        if not each.track.is_worth_judging:
            return
        if not each.is_introduced:
            each.is_introduced = True
            with contextlib.suppress(psutil.Error):
                self.programs |= {each.process.name()}
            yield Hello(pid, 0 if pid == root else root, "")
        if use and use.device != each.device:
            each.device = use.device
            yield OnDevice(use.device)
        remarks = _GPU_UNSEEN if pid in self._gpus.on_cuda and not each.device else _NO_REMARKS
        if remarks != each.remarks:
            each.remarks = remarks
            yield remarks
        yield from each.track.take()


def is_importing_torch(pid: int) -> bool:
    """That takes minutes on some shared disks, and its libraries are loaded first."""
    with contextlib.suppress(OSError):
        return b"/libtorch_python." in Path(f"/proc/{pid}/maps").read_bytes()
    return False
