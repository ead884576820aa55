"""Starts the command with the probe on its path, and nothing else changed."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path

from torchleak import nullcuda
from torchleak.environments.interpreter import Interpreter
from torchleak.measuring.launch import workload_of
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.protocol.jobs import FOLDER_VARIABLE, JOB_FILE, MISSED_TRITON_FILE, Guard, Job, Watch
from torchleak.protocol.looks import LOOKS_FOLDER
from torchleak.protocol.wire import encode
from torchleak.support.paths import PACKAGE_DIR
from torchleak.support.progress import log
from torchleak.watch.job import JobState
from torchleak.watch.judging_thread import JudgingThread
from torchleak.watch.outside.jobs import CommandJob
from torchleak.watch.relay import Relay, ready_for_another
from torchleak.watch.trial import guarding

_LONGEST_TEMP_PATH = 60  # a socket's whole path must fit in 104 bytes
_MEND_TMPDIR = "Set TMPDIR to mend that."


def watch(
    request: Request, measurer: Measurer, show: Callable[[JobState], None], *, is_named: bool
) -> int:
    """The command's exit code, or minus its signal. `is_named`: the user chose the interpreter."""
    while True:
        with ready_for_another() if measurer.offers_triton(request) else nullcontext():
            if (status := _watch_once(request, measurer, show, is_named)) is not None:
                return status
        measurer.add_triton(request)


def _watch_once(
    request: Request, measurer: Measurer, show: Callable[[JobState], None], is_named: bool
) -> int | None:
    """None if the job was ended for lack of Triton."""
    interpreter = measurer.interpreter(request)
    variables = _variables(request, interpreter, is_named)
    searched = {"PATH": os.defpath, **variables}
    workload = workload_of(request, interpreter, searched)
    is_trial, undoing = request.device == "nullcuda", request.undoing
    with ExitStack() as held:
        with ExitStack() as trial:
            journal = trial.enter_context(undoing.journal()) if is_trial else ""
            guard = Guard(journal, not undoing.keeps_writes, True) if is_trial else None
            try:
                folder = _make_folder(held)
                job = Job(
                    Watch(),
                    workload,
                    request.probed_device,
                    package_dirs=tuple(map(str, interpreter.package_dirs)),
                    guard=guard,
                    offers_triton=measurer.offers_triton(request),
                )
                (folder / LOOKS_FOLDER).mkdir()
                (folder / JOB_FILE).write_bytes(encode(job))
                judging = JudgingThread(watched := CommandJob(request), folder, show)
            except OSError as error:
                if is_trial:
                    raise
                log.warning(f"torchleak: the command runs unwatched: {error}. {_MEND_TMPDIR}")
                return Relay(request.target.arguments, variables).wait()
            search_path = filter(
                None, (str(PACKAGE_DIR / "probe/startup"), variables.get("PYTHONPATH"))
            )
            variables |= {FOLDER_VARIABLE: str(folder), "PYTHONPATH": os.pathsep.join(search_path)}
            variables |= guard.variables if guard else {}
            enter = trial.enter_context(guarding(guard, folder, undoing)) if guard else None
            relay = Relay(request.target.arguments, variables, enter)
            watched.follow(relay.pid)
            judging.start()
            status: int | None = relay.wait()
        if (folder / MISSED_TRITON_FILE).exists():
            status = None
        judging.finish(status)
        return status


def _variables(request: Request, interpreter: Interpreter, is_named: bool) -> dict[str, str]:
    variables = {**os.environ, **interpreter.environment}
    if is_named:
        variables["PATH"] = os.pathsep.join(
            [str(interpreter.executable.parent), *os.get_exec_path()]
        )
    if request.device == "nullcuda":
        capacity = request.capacity or nullcuda.DEFAULT_CAPACITY
        variables |= nullcuda.launch_environment(interpreter, capacity, variables, request.gpus)
    return variables


def _make_folder(held: ExitStack) -> Path:
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH
    folder = tempfile.TemporaryDirectory(
        prefix="torchleak-", dir=None if is_short else "/tmp", ignore_cleanup_errors=True
    )
    return Path(held.enter_context(folder))
