"""The manual's links lead somewhere, and it leaves out no flag."""

import argparse
import importlib
import re
from collections.abc import Iterator
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from torchleak.cli.main import COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTES = [ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]


def links(page: Path) -> Iterator[str]:
    for block in MarkdownIt().parse(page.read_text("utf-8")):
        for token in block.children or ():
            if target := token.attrGet("href") or token.attrGet("src"):
                yield str(target)


def anchors(page: Path) -> set[str]:
    """As GitHub makes them from headings."""
    tokens = MarkdownIt().parse(page.read_text("utf-8"))
    titles = (tokens[n + 1].content for n, t in enumerate(tokens) if t.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def resolves(page: Path, link: str) -> bool:
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", [*PAGES, *NOTES], ids=lambda page: page.name)
def test_relative_links_resolve(page: Path) -> None:
    assert [link for link in links(page) if "://" not in link and not resolves(page, link)] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_mentioned(command: str) -> None:
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module(f"torchleak.cli.{command}").add_arguments(parser)
    flags = {flag for action in parser._actions for flag in action.option_strings}
    manual = "\n".join(page.read_text("utf-8") for page in PAGES)
    assert f"torchleak {command}" in manual
    assert flags - set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", manual)) == set()
