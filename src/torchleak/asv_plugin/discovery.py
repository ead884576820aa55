"""Lists benchmarks/: the scenarios' classes in this process, and the user's own in a release."""

import itertools
import json
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

from asv.benchmarks import Benchmarks
from asv.runner import BENCHMARK_RUN_SCRIPT
from asv_runner._aux import update_sys_path
from asv_runner.discovery import disc_benchmarks

from torchleak.asv_plugin.environment import ReleaseEnvironment
from torchleak.asv_plugin.history import torch_tagged
from torchleak.asv_plugin.probed import Probed
from torchleak.asv_plugin.release_runner import PROBED_MODULE, ReleaseRunner
from torchleak.environments.cache import installed_versions
from torchleak.measuring.measurer import Torch
from torchleak.releases.table import newest, version_key
from torchleak.support.errors import UsageError
from torchleak.support.progress import log

Listing = dict[str, dict[str, Any]]
"""asv's description of each benchmark, by name."""

_LISTED = ("name", "pretty_name", "code", "type", "unit", "version", "param_names", "params")


@cache
def probed_benchmarks(folder: str) -> dict[str, Any]:
    """Imported apart from its package, whose other files may import torch."""
    module = os.path.join(folder, PROBED_MODULE)
    advice = "It holds the scenarios' classes alone; give a benchmark of yours a file of its own."
    update_sys_path(module)
    try:
        with patch("sys.dont_write_bytecode", True):
            found = {benchmark.name: benchmark for benchmark in disc_benchmarks(module)}
    except Exception as error:
        raise UsageError(f"{module}.py cannot be loaded: {error}. {advice}") from None
    for name, benchmark in found.items():
        if not isinstance(getattr(benchmark.func, "__self__", None), Probed):
            raise UsageError(f"{module}.py defines {name}. {advice}")
    return found


class Discovery:
    """Takes the place of asv's, which stops at the first file that cannot be imported."""

    def __init__(self, prepare: Callable[[list[Any], list[str]], None] | None = None) -> None:
        """`prepare` is told the environments and tags, which asv settles just before this."""
        self._prepare = prepare
        self.left_some_out = False

    def __call__(
        self, conf: Any, repo: Any, environments: list[Any], tags: list[str], check: bool
    ) -> list[dict[str, Any]]:
        if self._prepare:
            self._prepare(environments, tags)
        folder = Path(conf.benchmark_dir).absolute()
        Benchmarks.check_tree(str(folder))
        listing = {
            name: {key: getattr(benchmark, key) for key in _LISTED}
            for name, benchmark in probed_benchmarks(str(folder)).items()
        }
        others = set(folder.rglob("*.py")) - {folder / f"{PROBED_MODULE}.py"}
        if any(path.is_file() and path.stat().st_size for path in others):
            for name, benchmark in self._own(folder, environments, tags, check).items():
                if listing.setdefault(name, benchmark) is not benchmark:
                    self._leave_out(f"{name} is a scenario's benchmark. Rename your file.")
        if check and self.left_some_out:
            raise UsageError("Benchmark suite check failed.")
        if check:
            log.info("No problems found.")
        Benchmarks(conf, listing.values()).save()  # `asv find` would not
        return list(listing.values())

    def _own(self, folder: Path, environments: list[Any], tags: list[str], check: bool) -> Listing:
        """In the first release of the range, and if need be in the last: APIs come and go."""
        if not environments:
            raise UsageError("asv.conf.json's `exclude` leaves no environment. Narrow it.")
        torches: list[Torch]
        if not isinstance(environments[0], ReleaseEnvironment):
            torches, environments = [Path(environments[0]._executable)], environments[:1]
        elif tags:
            torches = list(dict.fromkeys(map(torch_tagged, (tags[0], tags[-1]))))
        else:
            torches = [max(installed_versions(), key=version_key, default=newest())]
        found: Listing = {}
        for torch, env in itertools.product(torches, environments):
            log.info(f"Discovering your own benchmarks with torch {torch}")
            listed, trouble = _list_in(ReleaseRunner(env, torch), folder, check)
            found = listed | found
            if not trouble:
                return found
        self._leave_out(f"Some benchmarks are left out. With torch {torch}:\n{trouble}")
        return found

    def _leave_out(self, why: str) -> None:
        self.left_some_out = True
        log.error(why)


def _list_in(runner: ReleaseRunner, folder: Path, check: bool) -> tuple[Listing, str]:
    """What was found, and what went wrong."""
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "found.json")
        for command in [["discover", folder, result], *[["check", folder]] * check]:
            output, _, status = runner.run(
                [BENCHMARK_RUN_SCRIPT, *map(str, command)],
                cwd=scratch,
                dots=False,
                valid_return_codes=None,
                return_stderr=True,
                redirect_stderr=True,
            )
            if status:
                break
        trouble = output.strip() or f"The interpreter ended with status {status}."
        try:
            listed = json.loads(result.read_bytes())
        except (OSError, ValueError):
            return {}, trouble
    return {benchmark["name"]: benchmark for benchmark in listed}, trouble if status else ""
