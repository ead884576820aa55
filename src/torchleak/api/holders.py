"""Finds who holds a leak in the caller's own process, and leaves every object as it is."""

import contextlib
import gc
from collections.abc import Callable

from torchleak.protocol.findings import GrowingObject
from torchleak.support.units import MIB
from torchleak.verdict.model import Verdict

_LONGEST_STRIDE, _MOST_BYTES = 100, 64 * MIB


class Search:
    """Is told of steps, and takes its censuses among them."""

    def __init__(self, work: Callable[[], object], verdict: Verdict) -> None:
        # These import torch, which the package must load without.
        from torchleak.probe.explain.roots import Root
        from torchleak.probe.explain.search import CENSUSES, HolderSearch

        given = Root("callable", "user", {"step": work}, scope="reached from the callable")
        self._search = HolderSearch(verdict.faults[0].counter, [given])
        by_size = _MOST_BYTES // (verdict.faults[0].bytes_per_step or 1)
        self._stride = max(1, min(verdict.steps // 8, _LONGEST_STRIDE, by_size))
        self._step, self._last_step = -1, (CENSUSES - 1) * self._stride
        self.found: list[GrowingObject] = []

    def tick(self) -> bool:
        """False once it is done."""
        self._step += 1
        if self._step % self._stride == 0 and self._step <= self._last_step:
            search = self._search
            graph = search.take_census(self._step)
            search.watch_suspects(graph)
            if self._step == self._last_step:
                self.found = search.holders(graph)
            gc.freeze()  # the program's own collections stay cheap
        return self._step < self._last_step

    def close(self) -> None:
        self._search.watch.stop()
        gc.unfreeze()


def search_between_calls(step: Callable[[], object], verdict: Verdict) -> list[GrowingObject]:
    with contextlib.closing(Search(step, verdict)) as search:
        # The verdict stands if the step has used up its input, or the memory.
        with contextlib.suppress(Exception):
            while search.tick():
                step()
        return search.found
