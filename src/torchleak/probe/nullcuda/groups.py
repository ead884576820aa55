"""Process groups whose other ranks are not there. PyTorch's own NCCL code runs all the same."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import time
import weakref
from types import SimpleNamespace
from typing import Any, Callable, Iterator
from urllib.parse import parse_qsl, urlsplit

from torchleak.probe.nullcuda.collectives import HostCollectives
from torchleak.probe.nullcuda.launchers import keep_to_this_machine, seat, seat_at_start
from torchleak.probe.nullcuda.limits import LIMIT
from torchleak.probe.nullcuda.named_ranks import ranks_named_in
from torchleak.probe.nullcuda.stores import QUIET_THREADS, open_store, stop_waiting_for_workers
from torchleak.probe.origin import local_modules
from torchleak.probe.program import compiler
from torchleak.probe.program.imports import after_import
from torchleak.protocol.messages import Message, PlaysRank, WakesRank

_EARLY_FORWARD_PASSES, _WATCHDOG_SECONDS = 3, 0.25


class Groups:
    """Make it first of all: a rank that is not needed sleeps here."""

    def __init__(self, folder: str, tell: Callable[[Message], None]) -> None:
        self._folder, self._tell = folder, tell
        self.ranks = seat_at_start(folder)
        self._is_alone = False
        self._stores: list[Any] = []
        self._woken: set[int] = set()

    def install(self) -> None:
        if self.ranks:
            self._tell(PlaysRank(self.ranks.rank, self.ranks.count))
        after_import("torch.distributed.launcher.api", keep_to_this_machine)

    def prepare(self, torch: Any) -> None:
        if not torch.distributed.is_available():
            return
        self._dist, self._c10d = torch.distributed, torch.distributed.distributed_c10d
        collectives = HostCollectives(torch, lambda: self.ranks, self._wake)
        _replace(self._c10d, "rendezvous", self._rendezvous)
        _replace(self._c10d, "_new_process_group_helper", self._new_group)
        stand_ins: dict[str, Callable[..., Any]] = {
            "_store_based_barrier": lambda original, given: None,
            # A split learns its size from the other ranks, so each group is made afresh.
            "_get_split_source": lambda original, given: None,
            "split_group": self._split,
            **collectives.stand_ins(),
        }
        for name, stand_in in stand_ins.items():
            _replace(self._c10d, name, stand_in, self._stands_in)
        _replace(self._dist.utils, "_verify_param_shape_across_processes", _verify, self._stands_in)
        after_import("torch.distributed.checkpoint.default_planner", self._accept_missing_shards)
        after_import("torch.distributed.fsdp._optim_utils", self._name_other_ranks_parameters)
        _let_the_watchdog_catch_up(self._dist.Reducer)
        if self.ranks:
            stop_waiting_for_workers(self._dist.TCPStore)

    def _stands_in(self) -> bool:
        return self._is_alone

    def _accept_missing_shards(self, planner: Any) -> None:
        """The answer for an empty checkpoint is "valid", in whatever form this release gives it."""
        _replace(
            planner,
            "_validate_global_plan",
            lambda original, given: original(global_plan=[], metadata=planner.Metadata({})),
            self._stands_in,
        )

    def _name_other_ranks_parameters(self, states: Any) -> None:
        """To save the optimizer, FSDP 1 gathers all ranks' names and checks that none is missing.

        Not by `_replace`, which needs the compiler: that imports this module as it loads.
        """
        if (convert := getattr(states, "_convert_state_with_orig_params", None)) is None:
            return

        def with_all_names(keys: Any, to_index: Any, to_unit: Any, *rest: Any, **named: Any) -> Any:
            own = {name for key in keys for name in key.unflat_param_names}
            others = [states._OptimStateKey((name,), True) for name in to_unit if name not in own]
            # Its own go last, since a unit's last parameter gives the states' dtype.
            return convert([*others * self._is_alone, *keys], to_index, to_unit, *rest, **named)

        states._convert_state_with_orig_params = with_all_names

    def _rendezvous(self, original: Any, given: dict[str, Any]) -> Iterator[tuple[Any, int, int]]:
        query = dict(parse_qsl(urlsplit(str(given["url"])).query))
        rank, count = (
            given[name] if given[name] >= 0 else query.get(name) or os.environ.get(name.upper())
            for name in ("rank", "world_size")
        )
        if rank is None or count is None or int(count) < 2:
            return original()  # type: ignore[no-any-return]
        return iter([(self._dist.HashStore(), int(rank), int(count))])

    def _new_group(self, original: Any, given: dict[str, Any]) -> Any:
        size, rank, backend = given["group_size"], given["group_rank"], given["backend"]
        if not given["global_ranks_in_group"]:  # the default group
            self._is_alone = size > 1 and "fake" not in backend
            if self._is_alone:
                self._join(rank, size)
        if not self._is_alone or rank is None:
            return original()
        if "mpi" in backend or "ucc" in backend:
            raise RuntimeError(f"{LIMIT} stand in for the {backend} backend; use nccl or gloo")
        store = self._stores[-1]
        if backend == "nccl":
            return original(store=store)
        options = {name: None for name in ("pg_options", "backend_options") if name in given}
        group, store = original(
            store=store,
            backend=self._c10d.Backend("nccl"),
            **options if backend == "gloo" else {},
        )
        if store is not None:
            self._add_host_backend(group, rank, size)
            self._c10d._world.pg_map[group] = (backend, store)
        return group, store

    def _join(self, rank: int, count: int) -> None:
        if self.ranks is None or self.ranks.count != count:
            self.ranks = seat(self._folder, count, rank)
        self.ranks.rank = rank
        self._tell(PlaysRank(rank, count))
        if rank == 0:
            for named in ranks_named_in(local_modules(), count):
                self._wake(named)
        os.environ.update(QUIET_THREADS)
        self._stores.append(open_store(self._dist))

    def _wake(self, rank: int) -> None:
        if self.ranks and rank not in self._woken:
            self._woken.add(rank)
            self.ranks.wake(rank)
            self._tell(WakesRank(rank))

    def _add_host_backend(self, group: Any, rank: int, size: int) -> None:
        """In place of gloo. Its collectives on the GPU go by NCCL, which takes as little there."""
        torch = sys.modules["torch"]
        fake = getattr(torch._C._distributed_c10d, "FakeProcessGroup", None)
        if fake:  # from torch 2.2
            backend = getattr(fake, "_create_internal", fake)(rank, size)
            group._register_backend(torch.device("cpu"), group.BackendType.GLOO, backend)

    def _split(self, original: Any, given: dict[str, Any]) -> Any:
        everyone = self._dist.get_process_group_ranks(given["parent_pg"] or self._dist.group.WORLD)
        parts = ([everyone[index] for index in part] for part in given["split_ranks"])
        own = next((part for part in parts if self._dist.get_rank() in part), None)
        return own and self._dist.new_group(own)


def _verify(original: Any, given: dict[str, Any]) -> None:
    """DDP would compare the ranks' shapes, partly in kernels."""
    if not any(tensor.is_cuda for tensor in given["tensors"]):
        raise RuntimeError(f"{LIMIT} run DDP on a model that is on the host; use --device cpu")


def _let_the_watchdog_catch_up(reducer_class: Any) -> None:
    """DDP remakes its buckets for the second step, and NCCL's watchdog may still hold the old ones.

    It lets go within a tenth of a second, which a real first step outlasts and ours does not.
    """
    rebuild = reducer_class._rebuild_buckets
    calls: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def _rebuild_buckets(reducer: Any) -> Any:
        calls[reducer] = calls.get(reducer, 0) + 1
        if calls[reducer] <= _EARLY_FORWARD_PASSES:
            time.sleep(_WATCHDOG_SECONDS)
        return rebuild(reducer)

    compiler.hide(_rebuild_buckets)
    reducer_class._rebuild_buckets = _rebuild_buckets


def _replace(
    module: Any, name: str, stand_in: Callable[..., Any], applies: Callable[[], bool] = lambda: True
) -> None:
    """`stand_in` gets the original call, which takes changes, and all the arguments by name."""
    if (function := getattr(module, name, None)) is None:
        return
    signature = inspect.signature(function)

    def call_stand_in(args: Any, kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()

        def original(**changes: Any) -> Any:
            bound.arguments.update(changes)
            return function(*bound.args, **bound.kwargs)

        return stand_in(original, dict(bound.arguments))

    uncompiled = SimpleNamespace(call=call_stand_in)

    @functools.wraps(function)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if compiler.is_tracing() or not applies():
            return function(*args, **kwargs)
        return uncompiled.call(args, kwargs)

    compiler.hide(replacement)
    compiler.never_compile(uncompiled, "call")
    for path, each in list(sys.modules.items()):  # they import it by name
        if (
            path.startswith(("torch.distributed", "torch.nn.parallel"))
            and vars(each).get(name) is function
        ):
            setattr(each, name, replacement)
