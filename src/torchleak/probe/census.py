"""Weighs the growth that is no fault: logs, small records, and containers that have a limit."""

from __future__ import annotations

import contextlib
import gc
import numbers
import os
import signal
import sys
import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from functools import lru_cache
from itertools import compress
from typing import Any, Callable, Dict, Iterator

from torchleak.probe.containers import gathered_in_variables, limited_containers
from torchleak.probe.host import Host, open_host
from torchleak.probe.libc import IS_DARWIN
from torchleak.probe.objects import all_objects, inspecting, malloc_bytes, owned_objects, weigh
from torchleak.probe.sampler import StepCounter
from torchleak.protocol.wire import Decoder, encode
from torchleak.trace.model import Census, Depth, Weighed
from torchleak.trace.steps import TRAINING

_Owners = Dict[str, Weighed]
_COLLECTIONS = frozenset({list, dict, deque, set, OrderedDict, defaultdict})
_LEAST_ENTRIES, _MOST_ENTRIES = 4, 1_000_000
_LONGEST_STRING, _DEEPEST = 256, 3
_LONGEST_SECONDS = 60


def take_census(counter: StepCounter, depth: Depth, host: Host) -> Census:
    """In a fork, which may take objects apart and leaves no traces in the heap."""

    def weigh_all() -> Iterator[_Owners]:
        weighed: set[int] = set()  # so that nothing is subtracted twice
        with inspecting():
            yield dict(limited_containers(weighed))
            if counter.step_kind.loop and counter.step_kind.source not in TRAINING:
                yield {"gathered": gathered_in_variables(counter.step, weighed)}
            if depth != "containers":
                logs = [log for log in _find_logs() if id(log) not in weighed]
                yield {"log": _estimate(logs, weighed) if IS_DARWIN else _empty(logs)}
            if depth == "records":
                yield {"records": Weighed("records", {"heap": _record_bytes(weighed)})}

    parts = _in_place(weigh_all, host) if IS_DARWIN else _in_a_fork(weigh_all)
    owners = {key: owner for part in parts for key, owner in part.items()}
    return Census(counter.step_kind, counter.step, owners, has_worked=bool(parts))


def _in_a_fork(weigh_all: Callable[[], Iterator[_Owners]]) -> list[_Owners]:
    try:
        answers, answer = os.pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # the child takes no lock
            child = os.fork()
    except OSError:
        return []
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_LONGEST_SECONDS)
            gc.disable()  # a finaliser must not run twice
            with open(answer, "wb") as pipe:
                # A part that was still alive would be weighed as a log.
                for encoded in map(encode, weigh_all()):
                    pipe.write(encoded)
                    pipe.flush()
        finally:
            os._exit(0)
    os.close(answer)
    with open(answers, "rb") as pipe:
        parts: list[_Owners] = Decoder().feed(pipe.read())
    with contextlib.suppress(ChildProcessError):  # the program may reap all of its children
        os.waitpid(child, 0)
    return parts


def _in_place(weigh_all: Callable[[], Iterator[_Owners]], host: Host) -> list[_Owners]:
    """Where a process that has used Metal must not fork."""
    was_frozen, resident = gc.get_freeze_count(), host.memory()["resident"]
    try:
        return list(weigh_all())
    except RuntimeError:  # another thread changed a container meanwhile
        return []
    finally:
        if was_frozen:
            gc.freeze()
        host.probes_resident += host.memory()["resident"] - resident


def _empty(logs: list[Any]) -> Weighed:
    """What emptying them frees is their exact weight, so that the smallest leak shows beside it."""
    host = open_host()

    def heap() -> int:
        gc.freeze()
        gc.collect()  # with everything frozen, it only empties Python's free lists
        gc.unfreeze()
        return host.memory().get("heap", 0)

    before = heap()
    for index, log in enumerate(logs):
        log.clear()
        logs[index] = None
    return Weighed("log", {"heap": max(0, before - heap())})


def _estimate(logs: list[Any], weighed: set[int]) -> Weighed:
    owned = {id(item): item for log in logs for item in owned_objects(log)}
    weighed.update(owned)
    return Weighed("log", *weigh(list(owned.values())))


def _find_logs() -> list[Any]:
    """Collections with no limit that hold only numbers and short strings, and so no finaliser."""
    tracked = gc.get_objects()
    # A dict of numbers is not tracked, so it is found through what holds it.
    everything = [*tracked, *gc.get_referents(*tracked)]
    collections = compress(everything, map(_COLLECTIONS.__contains__, map(type, everything)))
    sized = {id(each): each for each in collections if _LEAST_ENTRIES <= len(each) <= _MOST_ENTRIES}
    return [c for c in sized.values() if not getattr(c, "maxlen", None) and _is_plain(c)]


def _is_plain(collection: Any) -> bool:
    inner = [collection]
    for _ in range(_DEEPEST):
        entries = gc.get_referents(*inner)
        kinds = set(map(type, entries))
        if not all(map(_may_be_logged, kinds)):
            return False
        if str in kinds and max(len(e) for e in entries if type(e) is str) > _LONGEST_STRING:
            return False
        nesting = {kind for kind in kinds if kind in _COLLECTIONS or issubclass(kind, tuple)}
        if not nesting:
            return True
        inner = [entry for entry in entries if type(entry) in nesting]
    return False


@lru_cache(maxsize=None)
def _may_be_logged(kind: Any) -> bool:
    is_number = kind.__module__ in ("builtins", "numpy") and issubclass(kind, numbers.Number)
    is_tuple = issubclass(kind, tuple) and not hasattr(kind, "__del__")
    # A named tuple refers to its class.
    return is_number or is_tuple or kind in (*_COLLECTIONS, str, type(None), type)


def _record_bytes(weighed: set[int]) -> int:
    """Of Python's own objects, without any that holds a block of data."""
    objects = [item for item in all_objects() if id(item) not in weighed]
    kinds = {kind for kind in set(map(type, objects)) if _holds_no_data(kind)}
    counted = compress(objects, map(kinds.__contains__, map(type, objects)))
    sizes = Counter(map(sys.getsizeof, counted))
    # With its table of attributes or entries, which is a block of its own.
    return sum((malloc_bytes(size) + 16 * (size >= 48)) * count for size, count in sizes.items())


def _holds_no_data(kind: Any) -> bool:
    bases = type.__dict__["__mro__"].__get__(kind)
    modules = {str(vars(base).get("__module__")).partition(".")[0] for base in bases}
    sizers = {base.__module__ for base in bases if "__sizeof__" in vars(base)}
    holds_data = "torch" in modules or issubclass(kind, (bytes, bytearray, memoryview))
    return not holds_data and sizers <= {"builtins", "collections"}
