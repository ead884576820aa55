"""Runs a function as the program, in a real process under the real keeper, with no controller.

It needs only Python 3.8, and whatever changes the process itself belongs inside `in_child`.
"""

import contextlib
import ctypes
import errno
import hashlib
import os
import pickle
import shutil
import signal
import stat
import struct
import sys
import tempfile
import traceback
from pathlib import Path

from torchleak.probe.guard import report_writes
from torchleak.protocol.jobs import Guard
from torchleak.undo import calls, folder, seccomp
from torchleak.undo.keeper import Keeper
from torchleak.undo.places import find_places

LIBC = ctypes.CDLL(None, use_errno=True)
MIB = 1 << 20
NOBODY = 65534
_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 4, 22, 36, 38
_NEW_MOUNTS, _NEW_USERS, _ALL_PRIVATE = 0x20000, 0x10000000, 0x44000


class NotAllowed(Exception):
    """This machine does not let the test set its scene."""


def skip_unless_allowed(function):
    """Its result, from a process of its own."""
    import pytest

    try:
        return in_child(function)
    except NotAllowed as error:
        pytest.skip(f"this machine does not allow {error}")


class Child:
    def __init__(self, function):
        self._answer = os.memfd_create("answer")
        self.pid = os.fork()
        if self.pid == 0:
            try:
                try:
                    answer = function(), None
                except BaseException as error:
                    answer = error, traceback.format_exc()
                os.write(self._answer, pickle.dumps(answer))
            finally:
                os._exit(0)

    def result(self):
        """None if it was killed."""
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self.pid, 0)
        data = os.pread(self._answer, 64 * MIB, 0)
        os.close(self._answer)
        value, trace = pickle.loads(data) if data else (None, None)
        if trace:
            raise value from Exception(trace)
        return value


def append(path, data):
    with open(path, "ab") as file:
        file.write(data)


def in_child(function):
    return Child(function).result()


class Trial:
    """A project, a home and a journal's root, all in `top`."""

    def __init__(self, top, project=None):
        self.top = Path(top).resolve()
        self.project = project or self.top / "project"
        self.root, self.home, self.temporary = (self.top / n for n in ("undo", "home", "tmp"))
        for each in (self.project, self.home, self.temporary):
            each.mkdir(parents=True, exist_ok=True)
        self.journal, self.refusals, self.has_kernel, self.reads = None, [], None, None

    def run(self, program, *, interfere=None, notes_reads=False):
        """The program's result. `interfere` is called in the keeper, with the program's pid."""
        os.chdir(self.project)
        self.journal, owner = folder.make_journal(str(self.root), "command", in_child(self._places))
        probe = tempfile.mkdtemp(dir="/tmp")  # a socket's path must be short
        guard = Guard(self.journal, notes_reads=notes_reads)
        LIBC.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
        group = os.memfd_create("group")
        try:
            answer = in_child(lambda: self._keep(guard, probe, program, interfere, group))
            _end_group(int(os.pread(group, 16, 0)))
        finally:
            LIBC.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0), 0, 0, 0)
            os.close(owner)
            os.close(group)
            shutil.rmtree(probe)
        result, self.refusals, self.has_kernel, self.reads = answer or (None, [], None, None)
        return result

    def undo(self, *, after_crash=False):
        return folder.undo(self.journal, after_crash=after_crash)

    def write(self, name, data=b"old"):
        (path := self.project / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return path

    def reach(self, mark):
        Path(self.journal, mark).touch()

    def set_aside(self, path):
        return Path(f"{self.root}/set-aside/command{path}").read_bytes()

    def _places(self):
        os.environ["HOME"], tempfile.tempdir = str(self.home), str(self.temporary)
        return find_places({}, ours=[])

    def _keep(self, guard, probe, program, interfere, group):
        refusals = []

        def refuse(reason):
            refusals.append(reason)
            os.killpg(child.pid, signal.SIGKILL)

        def work():
            os.setpgid(0, 0)
            keeper.enter()
            report_writes(guard, probe)
            return program()

        keeper = Keeper(guard, probe, refuse)
        child = Child(work)
        os.setpgid(child.pid, child.pid)
        os.write(group, b"%d" % child.pid)
        if interfere:
            interfere(child.pid)
        while not os.waitpid(child.pid, os.WNOHANG)[0]:
            keeper.serve(0.001)
        _end_group(child.pid)
        keeper.close()
        return child.result(), refusals, keeper.has_kernel, keeper.reads


def _end_group(group):
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        os.killpg(group, signal.SIGKILL)
        while True:
            os.waitpid(-group, 0)


def after_calls(count, act):
    """Acts just before this process's so-manyth call of a C function, where a kill can matter."""
    left = [count]

    def profile(frame, event, function):
        if event == "c_call" and getattr(function, "__module__", "") in ("posix", "fcntl", "io"):
            left[0] -= 1
            if left[0] < 0:
                sys.setprofile(None)
                with contextlib.suppress(ProcessLookupError):
                    act()

    sys.setprofile(profile)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Other:
    """Another process, which does what the program asks of it at a moment of its choosing."""

    def __init__(self, act):
        (orders, self._orders), (self._answers, answers) = os.pipe(), os.pipe()

        def serve():
            os.close(self._orders)
            for order in iter(lambda: os.read(orders, 4096), b""):
                act(*pickle.loads(order))
                os.write(answers, b".")

        self._child = Child(serve)
        os.close(orders)
        os.close(answers)

    def __call__(self, *arguments):
        os.write(self._orders, pickle.dumps(arguments))
        os.read(self._answers, 1)

    def close(self):
        os.close(self._orders)
        os.close(self._answers)
        self._child.result()


def snapshot(top, *, times=True):
    """Path: kind and mode, content or target, attributes, the first name of its inode, time."""
    found, first_names = {}, {}

    def add(path):
        status, content, name = os.lstat(path), None, os.path.relpath(path, top)
        is_link = stat.S_ISLNK(status.st_mode)
        is_closed = not is_link and status.st_mode & 0o500 != 0o500 and os.getuid() == status.st_uid
        if is_closed:
            os.chmod(path, status.st_mode | 0o500)
        if stat.S_ISREG(status.st_mode):
            content = status.st_size, hashlib.md5(Path(path).read_bytes()).hexdigest()
        elif stat.S_ISDIR(status.st_mode):
            for inner in sorted(os.listdir(path)):
                add(os.path.join(path, inner))
        found[name] = (
            stat.filemode(status.st_mode),
            os.readlink(path) if is_link else content,
            {} if is_link else {key: os.getxattr(path, key) for key in os.listxattr(path)},
            first_names.setdefault(status.st_ino, name),
            status.st_mtime_ns if times and content else None,
        )
        if is_closed:
            os.chmod(path, status.st_mode)

    add(str(top))
    return found


def remove_tree(top):
    for above, folders, _ in os.walk(top):
        for path in (os.path.join(above, name) for name in folders):
            if not os.path.islink(path):
                os.chmod(path, 0o700)
    shutil.rmtree(top)


def become_an_ordinary_user(top):
    if os.getuid() == 0:
        os.chown(top, NOBODY, NOBODY)
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
        LIBC.prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(1), 0, 0, 0)  # as after a login
        seccomp.is_available.cache_clear()


def lose_seccomp():
    """As on an old kernel."""
    _fail_calls([{"x86_64": 317, "aarch64": 277}[seccomp.MACHINE]], errno.ENOSYS)
    seccomp.is_available.cache_clear()


def lose_hard_links():
    """As on FAT, which few kernels can mount for a test."""
    numbers = (getattr(calls.KINDS[name], seccomp.MACHINE) for name in ("link", "linkat"))
    _fail_calls(filter(None, numbers), errno.EPERM)


def _fail_calls(numbers, error):
    load, if_equal, end, fail, allow = 0x20, 0x15, 0x06, 0x50000 | error, 0x7FFF0000
    tests = [line for each in numbers for line in ((if_equal, 0, 1, each), (end, 0, 0, fail))]
    lines = [(load, 0, 0, 0), *tests, (end, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in lines))
    LIBC.prctl(*map(ctypes.c_long, (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
    description = struct.pack("HP", len(lines), ctypes.addressof(code))
    if LIBC.prctl(_PR_SET_SECCOMP, ctypes.c_long(2), description):
        raise NotAllowed("a seccomp filter")


def mount(path, options="size=256m", kind="tmpfs"):
    """In a mount namespace of this process's own."""
    user, group = os.getuid(), os.getgid()
    if LIBC.unshare(_NEW_MOUNTS | (_NEW_USERS if user else 0)):
        raise NotAllowed("a mount namespace")
    maps = {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}
    with contextlib.suppress(OSError):
        for name, text in maps.items() if user else ():
            Path("/proc/self", name).write_text(text)
    os.makedirs(path, exist_ok=True)
    if LIBC.mount(None, b"/", None, ctypes.c_ulong(_ALL_PRIVATE), None) or LIBC.mount(
        kind.encode(), os.fsencode(path), kind.encode(), ctypes.c_ulong(0), options.encode()
    ):
        raise NotAllowed(f"mounting {kind}")
