"""`torchleak envs`: list and prune the cached environments."""

import argparse
from datetime import datetime
from typing import Any

from rich.table import Table

from torchleak.cli.console import notify, out, print_json, say
from torchleak.environments import budget, store
from torchleak.environments.store import CacheEntry, Manifest
from torchleak.releases.spec import parse_spec
from torchleak.support.paths import cache_dir
from torchleak.support.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prune",
        nargs="?",
        const="all",
        metavar="SPEC",
        help="remove the environments of these releases or of one build (default: all) and the "
        "downloads; those in use stay, and so do results",
    )
    parser.add_argument(
        "--trim", action="store_true", help="remove only what exceeds TORCHLEAK_CACHE_GB"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(options: argparse.Namespace) -> int:
    limit = budget.budget_bytes()
    removed: list[CacheEntry] = []
    if options.prune is not None:
        removed, busy = budget.prune(None if options.prune == "all" else _versions(options.prune))
        for entry in busy:
            notify(f"Kept {entry.name}: it is in use")
    if options.trim:
        removed += budget.shrink_to(limit)[0]
    entries = store.entries()
    usage = budget.measure(entries)
    rows = [
        _describe(entry, manifest, usage.size(entry.folder))
        for entry in reversed(entries)
        if (manifest := entry.manifest())
    ]
    if options.json:
        print_json(
            {
                "cache": str(cache_dir()),
                "budget_bytes": limit,
                "used_bytes": usage.total,
                "environments": [row for row in rows if row["build"] != "extras"],
                "extras": [row for row in rows if row["build"] == "extras"],
                "removed": [entry.name for entry in removed],
            }
        )
        return 0
    if options.prune is not None or options.trim:
        say(f"Removed {', '.join(entry.name for entry in removed) or 'no environment'}.")
    if rows:
        out.print(_table(rows))
    else:
        say("No environments are cached.")
    say(f"{_gigabytes(usage.total)} of {limit / 1e9:g} GB used, with downloads, in {cache_dir()}")
    return 0


def _versions(spec: str) -> list[str]:
    """A build goes by the version that it is listed under."""
    cached = {manifest.torch for entry in store.entries() if (manifest := entry.manifest())}
    return [spec] if spec in cached else parse_spec(spec)


def _describe(entry: CacheEntry, manifest: Manifest, size: int) -> dict[str, Any]:
    last_used = datetime.fromtimestamp(entry.last_used()).astimezone()
    return {
        "name": entry.name,
        "torch": manifest.torch,
        "build": manifest.build or "extras",
        "python": manifest.python,
        "numpy": manifest.packages.get("numpy"),
        "packages": manifest.packages,
        "bytes": size,
        "last_used": last_used.isoformat(timespec="seconds"),
        "in_use": entry.in_use(),
        "path": str(entry.folder),
    }


def _table(rows: list[dict[str, Any]]) -> Table:
    table = Table(
        "torch", "build", "python", "numpy", "size", "last used", box=None, pad_edge=False
    )
    for row in rows:
        when = "in use" if row["in_use"] else row["last_used"][:16].replace("T", " ")
        cells = (row["torch"], row["build"], row["python"], row["numpy"] or "")
        table.add_row(*map(printable, cells), _gigabytes(row["bytes"]), when)
    return table


def _gigabytes(size: int) -> str:
    """Decimal, like the budget."""
    return f"{size / 1e9:.2f} GB"
