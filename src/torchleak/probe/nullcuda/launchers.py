"""Decides which rank a process plays, under the program's own launcher."""

from __future__ import annotations

import functools
import os
import socket
from typing import Any

from torchleak.probe.nullcuda.ranks import Ranks
from torchleak.protocol.gpus import (
    DEVICES_VARIABLE,
    GPUS_VARIABLE,
    USUAL_MACHINE,
    device_variables,
    on_one_machine,
)

_PLAN_VARIABLE = "TORCHLEAK_NULLCUDA_PLAN"
"""From torchrun to its workers: the job's ranks, and how many of them one machine has."""
_SEATED_VARIABLE = "TORCHLEAK_NULLCUDA_SEATED"
"""A rank's own children inherit LOCAL_RANK, and are no further ranks."""


def keep_to_this_machine(elastic: Any) -> None:
    """torchrun, which `accelerate launch` runs too, starts one machine's workers and no more."""
    launch = elastic.launch_agent

    @functools.wraps(launch)
    def launch_agent(config: Any, entrypoint: Any, *args: Any, **kwargs: Any) -> Any:
        workers = config.nproc_per_node
        ranks = _ranks_meant(workers, config.max_nodes)
        if ranks > 1 and isinstance(entrypoint, str):
            config.nproc_per_node = on_one_machine(workers)
            os.environ[_PLAN_VARIABLE] = f"{ranks} {config.nproc_per_node}"
            # With a single worker a machine, the last rank needs a process too.
            config.nproc_per_node = max(config.nproc_per_node, min(ranks, USUAL_MACHINE))
            config.min_nodes = config.max_nodes = 1
            config.rdzv_backend, config.rdzv_endpoint = "static", f"127.0.0.1:{_free_port()}"
            config.rdzv_configs = {**config.rdzv_configs, "rank": 0}
        return launch(config, entrypoint, *args, **kwargs)

    elastic.launch_agent = launch_agent


def _ranks_meant(workers: int, machines: int) -> int:
    """More GPUs than one machine has mean more machines, each started like this one."""
    asked = int(os.environ.get(GPUS_VARIABLE) or 0)
    is_larger = asked > max(USUAL_MACHINE, workers) and machines == 1
    return asked if is_larger and asked % workers == 0 else workers * machines


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def seat_at_start(folder: str) -> Ranks | None:
    """Where the launcher names the rank in variables, so that one that sleeps imports nothing."""
    variables = os.environ
    local, count = variables.get("LOCAL_RANK", ""), variables.get("WORLD_SIZE", "")
    plan = variables.pop(_PLAN_VARIABLE, "") if local else ""
    if not (local.isdecimal() and count.isdecimal()) or int(count) < 2:
        return None
    if plan:
        ranks = _seat_by_plan(folder, int(local), int(count), *map(int, plan.split()))
    elif variables.get(_SEATED_VARIABLE) == local:
        return None
    else:  # Lightning gives no RANK
        _give_devices(int(variables.get("LOCAL_WORLD_SIZE") or int(local) + 1))
        ranks = seat(folder, int(count), int(variables.get("RANK") or local))
    variables[_SEATED_VARIABLE] = variables["LOCAL_RANK"]
    return ranks


def seat(folder: str, count: int, rank: int) -> Ranks:
    """For a process that can play no rank but its own. It returns once that one is needed."""
    ranks = Ranks.take_seat(folder, count, rank)
    here = min(count, int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ[DEVICES_VARIABLE]))
    is_at_an_end = rank in (0, count - 1) or (here > 1 and rank % here in (0, here - 1))
    if not (is_at_an_end and ranks.play(rank)):
        ranks.sleep_until_needed({rank})
    return ranks


def _seat_by_plan(folder: str, worker: int, workers: int, count: int, here: int) -> Ranks:
    ranks = Ranks.take_seat(folder, count, worker)
    if worker in (0, workers - 1):
        ranks.play(count - 1 if worker else 0)
    else:
        ranks.sleep_until_needed(range(1, count - 1))
    numbers = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), ranks.rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), count),
        "LOCAL_RANK": ranks.rank % here,
        "LOCAL_WORLD_SIZE": here,
        "GROUP_RANK": ranks.rank // here,
        "GROUP_WORLD_SIZE": -(-count // here),
    }
    os.environ.update({name: str(number) for name, number in numbers.items()})
    _give_devices(here)
    return ranks


def _give_devices(here: int) -> None:
    """One for each of a machine's ranks, unless --gpus has said that there are fewer."""
    asked = int(os.environ.get(GPUS_VARIABLE) or here)
    if asked >= here > int(os.environ[DEVICES_VARIABLE]):
        os.environ.update(device_variables(here))
