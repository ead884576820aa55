"""Where a command reads and writes in the user's project, whose files it must leave alone."""

import argparse
import itertools
import os
from pathlib import Path

from torchleak.support.errors import UsageError

# Near the start of every picture and page that torchleak writes.
_SIGNATURES = (b"Software\0torchleak", b'<meta name="generator" content="torchleak">')


def add_results_option(parser: argparse.ArgumentParser, *, must_exist: bool = False) -> None:
    parser.add_argument(
        "--results",
        type=_existing_folder if must_exist else folder,
        metavar="FOLDER",
        help="torchleak's records (default: results)",
    )


def add_site_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--html", type=folder, default="html", metavar="FOLDER", help="the site (default: html)"
    )


def add_file_option(parser: argparse.ArgumentParser, option: str, what: str, default: str) -> None:
    """Its FILE may be left out, and `choose_file` then takes the default."""
    text = f"{what} (default: {default})"
    parser.add_argument(option, nargs="?", const=True, type=Path, metavar="FILE", help=text)


def folder(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("name a folder")
    return Path(os.path.expanduser(text)).absolute()


def choose_file(option: str, named: Path | bool, default: str, *suffixes: str) -> Path:
    """`named` is True for the option alone. The default name then steps aside for a user's file."""
    if isinstance(named, Path):
        # The suffix keeps `--html train.py` from overwriting a script.
        if named.suffix.lower() not in suffixes or named.is_dir() or not named.parent.is_dir():
            kinds = " or ".join(suffixes)
            raise UsageError(f"{option} {named}: name a file in a folder that exists, as {kinds}")
        return named
    first = Path(default)
    others = (first.with_stem(f"{first.stem}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([first], others) if _is_free_or_ours(path))


def _is_free_or_ours(path: Path) -> bool:
    if path.is_symlink() or not os.access(path, os.R_OK) or not path.is_file():
        return not os.path.lexists(path)
    with path.open("rb") as stream:
        head = stream.read(512)
    return any(signature in head for signature in _SIGNATURES)


def _existing_folder(text: str) -> Path:
    if not os.path.isdir(path := folder(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder")
    return path
