"""A scratch results folder that asv reads and writes as it likes.

asv takes no locks and stops at the first odd file, so it never sees the real folder. The scenarios'
figures reach that one as records, and those of a user's own benchmarks are copied back from here.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from torchleak.asv_plugin.export import (
    MachineRows,
    Rows,
    Suite,
    file_content,
    milliseconds,
    result_name,
    write_listing,
)
from torchleak.asv_plugin.history import release_of, tag_of
from torchleak.records.hardware import read_description, write_description
from torchleak.records.model import Entry, latest_builds
from torchleak.records.own_results import MatrixEntry, OwnResult, drop_own, keep_own, own_results
from torchleak.records.ownership import BENCHMARKS_FILE
from torchleak.releases.builds import Build, is_named_rightly
from torchleak.releases.table import is_release, version_order
from torchleak.support.progress import log

Machines = Mapping[str, tuple[Mapping[str, Any], Sequence[Entry]]]
"""By name: the hardware and the entries."""


class Place(NamedTuple):
    machine: str
    release: str
    environment: str
    benchmark: str


class Workspace:
    def __init__(
        self,
        folder: Path,
        machines: Machines,
        *own_results_in: Path,
        holds: Callable[[str], bool] = is_release,
    ) -> None:
        """`holds` chooses the versions that asv sees at first. Writing all would take seconds."""
        self.folder, self.machines = folder, dict(machines)
        self._suite = Suite()
        self._stored: defaultdict[tuple[str, str], list[OwnResult]] = defaultdict(list)
        for results in own_results_in:
            self._read_own_results(results)
        self._keep_latest_builds()
        self.own: dict[Place, OwnResult] = {}
        """The results of the user's own benchmarks that asv sees."""
        self._rows = {name: MachineRows(m[1], self._suite) for name, m in self.machines.items()}
        write_listing(folder, [*self._suite.listing.values(), *self._own_listing()])
        for machine, (hardware, _) in self.machines.items():
            (folder / machine).mkdir()
            write_description(folder / machine, {k: str(v) for k, v in hardware.items()})
            for release in filter(holds, self.versions(machine)):
                self._write(machine, release, [MatrixEntry()])

    def versions(self, machine: str) -> set[str]:
        measured = self._rows[machine].releases if machine in self._rows else ()
        return {*measured, *(release for name, release in self._stored if name == machine)}

    def add(self, machine: str, torches: Iterable[str | Build], matrix: list[MatrixEntry]) -> None:
        """What asv is about to measure. It looks for the scenarios in each environment."""
        for torch in torches:
            is_another = (
                isinstance(torch, Build) and self._builds.get((machine, str(torch))) != torch.id
            )
            if str(torch) in self.versions(machine) and not is_another:
                self._write(machine, str(torch), matrix)

    def copy_back(self, results: Path, **origin: Any) -> None:
        """What asv measured or removed of the user's own benchmarks. `origin` is for new ones."""
        listing = json.loads((self.folder / BENCHMARKS_FILE).read_bytes())
        rows = dict(self._own_rows())
        for place in self.own.keys() - rows.keys():
            drop_own(results, place.machine, place.release, self.own.pop(place))
        for place, row in rows.items():
            old = self.own.get(place)
            # One with no duration was never started, as when its release could not be installed.
            if row.get("duration") is None or (old and old.row.started_at == row["started_at"]):
                continue
            try:
                own = msgspec.convert(
                    {"benchmark": listing[place.benchmark], "row": row}, OwnResult
                )
            except msgspec.ValidationError as error:
                log.warning(f"The result of {place.benchmark} is not kept: {error}")
                continue
            self.own[place] = msgspec.structs.replace(own, **origin)
            keep_own(results, place.machine, place.release, [self.own[place]])

    def _write(self, machine: str, release: str, with_scenarios: list[MatrixEntry]) -> None:
        matrix = {entry.name: entry for entry in with_scenarios}
        scenarios = self._rows[machine].rows(release)
        rows: dict[str, Rows] = defaultdict(dict, {name: dict(scenarios) for name in matrix})
        for own in self._stored.get((machine, release), ()):
            name, environment = own.benchmark.name, own.matrix.name
            identity = {"params": own.benchmark.params, "version": own.benchmark.version}
            rows[environment][name] = identity | msgspec.to_builtins(own.row)
            matrix[environment] = own.matrix
            self.own[Place(machine, release, environment, name)] = own
        python = self._rows[machine].python(release)
        for environment, found in rows.items():
            if found or len(rows) == 1:
                content = file_content(machine, release, python, found, matrix[environment])
                path = self.folder / machine / result_name(tag_of(release), environment)
                path.write_text(json.dumps(content))

    def _read_own_results(self, results: Path) -> None:
        for machine, release, found in own_results(results):
            if found := [own for own in found if is_named_rightly(release, own.build_id)]:
                self.machines.setdefault(machine, (read_description(results / machine) or {}, ()))
                scenarios = self._suite.listing
                self._stored[machine, release] += [
                    own for own in found if own.benchmark.name not in scenarios
                ]

    def _keep_latest_builds(self) -> None:
        """The user's own benchmarks count too, so that asv never shows two builds as one."""
        dated = [
            (milliseconds(entry.date), (name, entry.torch or ""), entry.build_id)
            for name, (_, entries) in self.machines.items()
            for entry in entries
            if entry.build_id
        ]
        for place, found in self._stored.items():
            dated += [(own.row.started_at, place, own.build_id) for own in found]
        self._builds = latest_builds(dated)
        for name, (hardware, entries) in self.machines.items():
            kept = [e for e in entries if e.build_id == self._builds.get((name, e.torch or ""), "")]
            self.machines[name] = hardware, kept
        for place, found in self._stored.items():
            found[:] = [own for own in found if own.build_id == self._builds.get(place, "")]

    def _own_listing(self) -> Iterator[dict[str, Any]]:
        """Each as it was when it last ran. asv's pages show `code`, so the packages go there."""
        ran = [(own, release) for (_, release), found in self._stored.items() for own in found]
        ran.sort(key=lambda each: each[0].row.started_at)
        releases: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        for own, release in ran:
            if own.packages and is_release(release):
                releases[own.benchmark.name][list_packages(own.packages)].add(release)
        for name, benchmark in {own.benchmark.name: own.benchmark for own, _ in ran}.items():
            notes = [
                f"# torch {', '.join(sorted(versions, key=version_order))} ran with {packages}"
                for packages, versions in releases[name].items()
            ]
            yield msgspec.to_builtins(benchmark) | {"code": "\n".join([benchmark.code, *notes])}

    def _own_rows(self) -> Iterator[tuple[Place, dict[str, Any]]]:
        for path in self.folder.glob("*/v*.json"):
            content = json.loads(path.read_bytes())
            place = path.parent.name, release_of(content["commit_hash"]), content["env_name"]
            for name in content["results"].keys() - self._suite.listing.keys():
                row = zip(content["result_columns"], content["results"][name], strict=False)
                yield Place(*place, name), dict(row)


def list_packages(packages: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in sorted(packages.items()))
