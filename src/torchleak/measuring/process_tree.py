"""The processes of a job, seen from outside: their memory, and what they are doing."""

import contextlib
import functools
import os
import signal
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import psutil

from torchleak.probe.darwin import footprint
from torchleak.probe.libc import IS_DARWIN
from torchleak.probe.processes import is_janitor
from torchleak.protocol.jobs import JOURNAL_VARIABLE
from torchleak.support.units import GIB, MIB
from torchleak.trace.model import Room

_SECONDS_BETWEEN_CHECKS = 0.04
# Listing a process tree reads all of /proc.
_SECONDS_BETWEEN_LISTINGS = 0.5
# For each version of cgroups: the file with the usage, and the prefix of its statistics.
_CGROUP_VERSIONS = {"memory.usage_in_bytes": "total_", "memory.current": ""}
_PAGE_CACHE = ("active_file", "inactive_file")
# What must stay free: more than a program can touch between two checks.
_RESERVE_SHARE, _LEAST_RESERVE, _MOST_RESERVE = 16, 256 * MIB, 2 * GIB

T = TypeVar("T")


@functools.cache
def machine_memory() -> int:
    """The machine's, or what its container or batch job may use."""
    total: int = psutil.virtual_memory().total
    return min([total, *cgroup_limits()])


def default_memory_cap() -> int:
    """A scenario's."""
    return machine_memory() // 2


def host_room(root: Path = Path("/"), swap: int = 0, pid: int | None = None) -> Room:
    """The least that the machine with this much `swap`, a cgroup or any above it has left.

    The cgroup is that of `pid`, or ours.
    """
    rooms = [Room(psutil.virtual_memory().available + swap)]
    for folder, limit in limited_cgroups(root, pid):
        for usage, prefix in _CGROUP_VERSIONS.items():
            with contextlib.suppress(OSError, ValueError):
                used = int((folder / usage).read_text())
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used -= sum(int(stat.get(prefix + name, 0)) for name in _PAGE_CACHE)
                rooms.append(Room(max(0, limit - used), "cgroup"))
    return min(rooms)


def _left_before_the_oom_killer() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the counts of swapping, which containers may hide
        swap = psutil.swap_memory().free
    return host_room(swap=swap).free


def cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    return (limit for _, limit in limited_cgroups(root))


def limited_cgroups(root: Path, pid: int | None = None) -> Iterator[tuple[Path, int]]:
    """Of its cgroup and of all above it: Slurm and systemd set the limit on an ancestor."""
    with contextlib.suppress(OSError):
        for line in os.fsdecode((root / f"proc/{pid or 'self'}/cgroup").read_bytes()).splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                mount = root / "sys/fs/cgroup" / controllers
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                # A container may see its own group as the root, under the host's name for it.
                for level in (own := Path(group.lstrip("/")), *own.parents):
                    with contextlib.suppress(OSError, ValueError):  # no limit reads "max"
                        yield mount / level, int((mount / level / name).read_text())


def processes_of(journal: str) -> list[psutil.Process]:
    """Also those that are not our descendants, such as the tasks of `srun`."""
    found = []
    for pid in set(psutil.pids()) - {os.getpid()}:
        with contextlib.suppress(psutil.Error, OSError):
            if (process := psutil.Process(pid)).environ().get(JOURNAL_VARIABLE) == journal:
                found.append(process)
    return found


def kill_together(processes: list[psutil.Process]) -> None:
    """All are halted first, so that none acts on the death of another."""
    for end in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                end(process)


class ProcessTree:
    """All the processes under `root`, without that one."""

    def __init__(self, root: int) -> None:
        self._root = root
        self.worker: int | None = None
        """The first of them, which leads their process group."""
        self.journal: str | None = None
        """With it, all of that run's processes count, whoever started them."""
        self._processes: list[psutil.Process] = []
        self._next_check = self._next_listing = 0.0
        self._reserve: int | None = None

    def exceeds(self, cap: int | None) -> bool:
        """Without a `cap`, whether the machine is about to run out."""
        now = time.monotonic()
        if now < self._next_check:
            return False
        self._next_check = now + _SECONDS_BETWEEN_CHECKS
        if IS_DARWIN:  # its swap grows at need, so what is free tells nothing
            held = sum(self._each(lambda process: footprint(process.pid)))
            return held > (cap or machine_memory())
        if cap is None:
            return self._fills_the_machine()
        if sum(self._each(lambda process: process.memory_info().rss)) <= cap:
            return False
        # Forks share pages, which resident size counts once for each. The exact figure is slow.
        return len(self._processes) == 1 or sum(self._each(_own_share)) > cap

    def _fills_the_machine(self) -> bool:
        """Not by resident size, which counts a mapped dataset that the kernel can drop."""
        left = _left_before_the_oom_killer()
        if self._reserve is None:
            usual = min(max(machine_memory() // _RESERVE_SHARE, _LEAST_RESERVE), _MOST_RESERVE)
            self._reserve = min(usual, left // 4)  # a busy machine still holds a small job
        if left < 4 * self._reserve:
            self._next_check = 0.0
        return left < self._reserve

    def leaves_no_room(self) -> bool:
        """Later than `exceeds`: for a program that has been asked to end."""
        if IS_DARWIN:
            return self.exceeds(None)
        return _left_before_the_oom_killer() < (self._reserve or _LEAST_RESERVE) // 2

    def cpu_seconds(self) -> float:
        return sum(self._each(lambda process: sum(process.cpu_times()[:4])))

    def is_listening(self) -> bool:
        return any(self._each(_listens))

    def pids(self) -> set[int]:
        return set(self._each(lambda p: p.pid if p.status() != psutil.STATUS_ZOMBIE else 0))

    def files_being_written(self) -> dict[str, int]:
        """Those that are open for writing, with their sizes. Only Linux tells the mode."""
        self._next_listing = 0.0
        opened = (file for files in self._each(psutil.Process.open_files) for file in files)
        sizes = {}
        for file in opened:
            if getattr(file, "mode", "w") != "r" and not file.path.startswith(("/dev/", "/proc/")):
                with contextlib.suppress(OSError):
                    sizes[file.path] = os.stat(file.path).st_size
        return sizes

    def bytes_written(self) -> dict[int, int]:
        """By each process, to disks. Only Linux tells."""
        if not hasattr(psutil.Process, "io_counters"):
            return {}
        return dict(self._each(lambda p: (p.pid, p.io_counters().write_bytes)))

    def living(self) -> tuple[list[psutil.Process], list[psutil.Process]]:
        """The program's own, and the janitors that free its shared memory once those have ended."""
        self._next_listing = 0.0
        kinds = dict(self._each(lambda p: (p, is_janitor(p.cmdline()))))
        alive = [p for p in self._each(lambda p: p.status() != psutil.STATUS_ZOMBIE and p) if p]
        return [p for p in alive if not kinds.get(p)], [p for p in alive if kinds.get(p)]

    def kill(self) -> None:
        doomed, janitors = self.living()
        kill_together(doomed)
        if self.worker and not janitors:  # multiprocessing's is in the group
            with contextlib.suppress(OSError):
                os.killpg(self.worker, signal.SIGKILL)

    def kill_orphans(self) -> None:
        """When the job is over. On Linux they come to the fork server, which ends them."""
        if IS_DARWIN:
            self.kill()

    def _each(self, ask: Callable[[psutil.Process], T]) -> Iterator[T]:
        if time.monotonic() >= self._next_listing or (self.worker and not self._processes):
            with contextlib.suppress(psutil.Error):
                listed = psutil.Process(self._root).children(recursive=True)
                # On macOS, a process whose parent has ended is no longer under the root.
                others = processes_of(self.journal) if self.journal else []
                gone = {*self._processes, *others} - set(listed)
                self._processes = [*listed, *filter(psutil.Process.is_running, gone)]
            self._next_listing = time.monotonic() + _SECONDS_BETWEEN_LISTINGS
        for process in self._processes:
            with contextlib.suppress(psutil.Error, OSError):
                yield ask(process)


def _listens(process: psutil.Process) -> bool:
    return any(
        # Of a Unix socket, psutil tells only that it has a name.
        connection.status == psutil.CONN_LISTEN
        or (
            isinstance(connection.laddr, str)
            and connection.laddr
            and "/torchleak-" not in connection.laddr
        )
        for connection in process.net_connections("all")
    )


def _own_share(process: psutil.Process) -> int:
    try:
        memory = process.memory_full_info()
    except psutil.AccessDenied:
        return process.memory_info().rss
    return memory.pss
