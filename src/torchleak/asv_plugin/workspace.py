"""A scratch results folder that asv reads and writes as it likes.

asv takes no locks and stops at the first odd file, so it never sees the real folder. The scenarios'
figures reach that one as records, and those of a user's own benchmarks are copied back from here.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from torchleak.asv_plugin.export import ENVIRONMENT, Rows, write_listing, write_result_files
from torchleak.asv_plugin.history import release_of
from torchleak.asv_plugin.suite import benchmarks
from torchleak.records.hardware import read_description, write_description
from torchleak.records.model import Entry
from torchleak.records.own_results import OwnResult, drop_own, keep_own, own_results
from torchleak.records.ownership import BENCHMARKS_FILE
from torchleak.releases.table import is_release
from torchleak.support.progress import log

Machines = Mapping[str, tuple[Mapping[str, Any], Sequence[Entry]]]
"""By name: the hardware and the entries."""
_Place = tuple[str, str, str]
"""A machine, a release and a benchmark's name."""


class Workspace:
    def __init__(self, folder: Path, machines: Machines, *own_results_in: Path) -> None:
        self.folder, self.machines = folder, dict(machines)
        suite = benchmarks()
        self._probed = {benchmark.name for benchmark in suite}
        self._own: dict[_Place, OwnResult] = {}
        for results in own_results_in:
            self._add_own_results(results)
        listing = [benchmark.describe() for benchmark in suite]
        rows: defaultdict[str, defaultdict[str, Rows]] = defaultdict(lambda: defaultdict(dict))
        # Oldest first, so that a benchmark is described as it was when it last ran.
        for place, own in sorted(self._own.items(), key=lambda item: item[1].row.started_at):
            machine, release, name = place
            listing.append(msgspec.to_builtins(own.benchmark))
            identity = {"params": own.benchmark.params, "version": own.benchmark.version}
            rows[machine][release][name] = identity | msgspec.to_builtins(own.row)
        write_listing(folder, listing)
        for machine, (hardware, entries) in self.machines.items():
            (folder / machine).mkdir()
            write_description(folder / machine, {k: str(v) for k, v in hardware.items()})
            write_result_files(folder / machine, entries, suite, rows[machine])

    def copy_back(self, results: Path) -> None:
        """What asv measured or removed of the user's own benchmarks."""
        listing = json.loads((self.folder / BENCHMARKS_FILE).read_bytes())
        rows = dict(self._own_rows())
        for place in self._own.keys() - rows.keys():
            drop_own(results, *place)
            del self._own[place]
        for (machine, release, name), row in rows.items():
            old = self._own.get((machine, release, name))
            # One with no duration was never started, as when its release could not be installed.
            if row.get("duration") is None or (old and old.row.started_at == row["started_at"]):
                continue
            try:
                own = msgspec.convert({"benchmark": listing[name], "row": row}, OwnResult)
            except msgspec.ValidationError as error:
                log.warning(f"The result of {name} is not kept: {error}")
                continue
            keep_own(results, machine, release, [own])
            self._own[machine, release, name] = own

    def _add_own_results(self, results: Path) -> None:
        for machine, release, found in own_results(results):
            if is_release(release):
                self.machines.setdefault(machine, (read_description(results / machine) or {}, ()))
                named = (own for own in found if own.benchmark.name not in self._probed)
                self._own |= {(machine, release, own.benchmark.name): own for own in named}

    def _own_rows(self) -> Iterator[tuple[_Place, dict[str, Any]]]:
        for path in self.folder.glob(f"*/v*-{ENVIRONMENT}.json"):
            content = json.loads(path.read_bytes())
            for name in content["results"].keys() - self._probed:
                row = zip(content["result_columns"], content["results"][name], strict=False)
                yield (path.parent.name, release_of(content["commit_hash"]), name), dict(row)
