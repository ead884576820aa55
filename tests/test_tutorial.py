"""The tutorial's commands, taken from its page, print what the page shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"
# Sizes and versions vary. A line number, which follows a colon, does not.
FIGURE = re.compile(r"(?<![:\d])\d[\d,.]*( (B|[KMG]iB))?")


def blocks(language):
    tokens = MarkdownIt().parse(PAGE.read_text("utf-8"))
    return [token.content for token in tokens if token.type == "fence" and token.info == language]


def commands():
    """Each with its unindented lines. The indented details depend on the machine."""
    for entry in re.split(r"^\$ ", "".join(blocks("console")), flags=re.MULTILINE)[1:]:
        command, *shown = entry.splitlines()
        yield command, [line for line in shown if line != "..." and not line.startswith(" ")]


@pytest.mark.real_torch
@pytest.mark.long
def test_the_tutorial_goes_from_leak_to_clean(real_release, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("COLUMNS", "200")
    (script,) = blocks("python")
    Path("train.py").write_text(script)
    codes = []
    for command, shown in commands():
        command = re.sub(r"--torch \S+", f"--torch {real_release}", command)
        done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=900)
        printed = FIGURE.sub("N", done.stdout).splitlines()
        missing = [line for line in shown if FIGURE.sub("N", line) not in printed]
        assert not missing, f"$ {command}\n{done.stderr}{done.stdout}"
        codes.append(done.returncode)
    assert codes == [1, 1, 0, 0, 0]
