"""asv's own graphs and Regressions page, from the same records as the rest of the site."""

import contextlib
import io
import re
import tempfile
from multiprocessing.pool import ThreadPool
from pathlib import Path
from unittest.mock import patch
from urllib.parse import quote, urlencode

from asv import util
from asv.commands.publish import Publish
from asv.config import Config

from torchleak.asv_plugin import setup
from torchleak.asv_plugin.publisher import finish_pages
from torchleak.asv_plugin.suite import benchmarks_of
from torchleak.asv_plugin.workspace import Workspace
from torchleak.history.load import History
from torchleak.history.machine import Machine
from torchleak.site.names import scenario_page, slug
from torchleak.support.errors import TorchleakError
from torchleak.support.paths import results_dir, suite_dir
from torchleak.targets.catalogue import IMPORT_TORCH
from torchleak.targets.target import Target

_BENCHMARKS = {
    "leak": ("track_leaked_bytes_per_step",),
    "stranded": ("track_stranded_bytes",),
    "time": ("time_step", "time_import"),
    "peak": ("track_peak_work_bytes", "peakmem_steps", "peakmem_import"),
}
"""For each figure the benchmarks that can show it, the best first."""


def asv_name(machine: Machine) -> str:
    return machine.name if re.fullmatch(r"[\w.-]+", machine.name, re.ASCII) else slug(machine.name)


def asv_link(
    machine: Machine,
    target: Target,
    figure: str = "leak",
    device: str | None = None,
    variant: str | None = None,
) -> str | None:
    """From the site's root to asv's graph of `leak`, `stranded`, `time` or `peak`.

    None where that graph would be empty. Without a device or a variant, the page chooses.
    """
    entries = [
        entry
        for entry in (*machine.records, *machine.timings)
        if entry.scenario == target.name
        if device in (None, entry.device) and variant in (None, entry.variant)
    ]
    known = {benchmark.figure.name: benchmark for benchmark in benchmarks_of(target)}
    for benchmark in filter(None, map(known.get, _BENCHMARKS[figure])):
        if any(map(benchmark.shows, entries)):
            chosen = {"device": device, "variant": variant}
            query = {f"p-{axis}": repr(chosen[axis]) for axis in benchmark.axes if chosen[axis]}
            query = {"machine": asv_name(machine), **query}
            return f"asv/index.html#{quote(benchmark.name)}?{urlencode(query)}"
    return None


def write_asv_pages(history: History, folder: Path, results: Path | None = None) -> None:
    """With the user's own benchmarks, from `results` and from the shipped results."""
    setup()
    machines = {asv_name(m): (m.hardware, (*m.records, *m.timings)) for m in history.machines}
    sources = dict.fromkeys([suite_dir() / "results", results or results_dir()])
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        if not Workspace(Path(scratch), machines, *sources).machines:
            return
        config = Config.load(str(suite_dir() / "asv.conf.json"))
        config.repo = config.results_dir = scratch
        config.html_dir, config.benchmark_dir = str(folder), str(suite_dir() / "benchmarks")
        # asv's workers gain nothing on short series, and each prints a traceback on Ctrl-C.
        one_process = patch.object(util, "get_multiprocessing_pool", lambda _: ThreadPool(1))
        try:
            with contextlib.redirect_stdout(io.StringIO()), one_process:
                Publish.run(config, pull=False)
        except util.UserError as error:
            raise TorchleakError(f"asv could not publish: {error}. The old site is kept.") from None
    names = (target.name for target in (*history.targets, IMPORT_TORCH))
    finish_pages(folder, {name: scenario_page(name) for name in names})
