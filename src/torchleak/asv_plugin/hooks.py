"""Where asv has no extension point. This is private API, which is why asv's version is pinned."""

import logging
import os
import signal
import tempfile
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

from asv import results as asv_results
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
from asv.graph import GraphSet
from asv.machine import Machine
from asv.repo import get_repo
from asv.util import UserError
from asv_runner.console import color_print

from torchleak.asv_plugin.export import result_name, stored_entries
from torchleak.asv_plugin.history import release_of
from torchleak.asv_plugin.overviews import detect_own_steps
from torchleak.asv_plugin.publisher import finish_pages, refuse_foreign_pages, site_around
from torchleak.asv_plugin.workspace import Place, Workspace, list_packages
from torchleak.records.hardware import read_description
from torchleak.records.machine import machine_name
from torchleak.records.ownership import ForeignResults
from torchleak.records.store import RecordStore
from torchleak.releases.table import is_release
from torchleak.support.errors import TorchleakError
from torchleak.support.progress import log
from torchleak.support.text import printable

_WHOLE_VERSION = 80

AsvCommand = Callable[[], int | None]
"""asv's own command, which returns its exit code."""


@cache
def install_hooks() -> None:
    for handler in logging.getLogger().handlers:  # asv's own, which torchleak's progress reaches
        handler.addFilter(_as_plain_text)
    Machine.load = staticmethod(_named_machine)
    GraphSet.detect_steps = detect_own_steps
    # A tag is whole: asv would cut it short, and take a release's for the start of a build's.
    asv_results.get_filename = lambda machine, *rest: os.path.join(machine, result_name(*rest))
    asv_results.get_result_hash_from_prefix = lambda folder, machine, tag: tag
    for command in (Run, Continuous, Find):
        _wrap(command, _measure)
    for command in (Check, Update):
        _wrap(command, _check)
    _wrap(Show, _show)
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
        if len(conf.pythons) > 1:
            log.warning("`pythons` in asv.conf.json is ignored: each release has its own Python.")
            conf.pythons = conf.pythons[:1]
        try:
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
def _in_workspace(
    conf: Any, holds: Callable[[str], bool], names: list[str] | None = None
) -> Iterator[Workspace]:
    """With the records of the machines that have these `names`, or of all."""
    results = Path(conf.results_dir)
    store = RecordStore(results)
    names = store.machines() if names is None else names
    stored = {name: stored_entries(store, name) for name in names}
    machines = {n: (read_description(results / n) or {}, own) for n, own in stored.items() if own}
    with tempfile.TemporaryDirectory() as scratch, patch.object(conf, "results_dir", scratch):
        yield Workspace(Path(scratch), machines, results, holds=holds)


def _versions_named(conf: Any, *names: str) -> list[str]:
    return [release_of(get_repo(conf).get_hash_from_name(name)) for name in names]


def _check(stock: AsvCommand, conf: Any, arguments: Namespace) -> int | None:
    from torchleak.asv_plugin.discovery import Discovery  # slow, and not needed to read results

    discovery = patch.object(Benchmarks, "_disc_benchmarks", Discovery())
    with _in_workspace(conf, lambda version: False, []), discovery:
        return stock()


def _measure(stock: AsvCommand, conf: Any, arguments: Namespace) -> int | None:
    from torchleak.asv_plugin.measuring import Measuring, take_interpreters_as_builds

    if getattr(arguments, "profile", False):
        _refuse_to_profile(stock, conf, arguments)
    take_interpreters_as_builds(arguments)
    results = Path(conf.results_dir).absolute()
    needs_all = getattr(arguments, "range", None) in ("EXISTING", "NEW")
    names = None if needs_all else [machine_name(arguments.machine)]
    with _in_workspace(conf, lambda release: needs_all and is_release(release), names) as workspace:
        status = Measuring(arguments, results, workspace).run(stock)
    if hasattr(arguments, "base"):
        _note_other_packages(workspace, machine_name(arguments.machine))
    return status


def _show(stock: AsvCommand, conf: Any, arguments: Namespace) -> int | None:
    wanted = _versions_named(conf, arguments.commit) if arguments.commit else None
    conf.hash_length, stock_print = _WHOLE_VERSION, Show._print_benchmark

    def print_benchmark(machine: str, result: Any, benchmark: Any, **options: Any) -> None:
        stock_print(machine, result, benchmark, **options)
        place = Place(machine, release_of(result.commit_hash), result.env_name, benchmark["name"])
        if (own := workspace.own.get(place)) and own.packages:
            color_print(printable(f"  packages: {list_packages(own.packages)}\n"))

    with (
        _in_workspace(conf, lambda version: wanted is None or version in wanted) as workspace,
        patch.object(Show, "_print_benchmark", print_benchmark),
    ):
        return stock()


def _remove(stock: AsvCommand, conf: Any, arguments: Namespace) -> int | None:
    def is_meant(tag: str, given: str) -> bool:
        """v2.1 is each of its patches, and neither v2.10.0 nor a build."""
        return tag == given or (is_release(release_of(tag)) and tag.startswith(f"{given}."))

    def matches(value: str | None, pattern: str) -> bool:
        """The scenarios' results lack the matrix's packages, which asv does not expect."""
        return value is not None and fnmatchcase(value, pattern)

    results = Path(conf.results_dir)
    with (
        _in_workspace(conf, bool) as workspace,
        patch("asv.util.hash_equal", is_meant),
        patch("asv.commands.rm.fnmatchcase", matches),
    ):
        status = stock()
        workspace.copy_back(results)
    return status


def _compare(stock: AsvCommand, conf: Any, arguments: Namespace) -> int | None:
    """In a clone the committed history is a second machine, and asv would refuse to choose."""
    wanted = set(_versions_named(conf, arguments.revision1, arguments.revision2))
    with _in_workspace(conf, wanted.__contains__) as workspace:
        able = [name for name in workspace.machines if wanted <= workspace.versions(name)]
        if arguments.machine is None:
            if not able:
                spec = ",".join(sorted(v if is_release(v) else "WHEEL" for v in wanted))
                raise UserError(f"No machine has results for both. Measure them: asv run {spec}")
            if len(able) == 1:
                arguments.machine = able[0]
            elif machine_name() in able:
                arguments.machine = machine_name()
        status = stock()
    _note_other_packages(workspace, arguments.machine)
    return status


def _note_other_packages(workspace: Workspace, machine: str | None) -> None:
    """A change that is laid at torch's door may be theirs."""
    sides: defaultdict[tuple[str, str], dict[str, dict[str, str]]] = defaultdict(dict)
    for place, own in sorted(workspace.own.items()):
        if place.machine == machine and own.packages:
            sides[place.environment, place.benchmark][place.release] = own.packages
    notes = {
        "; ".join(f"{list_packages(packages)} with torch {v}" for v, packages in side.items())
        for side in sides.values()
        if len(set(map(list_packages, side.values()))) > 1
    }
    for note in sorted(notes):
        log.warning(f"Other packages differ too: {note}")


def _publish(stock: AsvCommand, conf: Any, arguments: Namespace) -> int | None:
    conf.html_dir = arguments.html_dir or conf.html_dir
    html = Path(conf.html_dir)
    refuse_foreign_pages(html)
    with _in_workspace(conf, is_release):
        status = stock()
    finish_pages(html, site_around(html))
    return status


def _preview(stock: AsvCommand, conf: Any, arguments: Namespace) -> int | None:
    """asv's own server prints a loopback address but listens on every interface."""
    from torchleak.support.server import open_server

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
