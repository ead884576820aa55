"""Looks through each DataLoader's data without the model, and brings its largest batches forward.

The look takes an iterator of its own. What it finds then stands in for the program's next batches,
so the program still gets as many as it expects.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import itertools
import time
import weakref
from collections import deque
from dataclasses import replace
from typing import Any, Callable, NamedTuple

import torch

from torchleak.probe.internals import loader_iterator_class
from torchleak.probe.peak.batch_sizes import Kept, LargestBatches
from torchleak.probe.program import compiler
from torchleak.protocol.peak import BUDGETS_FOR_A_PASS, LoaderScan

# A trainer fetches up to a step ahead, and a step's results may live on through the next.
_STEPS_TO_TAKE_EFFECT = 3
_BUDGETS_FOR_A_PART, _BUDGET_FOR_A_GLANCE = 5, 0.25
_MOST_SCANS = 8  # a program may make a new loader every few steps
_SECONDS_BETWEEN_SIGNS_OF_LIFE = 1.0


class Delivery(NamedTuple):
    step: int
    """How many had ended."""
    batch: int
    steps_early: int


class _Loader:
    def __init__(self, loader: Any, step: int) -> None:
        self.loader = weakref.ref(loader)
        self.fetched = 0
        self.first_step = self.last_step = step
        self.scan: LoaderScan | None = None
        self.waiting: deque[Kept | None] = deque()
        self.delivered_at: int | None = None
        self.explains_steps = False


class LoaderLookahead:
    def __init__(self, budget: float, before_delivery: Callable[[], object]) -> None:
        self._budget, self._before_delivery = budget, before_delivery
        self._step = 0
        self._all: list[_Loader] = []
        self._by_loader: weakref.WeakKeyDictionary[Any, _Loader] = weakref.WeakKeyDictionary()
        self._by_iterator: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._is_looking = False
        self._unused: list[tuple[weakref.ref[Any], float]] = []
        self.deliveries: list[Delivery] = []

    def install(self) -> None:
        kind = loader_iterator_class.get()
        create, fetch = kind.__init__, kind.__next__

        def __init__(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
            create(iterator, loader, *args, **kwargs)
            if not self._is_looking:
                with contextlib.suppress(TypeError):  # a subclass that cannot be hashed
                    self._by_iterator[iterator] = loader

        def __next__(iterator: Any) -> Any:
            batch = fetch(iterator)
            return batch if compiler.is_tracing() else self._choose(iterator, batch)

        compiler.hide(__init__, __next__)
        compiler.never_compile(self, "_choose")
        kind.__init__ = functools.wraps(create)(__init__)
        kind.__next__ = functools.wraps(fetch)(__next__)

    def step_ended(self) -> None:
        self._step += 1

    @property
    def is_in_use(self) -> bool:
        return bool(self._active())

    @property
    def is_awaited(self) -> bool:
        """The largest batch of a loader in use is yet to be found, or to go through the model."""
        return any(each.scan is None or not self._has_run(each) for each in self._active())

    @property
    def explains_steps(self) -> bool:
        return any(each.explains_steps for each in self._all)

    @property
    def unused_ratio(self) -> float:
        used = [each.loader() for each in self._all if each.fetched > 1]
        return max((ratio for loader, ratio in self._unused if loader() not in used), default=0.0)

    def scans(self) -> tuple[LoaderScan, ...]:
        scanned = ((each.scan, self._has_run(each)) for each in self._all if each.scan)
        return tuple(replace(scan, has_run=has_run) for scan, has_run in scanned)

    def look(
        self,
        *,
        is_due: bool,
        steps_vary: bool,
        accumulates: bool,
        on_progress: Callable[[], object],
    ) -> None:
        """Call it between steps. A loader that has only a rank's share is always due."""
        for each in self._active():
            loader = each.loader()
            if each.scan is None and loader is not None and (is_due or _is_a_share(loader)):
                self._is_looking = True
                try:
                    found = self._look_through(each, loader, steps_vary, on_progress)
                finally:
                    self._is_looking = False
                each.waiting.extend(found)
                if found and accumulates:
                    # Gaps of 2 and 3 batches: one of the three meets gradients that are being kept.
                    with contextlib.suppress(Exception):
                        first, second = (copy.deepcopy(found[-1]) for _ in range(2))
                        each.waiting.extend((None, first, None, None, second))

    def _active(self) -> list[_Loader]:
        """Those that feed the steps. One that was only peeked into does not."""
        has_seen_enough = sum(each.scan is not None for each in self._all) >= _MOST_SCANS
        return [
            each
            for each in self._all
            if self._step - each.last_step <= _STEPS_TO_TAKE_EFFECT
            and each.last_step > each.first_step
            and (each.scan or not has_seen_enough)
        ]

    def _has_run(self, each: _Loader) -> bool:
        if each.delivered_at is None:
            return not each.waiting
        return not each.waiting and self._step - each.delivered_at >= _STEPS_TO_TAKE_EFFECT

    def _choose(self, iterator: Any, batch: Any) -> Any:
        loader = None if self._is_looking else self._by_iterator.get(iterator)
        try:
            each = None if loader is None else self._by_loader.get(loader)
        except TypeError:
            return batch
        if loader is not None and each is None:
            each = self._by_loader[loader] = _Loader(loader, self._step)
            self._all = [*(old for old in self._all if old.scan or old.loader() is not None), each]
        if each is None:
            return batch
        each.fetched += 1
        each.last_step = self._step
        kept = each.waiting.popleft() if each.waiting else None
        if kept is None:
            return batch
        each.delivered_at = self._step
        per_step = max(1, round((each.fetched - 1) / max(1, self._step - each.first_step)))
        self._before_delivery()
        early = max(0, kept.number - each.fetched) // per_step
        self.deliveries.append(Delivery(self._step, kept.number, early))
        return kept.batch

    def _look_through(
        self, each: _Loader, loader: Any, steps_vary: bool, on_progress: Callable[[], object]
    ) -> list[Kept]:
        largest, length, is_whole = LargestBatches(), None, False
        began = said_at = first_at = time.monotonic()
        whole_seconds = None
        # The default collation refuses samples of different shapes, so it speaks for all the data.
        is_stacked = loader.collate_fn is torch.utils.data.default_collate
        is_stacked = is_stacked and (loader.batch_size or 0) > 1
        with contextlib.suppress(Exception), torch.random.fork_rng(devices=()):
            whole = _for_all_ranks(loader)
            with contextlib.suppress(TypeError):
                length = len(whole)
            for batch in whole._get_iterator():
                largest.add(batch)
                now = time.monotonic()
                first_at = now if largest.count == 1 else first_at
                if length and largest.count > 1:
                    whole_seconds = (now - first_at) * length / (largest.count - 1)
                if now - said_at > _SECONDS_BETWEEN_SIGNS_OF_LIFE:
                    said_at = now
                    on_progress()
                if now - began > self._budget and largest.count != length:
                    varies = largest.shapes_vary or steps_vary
                    if now - began > self._allowed(whole_seconds, varies, is_stacked):
                        break
            else:
                is_whole = True
        found = largest.largest(steps_vary=steps_vary)
        if not any(other.scan for other in self._all):
            self._compare_unused(largest, on_progress)
        each.explains_steps = is_whole and largest.can_explain_steps
        each.scan = LoaderScan(
            largest.count,
            largest.count if is_whole else length,
            is_whole,
            largest.shapes_vary or (bool(found) and largest.can_explain_steps),
            whole_seconds,
            found[-1].number if found else None,
            is_a_share=_is_a_share(loader),
        )
        return found

    def _compare_unused(self, used: LargestBatches, on_progress: Callable[[], object]) -> None:
        """A validation pass may be hours away. Streams are left alone: a look would use them up."""
        begun = [_source_of(each.loader()) for each in self._all if each.fetched > 1]
        loaders = (o for o in gc.get_objects() if issubclass(type(o), torch.utils.data.DataLoader))
        for loader in list(itertools.islice(loaders, _MOST_SCANS)):
            with contextlib.suppress(Exception), torch.random.fork_rng(devices=()):
                is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
                if is_stream or _source_of(loader) in begun:
                    continue
                largest, began = LargestBatches(), time.monotonic()
                for batch in _for_all_ranks(loader)._get_iterator():
                    largest.add(batch)
                    share = 1 if largest.shapes_vary else _BUDGET_FOR_A_GLANCE
                    if time.monotonic() - began > share * self._budget:
                        break
                self._unused.append((weakref.ref(loader), largest.times_as_large_as(used)))
            on_progress()

    def _allowed(self, whole_seconds: float | None, varies: bool, is_stacked: bool) -> float:
        longest = BUDGETS_FOR_A_PASS * self._budget
        if is_stacked and not varies:
            return self._budget
        if whole_seconds is None:
            return longest / 2 if varies else self._budget
        if whole_seconds <= longest:
            return 1.5 * longest
        return self._budget * (_BUDGETS_FOR_A_PART if varies else 1)


def _source_of(loader: Any) -> tuple[int, object]:
    """A trainer's wrapper has the same as the loader that it was given."""
    return id(getattr(loader, "dataset", None)), getattr(loader, "batch_size", None)


def _is_a_share(loader: Any) -> bool:
    """By torch's DistributedSampler, or by accelerate's wrapper of a batch sampler."""
    samplers = loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    shares = (
        s.num_replicas for s in samplers if isinstance(s, torch.utils.data.DistributedSampler)
    )
    return max(shares, default=getattr(loader.batch_sampler, "num_processes", 1)) > 1


def _for_all_ranks(loader: Any) -> Any:
    """A copy that also has the other ranks' batches, since nullcuda runs only two ranks."""

    def changed(original: Any, **attributes: object) -> Any:
        made = copy.copy(original)
        vars(made).update(attributes)
        return made

    def undivided(sampler: Any) -> Any:
        if not isinstance(sampler, torch.utils.data.DistributedSampler):
            return sampler
        return changed(sampler, num_replicas=1, rank=0, num_samples=sampler.total_size)

    batches = loader.batch_sampler
    if getattr(batches, "split_batches", None) is False:
        batches = batches.batch_sampler
    elif hasattr(batches, "sampler"):
        batches = changed(batches, sampler=undivided(batches.sampler))
    return changed(
        loader,
        sampler=undivided(loader.sampler),
        batch_sampler=batches,
        pin_memory=False,
        persistent_workers=False,
    )
