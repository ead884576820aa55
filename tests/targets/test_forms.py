import ast
import json
import subprocess
import sys
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchleak.support.errors import UsageError
from torchleak.support.units import MIB
from torchleak.targets.load import load_target
from torchleak.targets.pasted import repair

SCRIPT = """\
import torch
kept = ["é"]
for i in range(100):
    if i:
        kept.append(torch.ones(3))
"""
SESSION = """\
Python 3.11.7 on linux
>>> import torch
>>> kept = ["é"]
some output
>>> for i in range(100):
...     if i:
...         kept.append(torch.ones(3))
...
tensor([1., 1.])
"""
PAGE = f"""\
It's leaking:
```sh
pip install torch
```
```python
{SCRIPT}```
```
step 1: 300 MB
```
```
tensor([1.])
```
"""


def loop_line(target):
    return next(n.lineno for n in ast.walk(ast.parse(target.source)) if isinstance(n, ast.For))


def notebook(*cells):
    code = [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": ["# Hi"]}, *code]})


FORMS = {
    "bom": (SCRIPT.encode("utf-8-sig"), 3),
    "utf-16": (SCRIPT.encode("utf-16"), 3),
    "utf-16 without a mark": (SCRIPT.encode("utf-16-le"), 3),
    "utf-16 big-endian without a mark": (SCRIPT.encode("utf-16-be"), 3),
    "utf-32": (SCRIPT.encode("utf-32"), 3),
    "utf-32 without a mark": (SCRIPT.encode("utf-32-le"), 3),
    "unknown coding line": (f"# coding: mine\n{SCRIPT}", 4),
    "continued and indented magics": (
        f"  !pip install x \\\n> y \\ \nz\n{textwrap.indent(SCRIPT, '  ')}",
        6,
    ),
    "quoted page": (textwrap.indent(PAGE, "> "), 8),
    "deep fence": ("Run:\n" + textwrap.indent(f"``` {{.python}}\n{SCRIPT}```\n", " " * 8), 5),
    "fence in html": (f"<details>\n```python\n{SCRIPT}```\n</details>\n", 5),
    "windows-1252": (SCRIPT.encode("cp1252"), 3),
    "coding line": (f"# coding: mac-roman\n{SCRIPT}".encode("mac-roman"), 4),
    "crlf": (SCRIPT.replace("\n", "\r\n"), 3),
    "cr": (SCRIPT.replace("\n", "\r"), 3),
    "tabs": (SCRIPT.replace("    ", "\t"), 3),
    "tabs and spaces": (SCRIPT.replace("        ", "\t"), 3),
    "indented": ("# mine\n" + textwrap.indent(SCRIPT, "    "), 4),
    "indented after the first line": (textwrap.indent(SCRIPT, "  ").lstrip(), 3),
    "non-breaking spaces": (SCRIPT.replace(" ", "\xa0"), 3),
    "curly quotes": (SCRIPT.replace('"é"', "“é”"), 3),
    "quoted": (textwrap.indent(SCRIPT, "> "), 3),
    "session": (SESSION, 5),
    "magics": (f"!pip install x \\\n  y\n%matplotlib inline\n{SCRIPT}", 6),
    "page": (PAGE, 8),
    "fence in a list": ("1. Run\n" + textwrap.indent(f"~~~\n{SCRIPT}~~~\n", "   "), 5),
    "fence never closed": (f"```py\n{SCRIPT}", 4),
    "fence never opened": (f"{SCRIPT}```\n", 3),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["my scrípt.py", "post.md"])
def test_every_form_gives_the_same_code_on_the_users_lines(load, form, name):
    content, line = FORMS[form]
    target = load(content, name)
    assert ast.dump(ast.parse(target.source)) == ast.dump(ast.parse(SCRIPT))
    assert loop_line(target) == line
    assert target.version == load(SCRIPT).version


@pytest.mark.parametrize(
    "word", ["~{<:Ky~}", "+AGE-", "\x1b" * 30, "<meta charset=koi8-r>é", "内存"]
)
def test_utf_8_is_not_taken_for_a_rare_encoding(load, word):
    source = f"x = '{word}'\n"
    assert load(source.encode()).source == source


@pytest.mark.parametrize(
    ("encoding", "word"),
    [("gbk", "内存"), ("shift_jis", "表\\n"), ("latin2", "ż"), ("latin-1", "ñ")],
)
def test_a_coding_line_is_followed(load, encoding, word):
    source = f"#!/bin/python\n# -*- coding: {encoding} -*-\nx = '{word}'\n"
    assert load(source.encode(encoding)).source == source


def test_an_indented_block_needs_no_blank_line_before_it(load):
    assert loop_line(load("It's here:\n" + textwrap.indent(SCRIPT, "    "), "post.md")) == 4


def test_valid_python_is_left_alone(load):
    source = f'"""\n```python\n>>> 1\n```\n!x\xa0“y”\n"""\n{SCRIPT}'
    assert load(source).source == source


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.sampled_from([*SESSION.split("\n"), "!ls \\", "\t%time x", "  y", "> z", "a?"])))
def test_repairs_keep_the_number_of_lines(lines):
    text = "\n".join(lines)
    assert repair(text).count("\n") == text.count("\n")


def test_notebook_cells_run_in_order_and_are_located(load):
    cells = ("!pip install x\n%env MODE=fast", "%%bash\nls -l", f"%%time\n{SCRIPT}%time print(1)")
    target = load(notebook(*cells), "a.ipynb")
    assert loop_line(target) == 8
    assert target.source.endswith("\nprint(1)\n")
    assert "os.environ['MODE'] = 'fast'" in target.source
    assert all(text in " ".join(target.notes) for text in ("1:1, 2:3, 3:5", "%%bash", "--with"))


@pytest.fixture
def printed_by(tmp_path, monkeypatch):
    """What a notebook prints, having checked that its folder stays as it was."""
    monkeypatch.setenv("TORCHLEAK_CACHE", str(tmp_path / "cache"))
    folder = tmp_path / "mine"
    folder.mkdir()

    def run(*cells):
        (folder / "net.py").write_text("WIDTH = 'mine'\n")
        (folder / "a.ipynb").write_text(notebook(*cells))
        before = {file: file.read_bytes() for file in folder.iterdir()}
        source = load_target(str(folder / "a.ipynb")).source
        # Without -B, Python itself would cache the bytecode of net.py there.
        command = [sys.executable, "-B", "-c", source, "given"]
        printed = subprocess.check_output(command, cwd=folder, text=True)
        assert {file: file.read_bytes() for file in folder.iterdir()} == before
        return printed.strip()

    return run


NET = "%%writefile net.py\nWIDTH = 3"
TRAIN = """\
%%writefile train.py
from __future__ import annotations
import os, sys
from net import WIDTH
if __name__ == "__main__":
    print(WIDTH, os.environ.get("MODE"), *sys.argv[1:], sep="|")
"""


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ((NET, "import net\nprint(net.WIDTH)"), "3"),
        ((NET, "%%writefile -a net.py\nWIDTH += 1", "import net\nprint(net.WIDTH)"), "4"),
        (("%%file /content/net.py\nWIDTH = 5", "import net\nprint(net.WIDTH)"), "5"),
        (("%%writefile nets/a.py\nWIDTH = 6", "from nets.a import *\nprint(WIDTH)"), "6"),
        (("x = 1", TRAIN, NET, "!MODE=a python -u train.py \\\n  -n 'b c'"), "3|a|-n|b c|given"),
        (
            (TRAIN, "print(0)\n%run train 1\n!python -m train\nprint(2)"),
            "0\nmine|None|1|given\nmine|None|given\n2",
        ),
        ((TRAIN, "!cat train.py\nprint(1)"), "1"),
        (("%%writefile needs.txt\ntqdm", "!pip install -r needs.txt\nprint(1)"), "1"),
        (("for i in range(2):\n    !echo a \\\n  b \\\nc\n    print(i)",), "0\n1"),
        (("!echo a \\", "%time x = max(1, \\\n  7)\nprint(x)"), "7"),
    ],
)
def test_written_files_and_continued_lines_do_what_they_do_in_jupyter(printed_by, cells, expected):
    assert printed_by(*cells) == expected


def test_a_written_script_brings_its_loop_and_its_edits(load):
    def run(script):
        return load(notebook(f"%%writefile t.py\n{script}", "!python t.py"), "a.ipynb")

    assert loop_line(run(SCRIPT)) == 10
    assert run(SCRIPT).version != run(SCRIPT.replace("100", "200")).version


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("import torch\n\nfor i in range(3)\n    pass\n", "a.py", "a.py, line 3"),
        ("x = 1\nreturn x\n", "a.py", "line 2"),
        ("Text\n```python\nx = 1\ny = = 2\n```\n", "a.md", "line 4"),
        ("Text\n```\nimport torch\ny = = 2\n```\n", "a.md", "line 4"),
        (notebook("x = 1", "y = 1\nz = = 2"), "a.ipynb", r"line 3 \(code cell 2, its line 2\)"),
        (notebook("%%writefile t.py\nz = = 2", "%run t.py"), "a.ipynb", "cell 1, its line 2"),
        (notebook("%%writefile t.py\nx = 1", "!torchrun t.py"), "a.ipynb", "cell 2.*save t.py"),
        (notebook("%%writefile t.py\nx = 1", "!python t.py $n"), "a.ipynb", "plain arguments"),
        (notebook("%%writefile t.py\nx = 1", "%%bash\npython t.py"), "a.ipynb", "cannot follow"),
        (notebook("%%writefile a.yaml\nx: 1", "open('a.yaml')"), "a.ipynb", "needs a.yaml"),
        (notebook("%%writefile t.py\nx = 1"), "a.ipynb", "holds no code"),
        ('{"cells": [', "a.ipynb", "not a notebook"),
        ("[1]", "a.ipynb", "not a notebook"),
        ("It's only prose.\n", "a.md", "no block of Python"),
        ("# nothing\n", "a.py", "holds no code"),
        (b"\x7fELF\x02\x01\x01\0\0" + bytes(range(256)), "a.py", "not text"),
        ("x = 1\n" * MIB, "a.py", "limit of 1 MiB"),
        (notebook("#" * (MIB + 1)), "a.ipynb", "limit of 1 MiB"),
        ("x = 1" + " + 1" * 20_000, "a.py", "too deeply"),
        ("# /// script\n# dependencies = [\n# ///\nx = 1\n", "a.py", "line 1.*not TOML"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_are_refused_with_the_cause(load, content, name, message):
    with pytest.raises(UsageError, match=message):
        load(content, name)


@pytest.mark.parametrize(
    ("entry", "injected"),
    [
        ({"injected": True, "about": "Planted."}, True),
        ("Injected noise.", False),
    ],
)
def test_a_variant_declares_that_it_plants_its_fault(load, entry, injected):
    target = load(f"VARIANTS = {{'a': {entry!r}}}\ndef step():\n    pass\n")
    assert target.variants["a"].injected is injected
