"""Weighs the growth that is no fault: logged numbers, and containers that have a limit."""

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
from typing import Any

from torchleak.probe.libc import IS_DARWIN
from torchleak.probe.objects import LRU_CACHE, all_objects, malloc_bytes, owned_bytes
from torchleak.protocol.wire import Decoder, encode
from torchleak.verdict.benign import BOOKKEEPING_BYTES, LOG_BYTES, Census, Limited

_COLLECTIONS = frozenset({list, dict, deque, set, OrderedDict, defaultdict})
_LEAST_ENTRIES, _MOST_ENTRIES = 4, 50_000
_LONGEST_STRING, _DEEPEST = 256, 3
_LONGEST_SECONDS = 60


def take_census(rate: float) -> Census | None:
    """Taken in a fork, since looking at every object would leave its traces in the heap."""
    if IS_DARWIN:
        return _take_in_place(rate)
    try:
        answers, answer = os.pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # the child takes no lock
            child = os.fork()
    except OSError:
        return None
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_LONGEST_SECONDS)
            gc.disable()  # a finaliser must not run twice
            gc.unfreeze()
            with open(answer, "wb") as pipe:
                pipe.write(encode(_take(rate)))
        finally:
            os._exit(0)
    os.close(answer)
    with open(answers, "rb") as pipe:
        found: list[Census] = Decoder().feed(pipe.read())
    with contextlib.suppress(ChildProcessError):  # the program may reap all of its children
        os.waitpid(child, 0)
    return found[0] if found else None


def _take_in_place(rate: float) -> Census | None:
    """Where a process that has used Metal must not fork."""
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    try:
        return _take(rate)
    except RuntimeError:  # another thread changed a container meanwhile
        return None
    finally:
        if was_frozen:
            gc.freeze()


def _take(rate: float) -> Census:
    """`rate` is the growth per step so far, which says what it may be."""
    limited = _limited()
    logged = _logged_bytes() if rate < 2 * LOG_BYTES else None
    return Census(logged, limited, _object_bytes() if rate < 2 * BOOKKEEPING_BYTES else None)


def _object_bytes() -> int:
    """Of Python's own objects, without any that holds a block of data."""
    objects = all_objects()
    kinds = {kind for kind in set(map(type, objects)) if _is_bookkeeping(kind)}
    counted = compress(objects, map(kinds.__contains__, map(type, objects)))
    sizes = Counter(map(sys.getsizeof, counted))
    # With its table of attributes or entries, which is a block of its own.
    return sum((malloc_bytes(size) + 16 * (size >= 48)) * count for size, count in sizes.items())


def _is_bookkeeping(kind: Any) -> bool:
    bases = type.__dict__["__mro__"].__get__(kind)
    modules = {str(vars(base).get("__module__")).partition(".")[0] for base in bases}
    sizers = {base.__module__ for base in bases if "__sizeof__" in vars(base)}
    holds_data = "torch" in modules or issubclass(kind, (bytes, bytearray, memoryview))
    return not holds_data and sizers <= {"builtins", "collections"}


def _limited() -> dict[int, Limited]:
    """Those that are still filling, by their address."""
    found = {}
    for item in [item for item in gc.get_objects() if type(item) in (deque, LRU_CACHE)]:
        if type(item) is deque:
            name, length, limit = "a deque", len(item), item.maxlen
        else:
            _, _, limit, length = item.cache_info()
            name = f"the cache of {getattr(item, '__name__', 'a function')}()"
        if limit and 0 < length < limit:
            found[id(item)] = Limited(name, length, limit, owned_bytes(item))
    return found


def _logged_bytes() -> int:
    tracked = gc.get_objects()
    # A dict of numbers is not tracked, so it is found through what holds it.
    everything = [*tracked, *gc.get_referents(*tracked)]
    collections = compress(everything, map(_COLLECTIONS.__contains__, map(type, everything)))
    plain: dict[int, object] = {}
    for item in {
        id(c): c for c in collections if _LEAST_ENTRIES <= len(c) <= _MOST_ENTRIES
    }.values():
        for level in () if getattr(item, "maxlen", None) else _levels_if_plain(item):
            plain.update(zip(map(id, level), level))
    blocks = sum(map(malloc_bytes, map(sys.getsizeof, plain.values())))
    # A collection's table is a block of its own.
    return blocks + 16 * sum(map(_COLLECTIONS.__contains__, map(type, plain.values())))


def _levels_if_plain(collection: Any) -> list[list[Any]]:
    """It, its entries, theirs and so on; nothing if any is more than a number or a short string."""
    levels = [[collection]]
    inner = levels[0]
    while inner:
        level = gc.get_referents(*inner)
        kinds = set(map(type, level))
        if len(levels) > _DEEPEST or not all(map(_may_be_logged, kinds)):
            return []
        if str in kinds and max(len(e) for e in level if type(e) is str) > _LONGEST_STRING:
            return []
        # The collector passes over a dict's keys where they are all strings.
        levels.append([*level, *(key for each in inner if type(each) is dict for key in each)])
        nesting = {kind for kind in kinds if kind in _COLLECTIONS or issubclass(kind, tuple)}
        inner = [entry for entry in level if type(entry) in nesting] if nesting else []
    return levels


@lru_cache(maxsize=None)
def _may_be_logged(kind: Any) -> bool:
    is_number = kind.__module__ in ("builtins", "numpy") and issubclass(kind, numbers.Number)
    # A named tuple refers to its class.
    return is_number or kind in (*_COLLECTIONS, str, type(None), type) or issubclass(kind, tuple)
