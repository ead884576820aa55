"""The report for a bug tracker."""

import ast
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from sweep.tiny_project import project  # noqa: F401

from torchleak.cli import bisect
from torchleak.cli.main import main
from torchleak.explain.investigation import explain
from torchleak.explain.model import LeakSite
from torchleak.protocol.findings import Frame
from torchleak.targets.catalogue import catalogue
from torchleak.targets.scenario import without_declarations, workload_version

SEARCH = ("--good=2.8.0", "--bad=2.9.0", "--torch=2.8.0,2.9.0", "--markdown")


@pytest.fixture
def report(project, capsys, monkeypatch):  # noqa: F811
    """The holder is really sought. The stack is made up, since its tracer cannot be installed."""

    def explain_with_stack(request, *rest):
        stack = (
            Frame("step", str(request.target.path), 9, "user"),
            Frame("register", f"{project.folder}/site-packages/torch/__init__.py", 3, "library"),
            Frame("at::empty", "<native>", 0, "native"),
        )
        site = {"file": "", "line": 0, "function": "", "source": "", "in_user_code": True}
        found = explain(request, *rest)
        found.sites = [LeakSite(**site, counter="heap", stack=stack, bytes_per_step=9, share=1)]
        return found

    def run(target):
        assert main(["bisect", target, "--variant=registered", *SEARCH]) == 0
        return capsys.readouterr().out

    monkeypatch.setattr(bisect, "explain", explain_with_stack)
    return run


@pytest.mark.long
def test_a_report_stands_alone_also_when_its_verdicts_were_stored(report, tmp_path):
    for text in (report("registry"), report("registry")):
        fenced = [(t.info, t.content) for t in MarkdownIt().parse(text) if t.type == "fence"]
        source = dict(fenced)["python"]
        assert "def step" in source and not re.search("VARIANTS|DEVICES|TIMED", source)
        assert ("sh", "python registry.py registered cpu\n") in fenced
        assert re.search(r"Expected: .* on 2\.8\.0 \(clean\)\n- Actual: leak .* on 2\.9\.0", text)
        assert "torch._kept" in text and "register (torch/__init__.py:3)\n  at::empty" in text
        [number] = re.findall(r"  step \(registry\.py:(\d+)\)", text)
        assert "torch.register()" in source.splitlines()[int(number) - 1]
        assert re.search(r"- torch: `2\.9\.0`\n- Python: `3\..*- CPU: .*`cpu`", text, re.S)
        assert str(tmp_path) not in text


@pytest.mark.long
def test_a_users_scenario_keeps_what_its_command_needs(report):
    Path("mine.py").write_text(Path("repro/registry.py").read_text() + "MINE = 1\n")
    assert "VARIANTS" in (text := report("mine.py")) and "step (mine.py:9)" in text


def test_every_scenario_does_the_same_without_its_declarations():
    for target in catalogue():
        tree = ast.parse("\n".join(without_declarations(target.source).values()))
        assert "UPSTREAM" not in ast.unparse(tree)
        whole = ast.parse(target.source)
        for each in (tree, whole):
            each.body = [n for n in each.body if not re.match("PRELOAD|REPORT_", ast.unparse(n))]
        assert workload_version(tree) == workload_version(whole)
