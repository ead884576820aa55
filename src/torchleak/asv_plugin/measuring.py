"""What `asv run`, `continuous` and `find` keep, and of which torch."""

import re
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

from asv.benchmarks import Benchmarks
from asv.results import Results
from asv.util import which

from torchleak.asv_plugin.discovery import Discovery
from torchleak.asv_plugin.export import export_results, write_listing
from torchleak.asv_plugin.history import name_build, torch_tagged
from torchleak.asv_plugin.noise import stats_of_result
from torchleak.asv_plugin.spawner import ReleaseSpawner
from torchleak.asv_plugin.suite import benchmarks
from torchleak.asv_plugin.workspace import Workspace
from torchleak.environments.external import interpreter_build
from torchleak.measuring.archive import Archive
from torchleak.measuring.request import Request
from torchleak.records.hardware import describe_this_machine
from torchleak.records.model import Entry
from torchleak.releases.builds import Build
from torchleak.report.sweep import warn_of_unusual_conditions
from torchleak.support.errors import UsageError
from torchleak.support.progress import log
from torchleak.sweep.plan import default_anchor
from torchleak.sweep.timer import Timer
from torchleak.targets.catalogue import IMPORT_TORCH
from torchleak.trace.model import Limits

_INTERPRETER = re.compile(r"existing|(?:existing)?:(.*)", re.DOTALL)


def take_interpreters_as_builds(arguments: Namespace) -> None:
    """asv keeps nothing of an existing environment, so it gets a range that names the build."""
    found = [match for spec in arguments.env_spec if (match := _INTERPRETER.fullmatch(spec))]
    if found:
        if getattr(arguments, "range", "") is not None or not hasattr(arguments, "set_commit_hash"):
            raise UsageError(
                "An interpreter has one torch, so it takes no releases. Measure it with "
                "`asv run --python PYTHON`, and then give its version to `asv compare`."
            )
        pythons = (sys.executable if match[1] in (None, "same") else match[1] for match in found)
        tags = (name_build(interpreter_build(Path(which(python)).absolute())) for python in pythons)
        arguments.range = list(dict.fromkeys(tags))
        arguments.env_spec = [s for s in arguments.env_spec if not _INTERPRETER.fullmatch(s)]
    if getattr(arguments, "set_commit_hash", None):
        log.warning("--set-commit-hash is ignored: results are stored under torch's own version.")
        arguments.set_commit_hash = None


class Measuring:
    def __init__(self, arguments: Namespace, results: Path, workspace: Workspace) -> None:
        self._arguments, self._results, self._workspace = arguments, results, workspace
        self._archive = Archive(arguments.machine, results)
        self._keeps = not any(getattr(arguments, name, False) for name in ("dry_run", "skip_save"))
        self._held = ExitStack()
        self._taken: dict[object, Entry] = {}
        self._origin: Callable[[], dict[str, Any]] = dict

    def run(self, stock: Callable[[], int | None]) -> int | None:
        self._arguments.parallel = 1  # an environment holds locks
        warn_of_unusual_conditions()
        asv_save, discovery = Results.save, Discovery(self._prepare)

        def save(measured: Any, folder: str) -> None:
            asv_save(measured, folder)
            if not Request(IMPORT_TORCH).settings():
                self._workspace.copy_back(self._results, **self._origin())

        with self._held as held:
            if self._keeps:
                self._archive.history.refuse_foreign(self._archive.machine)
                # Until there are records, this file alone shows that the folder is torchleak's.
                write_listing(self._results, [each.describe() for each in benchmarks()])
                held.callback(export_results, self._results, self._archive.machine)
            held.enter_context(patch("asv.results.compute_stats", stats_of_result))
            held.enter_context(patch.object(Results, "save", save))
            held.enter_context(patch("asv.runner.get_spawner", self._spawner))
            held.enter_context(patch.object(Benchmarks, "_disc_benchmarks", discovery))
            status = stock()
        # Where --bench chose, a file that could not be imported may not have been asked for.
        return status or (2 if discovery.left_some_out and not self._arguments.bench else 0)

    def _prepare(self, environments: list[Any], tags: list[str]) -> None:
        torches = list(map(torch_tagged, tags))
        self._workspace.add(self._archive.machine, torches, [env.matrix for env in environments])
        # A build cannot be an anchor, since it cannot be had again by its name.
        has_build = any(isinstance(torch, Build) for torch in torches)
        anchor = default_anchor(torches) if has_build else None
        budget = 0.0 if getattr(self._arguments, "quick", False) else Limits.budget
        self._timer = self._held.enter_context(Timer(self._archive, anchor, budget))

    def _spawner(self, env: Any, root: str, launch_method: str) -> ReleaseSpawner:
        spawner = ReleaseSpawner(env, root, self._timer, self._keep, self._taken)
        fixed = {"matrix": env.matrix, "build_id": getattr(env.torch, "id", "")}
        self._origin = lambda: {**fixed, "packages": spawner.runner.packages}
        return spawner

    def _keep(self, entry: Entry) -> None:
        if self._keeps and entry.build:
            describe_this_machine(self._archive.history, self._archive.machine)
            self._archive.keep(entry)
