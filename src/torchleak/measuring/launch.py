"""What a measured interpreter starts with: its environment variables, and its workload."""

import functools
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from torchleak import nullcuda
from torchleak.environments.interpreter import Interpreter
from torchleak.environments.processes import run_tethered
from torchleak.measuring.request import Request
from torchleak.protocol.jobs import Program, Scenario
from torchleak.support.errors import UsageError
from torchleak.support.progress import warn_once

# A thread's cache of freed blocks counts as in use, and each further arena reserves address space.
_EXACT_HEAP = {
    "GLIBC_TUNABLES": (":", "glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1"),
    "MALLOC_CONF": (",", "tcache:false"),  # jemalloc's
}
_START_SECONDS = 30


def launch_variables(
    interpreter: Interpreter, request: Request, *, exact_heap: bool
) -> dict[str, str]:
    variables = {"MPLBACKEND": "Agg", **os.environ, **interpreter.environment}
    if interpreter.release:
        variables.pop("PYTHONHOME", None)
        # The environment is ours, and torch takes several times as long to import uncompiled.
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
    variables["PYTHONUNBUFFERED"] = "1"  # so that a crash's last words reach the log
    variables["PYTHONFAULTHANDLER"] = "1"
    variables.update(_thread_variables(request))
    if exact_heap:
        if interpreter.release or _takes_malloc(interpreter.executable):
            variables["PYTHONMALLOC"] = "malloc"  # Python's own pools would hide small objects
        variables.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads crawl on busy cores
        # The record of the last 2,000 collectives fills for longer than most runs, like a leak.
        if request.target.kind != "scenario" and not _sizes_flight_recorder(request):
            variables.setdefault("TORCH_FR_BUFFER_SIZE", "0")
        for name, (separator, settings) in _EXACT_HEAP.items():
            variables[name] = separator.join(filter(None, (variables.get(name), settings)))
    variables.update(request.target.environment)
    if request.target.kind == "command":
        # Not the folder of a Python that PATH leads to anyway: /usr/bin would hide other tools.
        own = (
            []
            if shutil.which(interpreter.executable.name) == str(interpreter.executable)
            else [interpreter.executable.parent]
        )
        folders = [*(folder / "bin" for folder in interpreter.package_dirs), *own]
        variables["PATH"] = os.pathsep.join([*map(str, folders), *os.get_exec_path()])
    if request.device == "cpu":
        # Otherwise a script that picks cuda when it can would leak where nobody is counting.
        variables["CUDA_VISIBLE_DEVICES"] = ""
    elif request.device == "nullcuda":
        variables.pop("CUDA_VISIBLE_DEVICES", None)
        capacity = request.capacity or nullcuda.DEFAULT_CAPACITY
        variables.update(
            nullcuda.launch_environment(interpreter, capacity, variables, request.gpus)
        )
    return variables


def _thread_variables(request: Request) -> dict[str, str]:
    if request.threads is None:
        return {}
    count = str(request.threads)
    variables = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), count)
    if request.target.kind != "scenario":
        return {**variables, "OPENBLAS_NUM_THREADS": count}
    for name in variables:
        if (exported := os.environ.get(name, "").strip()) not in ("", count):
            warn_once(
                f"{name} is {count} while measuring, not your {exported[:20]}. "
                "`check --threads N` chooses the number."
            )
    return {**variables, "OPENBLAS_NUM_THREADS": "1"}


def _sizes_flight_recorder(request: Request) -> bool:
    """By the variable's older name, which torch ignores if the newer one is set."""
    texts = (*os.environ, request.target.source, *request.target.arguments)
    return any("TORCH_NCCL_TRACE_BUFFER_SIZE" in text for text in texts)


@functools.cache
def _takes_malloc(python: Path) -> bool:
    """A free-threaded build refuses to start with it."""
    variables = {**os.environ, "PYTHONMALLOC": "malloc"}
    trial = run_tethered([python, "-S", "-c", ""], environment=variables, timeout=_START_SECONDS)
    return trial.returncode == 0


def workload_of(
    request: Request, interpreter: Interpreter, variables: Mapping[str, str]
) -> Scenario | Program:
    target, path = request.target, str(request.target.path)
    if target.kind == "scenario":
        return Scenario(path, target.source, target.arguments, request.variant, request.chosen_size)
    if target.kind == "script":
        command = (str(interpreter.executable), path, *target.arguments)
        return Program(command, target.step, path, target.source)
    name = target.arguments[0]
    if not shutil.which(name, path=variables["PATH"]):
        if os.path.isfile(name):
            way_out = f"put {'python' if name.endswith('.py') else 'bash'} before it"
        elif interpreter.release:
            way_out = "add the package that has it with --with"
        else:
            way_out = "check its name, and activate its environment"
        raise UsageError(f"the command {name!r} was not found, or cannot be executed; {way_out}")
    return Program(target.arguments, target.step)
