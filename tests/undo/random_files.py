"""A random tree, and a program that does random things to it. No link leads out of the tree."""

import contextlib
import ctypes
import mmap
import os
import random
import shutil
import threading
import zlib

from undo.guarded import LIBC, MIB, Child

NAMES = ("a", "b", "model.pt", "fd", "1", "x (deleted)", "new\nline", "\udcff-é", "-", "n" * 200)
MODES = (0o644, 0o644, 0o600, 0o444, 0o755, 0o555, 0o700)
_AT_FDCWD, _RENAME_NOREPLACE, _RENAME_EXCHANGE = -100, 1, 2
_OPENINGS = {
    "w": os.O_WRONLY | os.O_CREAT | os.O_TRUNC,
    "w+": os.O_RDWR | os.O_CREAT | os.O_TRUNC,
    "a": os.O_WRONLY | os.O_CREAT | os.O_APPEND,
    "a+": os.O_RDWR | os.O_CREAT | os.O_APPEND,
    "r+": os.O_RDWR,
    "x": os.O_WRONLY | os.O_CREAT | os.O_EXCL,
    "lock": os.O_RDONLY | os.O_CREAT,
    "not through a link": os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW,
}


def grow_tree(top, seed, *, has_hard_links=True):
    dice, folders, files, modes = random.Random(seed), [str(top)], [], []
    for _ in range(dice.randint(8, 24)):
        path = os.path.join(dice.choice(folders), dice.choice(NAMES))
        kind = dice.choice(["small"] * 5 + ["folder"] * 4 + ["link", "symlink"] * 2 + ["odd"] * 2)
        kind = dice.choice(["large", "large", "sparse", "fifo"]) if kind == "odd" else kind
        if os.path.lexists(path):
            continue
        if kind == "symlink":
            os.symlink(dice.choice([*NAMES, *folders[1:], *files]), path)
            continue
        if kind == "folder":
            os.mkdir(path)
            folders.append(path)
        elif kind == "fifo":
            os.mkfifo(path)
        elif kind == "link" and files and has_hard_links:
            os.link(dice.choice(files), path)
        else:
            with open(path, "wb") as file:
                file.seek(2 * MIB if kind == "sparse" else 0)
                repeats = MIB // 8 + 9 if kind == "large" else dice.choice([0, 1, 9, 700])
                file.write(b"%08x" % dice.getrandbits(32) * repeats)
            os.utime(path, ns=(0, dice.getrandbits(60)))
            files.append(path)
        if dice.random() < 0.2:
            with contextlib.suppress(OSError):
                os.setxattr(path, "user.a", b"\0old")
        modes.append((path, dice.choice([0o755] * 5 + [0o555] if kind == "folder" else MODES)))
    for path, mode in modes:
        os.chmod(path, mode)


def paths_in(top="."):
    walk = ((above, folders + files) for above, folders, files in os.walk(top))
    return sorted(os.path.join(above, name) for above, names in walk for name in names)


class Program:
    """With `only_python` it keeps to what audit hooks can see."""

    def __init__(self, seed, *, only_python=False, extra=()):
        self.dice, self.held, self.seen = random.Random(seed), [], []
        self._last_open = None
        self.acts = [
            *[self.open] * 6,
            *[self.rename, self.write, self.remove] * 3,
            *(self.save, self.truncate, self.use_descriptor, self.close, self.rmtree, self.mkdir),
            *(self.link, self.symlink, self.chmod, self.utime, self.xattr, self.fifo),
            *(() if only_python else (self.exchange, self.temporary, self.reopen)),
            *extra,
        ]

    def run(self, count):
        """What each operation gave."""
        for _ in range(count):
            act, first, second = self.dice.choice(self.acts), self._path(0.8), self._path(0.4)
            try:
                result = act(first, second)
            except OSError as error:
                result = error.strerror
            self.seen.append((act.__name__, first, second, result))
        return self.seen

    def _path(self, chance_of_existing):
        paths, name, roll = paths_in(), self.dice.choice(NAMES), self.dice.random()
        if paths and roll < 0.04:
            return self.dice.choice(paths) + self.dice.choice([f"/{name}", "/"])
        if paths and roll < chance_of_existing:
            return self.dice.choice(paths)
        return os.path.join(self.dice.choice([".", *filter(os.path.isdir, paths)]), name)

    @contextlib.contextmanager
    def _spelled(self, path):
        """A name, and the descriptor of the folder that it starts from."""
        roll = self.dice.random()
        if roll < 0.7 or path.endswith("/"):
            yield (os.path.join(os.getcwd(), path) if roll < 0.2 else path), None
            return
        folder = os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY)
        try:
            yield os.path.basename(path), folder
        finally:
            os.close(folder)

    def _data(self):
        return b"%04x" % self.dice.getrandbits(16) * self.dice.choice([1, 5, 2000])

    def _use(self, descriptor):
        self.held.append(descriptor)
        with contextlib.suppress(OSError):
            os.write(descriptor, self._data())
        if self.dice.random() < 0.65:
            os.close(self.held.pop())

    def open(self, path, _):
        how = self.dice.choice([*_OPENINGS, "w", "a"])
        if self._last_open and self.dice.random() < 0.3:  # as a log is
            path, how = self._last_open
        self._last_open = path, how
        if threading.active_count() > 1 and os.path.exists(path) and not os.path.isfile(path):
            return None  # a fifo's close, racing with its replacement, passes for another's write
        with self._spelled(path) as (name, folder):
            self._use(os.open(name, _OPENINGS[how] | os.O_NONBLOCK, 0o644, dir_fd=folder))
        return how

    def save(self, path, temporary):
        with open(temporary, "xb") as file:
            file.write(self._data())
        os.replace(temporary, path)

    def write(self, *_):
        return bool(self.held) and os.write(self.dice.choice(self.held), self._data())

    def close(self, *_):
        while self.held and self.dice.random() < 0.7:
            os.close(self.held.pop(self.dice.randrange(len(self.held))))

    def use_descriptor(self, *_):
        how = self.dice.choice(["truncate", "allocate", "chmod", "map", "read"])
        if not self.held:
            return None
        descriptor = self.dice.choice(self.held)
        if how == "truncate":
            os.ftruncate(descriptor, self.dice.choice([0, 3, 9000]))
        elif how == "allocate":
            os.posix_fallocate(descriptor, 0, 10_000)
        elif how == "chmod":
            os.fchmod(descriptor, self.dice.choice(MODES))
        elif how == "map" and threading.active_count() == 1:  # cut short, it would be a SIGBUS
            with contextlib.suppress(ValueError), mmap.mmap(descriptor, 2) as memory:
                memory[:] = b"mm"
        return how, zlib.crc32(os.pread(descriptor, 100, 0))

    def reopen(self, *_):
        if self.held:
            self._use(os.open(f"/proc/self/fd/{self.dice.choice(self.held)}", os.O_RDWR))

    def temporary(self, _, path):
        descriptor = os.open(os.path.dirname(path), os.O_TMPFILE | os.O_WRONLY, 0o644)
        self.held.append(descriptor)
        os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)

    def truncate(self, path, _):
        os.truncate(path, self.dice.choice([0, 3, MIB + 5]))

    def remove(self, path, _):
        with self._spelled(path) as (name, folder):
            (os.rmdir if self.dice.random() < 0.25 else os.unlink)(name, dir_fd=folder)

    def rmtree(self, path, _):
        if os.path.isdir(path):
            shutil.rmtree(path, ignore_errors=True)

    def mkdir(self, _, path):
        with self._spelled(path) as (name, folder):
            os.mkdir(name, dir_fd=folder)

    def fifo(self, _, path):
        os.mkfifo(path)

    def rename(self, path, new_path):
        with self._spelled(path) as (old, start), self._spelled(new_path) as (new, new_start):
            os.rename(old, new, src_dir_fd=start, dst_dir_fd=new_start)

    def exchange(self, path, other):
        flag = self.dice.choice([_RENAME_EXCHANGE] * 3 + [_RENAME_NOREPLACE])
        if LIBC.renameat2(_AT_FDCWD, os.fsencode(path), _AT_FDCWD, os.fsencode(other), flag):
            return os.strerror(ctypes.get_errno())
        return flag

    def link(self, path, new_path):
        os.link(path, new_path)

    def symlink(self, target, path):
        os.symlink(self.dice.choice([os.path.abspath(target), os.path.basename(target)]), path)

    def chmod(self, path, _):
        with self._spelled(path) as (name, folder):
            os.chmod(name, self.dice.choice([*MODES, 0o000]), dir_fd=folder)

    def utime(self, path, _):
        os.utime(path, self.dice.choice([None, (5, 5)]))

    def xattr(self, path, _):
        if self.dice.random() < 0.4:
            os.removexattr(path, "user.a")
        os.setxattr(path, self.dice.choice(["user.a", "user.b"]), b"new")


def run_at_once(seed, count, *, only_python):
    """Two threads in each of two processes, all on the same files."""

    def in_threads(first):
        programs = [Program(first + each, only_python=only_python) for each in range(2)]
        threads = [threading.Thread(target=each.run, args=[count]) for each in programs]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return [each.seen for each in programs]

    child = Child(lambda: in_threads(4 * seed))
    return in_threads(4 * seed + 2), child.result()
