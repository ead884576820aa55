"""Where asv has no extension point. This is private API, which is why asv's version is pinned."""

import logging
import signal
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

from asv.benchmarks import Benchmarks
from asv.commands.asv_profiling import Profile
from asv.commands.check import Check
from asv.commands.compare import Compare
from asv.commands.continuous import Continuous
from asv.commands.find import Find
from asv.commands.preview import Preview
from asv.commands.publish import Publish
from asv.commands.rm import Rm
from asv.commands.run import Run
from asv.commands.show import Show
from asv.commands.update import Update
from asv.machine import Machine
from asv.repo import get_repo
from asv.results import Results
from asv.util import UserError

from torchleak.asv_plugin.discovery import Discovery
from torchleak.asv_plugin.export import export_results, official_entries, result_file
from torchleak.asv_plugin.history import release_of
from torchleak.asv_plugin.noise import stats_of_result
from torchleak.asv_plugin.publisher import finish_pages, refuse_foreign_pages, site_around
from torchleak.asv_plugin.spawner import ReleaseSpawner
from torchleak.asv_plugin.workspace import Workspace
from torchleak.measuring.archive import Archive
from torchleak.measuring.request import Request
from torchleak.records.hardware import describe_this_machine, read_description
from torchleak.records.machine import machine_name
from torchleak.records.model import Entry
from torchleak.records.ownership import ForeignResults
from torchleak.records.store import RecordStore
from torchleak.report.sweep import warn_of_unusual_conditions
from torchleak.support.errors import TorchleakError
from torchleak.support.server import open_server
from torchleak.support.text import printable
from torchleak.sweep.timer import Timer
from torchleak.targets.catalogue import IMPORT_TORCH
from torchleak.trace.model import Limits

AsvCommand = Callable[[], int | None]
"""asv's own command, which returns its exit code."""


@cache
def install_hooks() -> None:
    for handler in logging.getLogger().handlers:  # asv's own, which torchleak's progress reaches
        handler.addFilter(_as_plain_text)
    Machine.load = staticmethod(_named_machine)
    for command in (Run, Continuous, Find):
        _wrap(command, _measure)
    for command in (Check, Show, Update):
        _wrap(command, _read)
    _wrap(Compare, _compare)
    _wrap(Preview, _preview)
    _wrap(Profile, _refuse_to_profile)
    _wrap(Publish, _publish)
    _wrap(Rm, _remove)


def _as_plain_text(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


def _wrap(command: Any, around: Callable[[AsvCommand, Any, Namespace], int | None]) -> None:
    """Also reports our failures the way that asv does."""
    stock = command.run_from_conf_args

    def run(conf: Any, arguments: Namespace, **options: Any) -> int | None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with patch.object(Benchmarks, "_disc_benchmarks", Discovery()):
                return around(lambda: stock(conf, arguments, **options), conf, arguments)
        except ForeignResults as error:
            raise UserError(
                f"{error.cause}, so it is left as it is. Move it away, or set results_dir and "
                "repo in asv.conf.json to another folder."
            ) from None
        except (TorchleakError, OSError) as error:
            raise UserError(str(error)) from None
        except KeyboardInterrupt:
            raise UserError("Interrupted. Finished measurements are kept.") from None

    command.run_from_conf_args = staticmethod(run)


@contextmanager
def _in_workspace(conf: Any) -> Iterator[Workspace]:
    results = Path(conf.results_dir)
    store = RecordStore(results)
    stored = {name: official_entries(store, name) for name in store.machines()}
    machines = {n: (read_description(results / n) or {}, own) for n, own in stored.items() if own}
    with tempfile.TemporaryDirectory() as scratch, patch.object(conf, "results_dir", scratch):
        yield Workspace(Path(scratch), machines, results)


def _read(stock: AsvCommand, conf: Any, arguments: Namespace) -> int | None:
    with _in_workspace(conf):
        return stock()


def _measure(stock: AsvCommand, conf: Any, arguments: Namespace) -> int | None:
    if getattr(arguments, "profile", False):
        _refuse_to_profile(stock, conf, arguments)
    arguments.parallel = 1  # there is one environment, and it holds locks
    warn_of_unusual_conditions()
    results, asv_save = Path(conf.results_dir).absolute(), Results.save
    archive = Archive(arguments.machine, results)
    keeps = not (getattr(arguments, "dry_run", False) or getattr(arguments, "skip_save", False))

    def keep(entry: Entry) -> None:
        if keeps and entry.build:
            if entry.build != "external":
                describe_this_machine(archive.history, archive.machine)
            archive.keep(entry)

    def save(measured: Any, folder: str) -> None:
        asv_save(measured, folder)
        if not Request(IMPORT_TORCH).settings():
            workspace.copy_back(results)

    def get_spawner(env: Any, root: str, launch_method: str) -> ReleaseSpawner:
        return ReleaseSpawner(env, root, timer, keep)

    with ExitStack() as stack:
        if keeps:
            archive.history.refuse_foreign(archive.machine)
            export_results(results)
            stack.callback(export_results, results)
        workspace = stack.enter_context(_in_workspace(conf))
        budget = 0.0 if getattr(arguments, "quick", False) else Limits.budget
        timer = stack.enter_context(Timer(archive, budget=budget))
        stack.enter_context(patch("asv.results.compute_stats", stats_of_result))
        stack.enter_context(patch.object(Results, "save", save))
        stack.enter_context(patch("asv.runner.get_spawner", get_spawner))
        status = stock()
    # Where --bench chose, a file that could not be imported may not have been asked for.
    return status or (2 if Benchmarks._disc_benchmarks.left_some_out and not arguments.bench else 0)


def _remove(stock: AsvCommand, conf: Any, arguments: Namespace) -> int | None:
    results = Path(conf.results_dir)
    with _in_workspace(conf) as workspace:
        status = stock()
        workspace.copy_back(results)
    return status


def _compare(stock: AsvCommand, conf: Any, arguments: Namespace) -> int | None:
    """In a clone the committed history is a second machine, and asv would refuse to choose."""
    names = (arguments.revision1, arguments.revision2)
    wanted = {release_of(get_repo(conf).get_hash_from_name(name)) for name in names}
    with _in_workspace(conf) as workspace:
        able = [
            machine
            for machine in workspace.machines
            if all(result_file(workspace.folder / machine, release).exists() for release in wanted)
        ]
        if arguments.machine is None:
            if not able:
                spec = ",".join(sorted(wanted))
                raise UserError(f"No machine has results for both. Measure them: asv run {spec}")
            if len(able) == 1:
                arguments.machine = able[0]
            elif machine_name() in able:
                arguments.machine = machine_name()
        return stock()


def _publish(stock: AsvCommand, conf: Any, arguments: Namespace) -> int | None:
    conf.html_dir = arguments.html_dir or conf.html_dir
    html = Path(conf.html_dir)
    refuse_foreign_pages(html)
    status = _read(stock, conf, arguments)
    finish_pages(html, site_around(html))
    return status


def _preview(stock: AsvCommand, conf: Any, arguments: Namespace) -> int | None:
    """asv's own server prints a loopback address but listens on every interface."""
    html = Path(arguments.html_dir or conf.html_dir).absolute()
    if not html.exists():
        _publish(lambda: Publish.run(conf), conf, arguments)
    server = open_server(html, arguments.port or None)
    with patch("asv.commands.preview.create_httpd", lambda *_, **__: (server, server.url)):
        return stock()


def _refuse_to_profile(stock: AsvCommand, conf: Any, arguments: Namespace) -> None:
    raise UserError(
        "The workloads run in the probe's processes, out of cProfile's reach. "
        "`torchleak explain NAME` shows which line allocates."
    )


def _named_machine(**options: Any) -> Any:
    """Asks nothing, never takes the host name, and leaves ~/.asv-machine.json alone."""
    machine = Machine()
    machine.machine = machine_name(options.get("machine_name"))
    return machine
