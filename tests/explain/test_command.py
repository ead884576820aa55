import json
import tempfile
from html.parser import HTMLParser

import pytest

from torchleak.cli.main import main
from torchleak.explain import rerun
from torchleak.explain.model import Conclusion, Explanation, LeakSite, Stack
from torchleak.measuring.results import Result
from torchleak.measuring.undoing import Undoing
from torchleak.protocol.findings import Frame, Tensors
from torchleak.records.model import Record
from torchleak.report.explanation import explanation_lines
from torchleak.report.explanation_html import render_page
from torchleak.support.masking import Mask

MARKUP = '"><script src="x">\x1b[2J'


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.names, self.attributes = set(), set()
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.names.add(tag)
        self.attributes.update(dict(attributes))


def test_text_from_a_workload_stays_text():
    identity = dict.fromkeys(["scenario", "variant", "size", "torch", "workload", "date"], MARKUP)
    record = Record(**identity, format=1, method=1, device="cpu", verdict="leak", counter="heap")
    frames = (Frame(MARKUP, MARKUP, 1, "user"), Frame(MARKUP, "", 0, "native"))
    where = {"file": MARKUP, "line": 1, "function": MARKUP, "source": MARKUP, "stack": frames}
    kind = {"shape": [None, 3], "dtype": "float32", "device": "cpu", "grad_fn": MARKUP}
    found = Explanation(
        conclusion=Conclusion("user", MARKUP, [MARKUP]),
        sites=[LeakSite(**where, in_user_code=True, counter="heap", bytes_per_step=9, share=1)],
        tensors=[Tensors(**kind, count_per_step=1, chain=[MARKUP])],
        stacks=[Stack(frames, 9)],
    )
    page = render_page(Result(record, {"step": range(9), "heap": range(0, 81, 9)}), found, Mask())
    tags = Tags(page)
    assert {"polyline", "table"} <= tags.names
    assert 'class="bar native"' in page
    assert not tags.names & {"script", "link", "img"}
    assert not tags.attributes & {"src", "href"}

    assert "\x1b" not in "".join(line.plain for line in explanation_lines(record, found))


@pytest.mark.parametrize("page", ["train.py", "absent/page.html"])
def test_a_bad_page_path_is_refused_before_measuring(page, capsys):
    assert main(["explain", "jit_freeze", "--html", page]) == 2
    assert "as .html or .htm" in capsys.readouterr().err


@pytest.mark.real_torch
def test_without_memray_the_rest_is_given(real_release, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(rerun, "MEMRAY", "memray<0")
    (tmp_path / "log.py").write_text("lines = []\ndef step():\n    lines.append(bytearray(5000))\n")
    options = ["--torch", real_release, "--steps", "100", "--json", "--html"]
    assert main(["explain", "log.py", *options]) == 1
    found = json.loads(capsys.readouterr().out)
    assert (found["schema"], found["verdict"], found["sites"]) == (1, "leak", [])
    assert found["conclusion"]["kind"] == "user"
    assert found["holders"][0]["chain"] == ["lines", "list", "bytearray"]
    assert "memray is not to be had" in found["missing"][0]
    assert "memray is not to be had" in (tmp_path / "torchleak-explain.html").read_text()


@pytest.mark.real_torch
def test_a_rerun_that_dies_keeps_the_verdict_and_leaves_no_files(explained, tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    source = """
        import os, pathlib
        ran, kept = pathlib.Path(__file__).with_suffix(".ran"), []
        again = ran.exists()
        ran.touch()
        def step():
            kept.append(bytes(5000))
            if again and len(kept) == 5:
                os._exit(3)
    """
    record, found = explained(source, undoing=Undoing(keeps_writes=True))
    assert (record.verdict, found.conclusion.kind) == ("leak", "unknown")
    assert ["exit code 3" in line for line in found.missing] == [True, True]
    assert list(scratch.iterdir()) == []
