"""A scratch results folder that asv reads and writes as it likes.

asv takes no locks and stops at the first odd file, so it never sees the real folder. The scenarios'
figures reach that one as records, and those of a user's own benchmarks are copied back from here.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from asv.results import Results, get_filename

from torchleak.asv_plugin.export import ENVIRONMENT, export_results
from torchleak.asv_plugin.history import is_release, release_of, tag_of, timestamp
from torchleak.records.hardware import read_description, write_description
from torchleak.records.model import Entry
from torchleak.records.own_results import AsvRow, OwnResult, drop_own, keep_own, own_results
from torchleak.records.ownership import BENCHMARKS_FILE
from torchleak.records.store import Store
from torchleak.support.progress import log

Place = tuple[str, str, str]
"""A machine, a release and a benchmark's name."""


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._own: dict[Place, OwnResult] = {}
        self._probed: set[str] = set()
        self._hardware: dict[str, Mapping[str, Any]] = {}

    def add_records(
        self, machine: str, hardware: Mapping[str, Any], entries: Iterable[Entry]
    ) -> None:
        by_release = defaultdict(list)
        for entry in entries:
            by_release[entry.torch].append(entry)
        self._hardware[machine] = hardware
        (self.folder / machine).mkdir(exist_ok=True)
        for release, group in by_release.items():
            lines = msgspec.json.Encoder().encode_lines(group)
            (self.folder / machine / f"{release}.jsonl").write_bytes(lines)

    def add_records_of(self, results: Path) -> None:
        store = Store(results)
        for machine in store.machines():
            releases = filter(is_release, store.releases(machine))
            entries = [e for r in releases for e in store.load(machine, r) if e.torch == r]
            if entries:
                self.add_records(machine, read_description(results / machine) or {}, entries)

    def add_own_results_of(self, results: Path) -> None:
        for machine, release, found in own_results(results):
            if is_release(release):
                self._hardware.setdefault(machine, read_description(results / machine) or {})
                self._own |= {(machine, release, own.benchmark.name): own for own in found}

    def machines(self) -> list[str]:
        return sorted(self._hardware)

    def result_file(self, machine: str, release: str) -> Path:
        return self.folder / str(get_filename(machine, tag_of(release), ENVIRONMENT))

    def write_asv_files(self) -> None:
        export_results(self.folder, to_be_shown=True)
        listing = self._listing()
        self._probed = set(listing)
        self._own = {at: own for at, own in self._own.items() if at[2] not in self._probed}
        by_file = defaultdict(list)
        # Oldest first, so that a benchmark is described as it was when it last ran.
        for place, own in sorted(self._own.items(), key=lambda item: item[1].row.started_at):
            listing[own.benchmark.name] = msgspec.to_builtins(own.benchmark)
            by_file[place[:2]].append(own)
        (self.folder / BENCHMARKS_FILE).write_text(json.dumps(listing))
        for (machine, release), found in by_file.items():
            self._add_rows(machine, release, found)
        for machine, hardware in self._hardware.items():
            (self.folder / machine).mkdir(exist_ok=True)
            write_description(self.folder / machine, {k: str(v) for k, v in hardware.items()})

    def copy_back(self, results: Path) -> None:
        """What asv measured or removed of the user's own benchmarks."""
        listing, rows = self._listing(), dict(self._own_rows())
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

    def _listing(self) -> dict[str, Any]:
        return dict(json.loads((self.folder / BENCHMARKS_FILE).read_bytes()))

    def _add_rows(self, machine: str, release: str, found: list[OwnResult]) -> None:
        path = self.result_file(machine, release)
        if not path.exists():
            when = timestamp(release)
            empty = Results({"machine": machine}, {}, tag_of(release), when, "", ENVIRONMENT, {})
            empty.save(str(self.folder))
        content = json.loads(path.read_bytes())
        columns = content["result_columns"]
        columns += [column for column in AsvRow.__struct_fields__ if column not in columns]
        for own in found:
            fields = msgspec.to_builtins(own.benchmark) | msgspec.to_builtins(own.row)
            content["results"][own.benchmark.name] = [fields.get(column) for column in columns]
        path.write_text(json.dumps(content))

    def _own_rows(self) -> Iterator[tuple[Place, dict[str, Any]]]:
        for path in self.folder.glob(f"*/v*-{ENVIRONMENT}.json"):
            content = json.loads(path.read_bytes())
            for name in content["results"].keys() - self._probed:
                row = zip(content["result_columns"], content["results"][name], strict=False)
                yield (path.parent.name, release_of(content["commit_hash"]), name), dict(row)
