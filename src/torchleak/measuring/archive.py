"""Where this machine's measurements are kept, and which of them still answer a request."""

import functools
import logging
from collections.abc import Mapping
from pathlib import Path

from torchleak.measuring.conditions import still_holds
from torchleak.measuring.request import Request
from torchleak.records.machine import machine_name
from torchleak.records.model import Entry, Record, best
from torchleak.records.ownership import ForeignResults
from torchleak.records.privacy import anonymous
from torchleak.records.store import RecordStore
from torchleak.support.masking import Mask
from torchleak.support.paths import cache_dir, results_dir
from torchleak.support.progress import OnceLog
from torchleak.support.text import encodable


class Archive:
    """For commands whose purpose is the history: what cannot be stored is an error."""

    def __init__(self, machine: str | None = None, results: Path | None = None) -> None:
        self.machine = machine_name(machine)
        self.history = RecordStore(results or results_dir())
        """Standard measurements of the catalogue."""
        self._private = RecordStore(cache_dir() / "records", shares_root=True)

    def keep(self, entry: Entry) -> None:
        """An entry with no `build` never reached an interpreter, and is not worth keeping."""
        if entry.build:
            self._store_for(entry).append(self.machine, [entry])

    def stored(
        self,
        request: Request,
        release: str,
        extras: Mapping[str, str] | None = None,
        /,
        **overrides: str | None,
    ) -> Record | None:
        """This machine's settled verdict for the very same workload, conditions and `extras`."""
        key = request.key(release, **overrides)
        stores = [self._private] if key.settings else [self.history, self._private]
        entries = (entry for store in stores for entry in store.load(self.machine, release))
        key = key._replace(scenario=encodable(key.scenario))
        if request.probed_device == "auto":  # its settings have the device that was asked for
            entries = (e for e in entries if e.key._replace(device=key.device) == key)
        else:
            entries = (e for e in entries if e.key == key)
        found = best((e for e in entries if still_holds(e, request.target, extras)), Record)
        record = max(found.values(), key=lambda each: (each.has_value, each.date), default=None)
        return record if record and record.is_settled else None

    def resumable(self, release: str) -> list[Entry]:
        """What a sweep need not repeat: the history, and what its settings kept out of that."""
        private = self._private.load(self.machine, release)
        return [*self.history.load(self.machine, release), *(e for e in private if e.settings)]

    def _store_for(self, entry: Entry) -> RecordStore:
        return self.history if entry.is_standard else self._private


class LenientArchive(Archive):
    """For commands whose purpose is the verdict: what cannot be stored is only a warning."""

    def __init__(self, machine: str | None, results: Path | None, mask: Mask) -> None:
        super().__init__(machine, results)
        self._mask = mask
        self._warn_once = functools.partial(OnceLog().say, level=logging.WARNING)

    def keep(self, entry: Entry) -> None:
        if not entry.build:
            return
        masked = anonymous(entry, self._mask)
        causes = []
        for store in dict.fromkeys([self._store_for(entry), self._private]):
            try:
                store.append(self.machine, [masked])
            except ForeignResults as error:
                causes.append(error.cause)
            except OSError as error:
                causes.append(f"{error.strerror or error} at {error.filename or store.root}")
            else:
                if causes:
                    self._warn_once(
                        f"{causes[0]}, so the record is kept in {store.root}. "
                        "--results FOLDER names another folder."
                    )
                return
        self._warn_once(f"The verdict could not be stored: {'; '.join(causes)}.")
