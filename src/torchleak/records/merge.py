"""Joins results folders. Only measurements are joined: everything else is derived from them."""

import json
from collections.abc import Sequence
from pathlib import Path

from torchleak.records.hardware import read_description, write_description
from torchleak.records.own_results import keep_own, own_results
from torchleak.records.ownership import BENCHMARKS_FILE, lists_our_benchmarks, refuse_foreign
from torchleak.records.store import RecordStore, read_records
from torchleak.support.errors import UsageError
from torchleak.support.files import write_atomically


def merge(sources: Sequence[Path], into: Path) -> int:
    """The number of records that `into` lacked. The sources are never changed."""
    stores = [_open(source) for source in sources]
    target = RecordStore(into)
    refuse_foreign(into)
    for machine in {machine for source in stores for machine in source.machines()}:
        target.refuse_foreign(machine)
    added = 0
    for source in stores:
        if source.root.resolve() == into.resolve():
            continue
        for machine in source.machines():
            added += merge_machine(source, machine, target, machine)
        added += _merge_own_results(source.root, into)
    return added


def merge_machine(source: RecordStore, machine: str, target: RecordStore, name: str) -> int:
    """One machine's records, which the target keeps under `name`."""
    theirs, ours = source.root / machine, target.root / name
    with target.lock(name):
        target.repair(name)
        description = read_description(theirs) or {}
        if len(description) > len(read_description(ours) or {}):
            write_description(ours, description)
        source.load(machine)  # logs the damaged lines
        files = [f"{release}.jsonl" for release in source.releases(machine)]
        return sum(_merge_file(theirs / file, ours / file) for file in files)


def _open(folder: Path) -> RecordStore:
    """A results folder, or the folder that holds one."""
    for root in (folder, folder / "results"):
        store = RecordStore(root)
        # A shard that had no release to measure leaves only the list of benchmarks.
        if store.machines() or lists_our_benchmarks(root):
            return store
    cause = "holds no results" if folder.is_dir() else "is not a folder"
    raise UsageError(f"{folder} {cause}. Name the results/ folder that `torchleak run` wrote.")


def _merge_file(source: Path, target: Path) -> int:
    """Line by line, so that fields and formats that this torchleak does not know come along."""
    theirs, ours = _lines(source), _lines(target)
    if new := theirs.keys() - ours.keys():
        # In order of time, so that the order of merging makes no difference.
        lines = [line for _, line in sorted({**theirs, **ours}.items())]
        write_atomically(target, b"\n".join(lines) + b"\n")
    return len(new)


def _merge_own_results(source: Path, into: Path) -> int:
    found = list(own_results(source))
    if found and lists_our_benchmarks(source) and not lists_our_benchmarks(into):
        # Where there are no records, this file alone shows that the folder is torchleak's.
        into.mkdir(parents=True, exist_ok=True)
        write_atomically(into / BENCHMARKS_FILE, (source / BENCHMARKS_FILE).read_bytes())
    return sum(keep_own(into, *each) for each in found)


def _lines(path: Path) -> dict[tuple[str, str], bytes]:
    """By date and content, whatever the order of the fields."""
    parsed = ((json.loads(line), line) for line in read_records(path)[1])
    return {(str(f.get("date")), json.dumps(f, sort_keys=True)): line for f, line in parsed}
