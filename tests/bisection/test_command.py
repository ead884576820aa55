"""The command on scripted verdicts: nothing is installed or measured."""

import contextlib
import functools
import json
import types

import pytest
from markdown_it import MarkdownIt

from torchleak.bisection import axis, torch_axis
from torchleak.cli import bisect
from torchleak.cli.main import main
from torchleak.measuring.results import Result, identity
from torchleak.records.model import Record
from torchleak.releases.table import available_versions, release_date, version_key
from torchleak.support.errors import Unavailable

CLEAN = {"verdict": "clean", "bytes_per_step": 0}
LEAK = {"verdict": "leak", "counter": "heap", "bytes_per_step": 65_536, "growth": {"heap": 65_536}}
SMALL = {"verdict": "leak", "counter": "heap", "bytes_per_step": 300, "growth": {"heap": 300}}
CYCLE = {"verdict": "cycle", "counter": "heap", "bytes_per_step": 90_000}
THREADS = {"verdict": "leak", "counter": "threads", "bytes_per_step": 0, "growth": {"threads": 1}}
STRANDED = {"verdict": "fragmentation", "counter": "device_reserved", "stranded_bytes": 1 << 32}
ERROR = {"verdict": "error", "reason": "boom"}


class World:
    """Stands in for the archive, the measurer, the environment cache and the prefetcher."""

    def __init__(self):
        self.verdicts, self.second_verdicts, self.kept = {}, {}, {}
        self.measured, self.fetched, self.uninstallable = [], [], set()
        self.interrupt_after = self.release = None

    def set(self, first, last, fields):
        for release in available_versions():
            if version_key(first) <= version_key(release) <= version_key(last):
                self.verdicts[release] = fields

    def stored(self, request, release, extras, python, numpy, repeat, build):
        return self.kept.get((release, python))

    def keep(self, record):
        pass

    def measurer(self, release, python=None, numpy=None):
        verdict = functools.partial(self.measure, release=release, python=python)
        return contextlib.nullcontext(types.SimpleNamespace(verdict=verdict, release=release))

    def measure(self, request, release, python):
        if len(self.measured) == self.interrupt_after:
            raise KeyboardInterrupt
        self.measured.append((release, python))
        fields = (python and self.second_verdicts.get(release)) or self.verdicts.get(release, CLEAN)
        record = Record(**identity(request, release), **fields)
        if record.is_settled:
            self.kept[release, python] = record
        return Result(record)

    def use_environment(self, release, device, requirements):
        if release in self.uninstallable:
            raise Unavailable("no wheel")
        return contextlib.nullcontext()

    def fetch(self, release):
        self.release = release
        self.fetched.append(release)

    def close(self):
        self.release = None


@pytest.fixture
def world(monkeypatch, tmp_path):
    world = World()
    monkeypatch.setenv("TORCHLEAK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(bisect, "open_archive", lambda options, target: world)
    monkeypatch.setattr(axis, "Measurer", world.measurer)
    monkeypatch.setattr(torch_axis, "Prefetcher", lambda device: world)
    monkeypatch.setattr(torch_axis, "use_environment", world.use_environment)
    monkeypatch.setattr(torch_axis, "common_setup", lambda a, b: ("3.11", "1.26.4"))
    (tmp_path / "case.py").write_text("def step():\n    pass\n")
    return world


@pytest.fixture
def printed(world, capsys):
    def run(*options, target="case.py"):
        capsys.readouterr()
        assert main(["bisect", target, *options]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def answer(printed):
    return lambda *options: json.loads(printed("--json", *options))


def edges(found):
    return found["affected"], found["introduced"], found["fixed"], found["pin"]


@pytest.mark.parametrize("fault", [LEAK, CYCLE, THREADS, STRANDED])
def test_maps_a_range_of_each_kind(world, answer, fault):
    world.set("2.4.0", "2.5.0", fault)
    found = answer()
    assert edges(found) == ([["2.4.0", "2.5.0"]], "2.4.0", "2.5.1", "!=2.4.*,!=2.5.0")
    assert (found["schema"], found["downgrade"], found["upgrade"]) == (1, "2.3.1", "2.5.1")
    assert [second["standing"] for second in found["confirmations"]] == ["confirmed"] * 2
    assert sorted([*found["tested"], *found["inferred"]]) == sorted(found["searched"])
    assert found["searched"][0] == "1.13.0"


def test_an_absent_device_is_reported_once(world, answer, monkeypatch):
    monkeypatch.setattr(torch_axis, "why_unsupported", lambda request, release: "mps is absent")
    world.set("1.13.0", "2.16.0", {"verdict": "unsupported", "reason": "mps is absent"})
    found = answer("--device", "mps", "--torch", "1.13..2.16")
    assert (found["outcome"], list(found["skipped"].values())) == ("nothing_ran", ["mps is absent"])


def test_the_terminal_report(world, printed):
    world.set("2.4.0", "2.5.1", LEAK)
    world.set("2.6.0", "2.6.0", SMALL)
    assert (
        printed("--torch", "2.3..2.6")
        == f"""\
case on cpu, torch 2.3.0 to 2.6.0

  2.3  2.4  2.5  2.6
  OO   XX   xX   !
  X affected   x inferred affected   O unaffected   ! another fault

  O 2.3.0   clean
  O 2.3.1   clean
  X 2.4.0   leak 64 KiB/step
  X 2.4.1   leak 64 KiB/step
  X 2.5.1   leak 64 KiB/step
  ! 2.6.0   leak 300 B/step

Affected: 2.4.0 to 2.5.1 (leak, up to 64 KiB a step in heap)
  First bad       2.4.0 ({release_date("2.4.0")})
                  confirmed against 2.3.1, both with Python 3.11 and numpy 1.26.4
                  https://github.com/pytorch/pytorch/compare/v2.3.1...v2.4.0
  First fixed     2.6.0 ({release_date("2.6.0")})
                  confirmed against 2.5.1, both with Python 3.11 and numpy 1.26.4
                  https://github.com/pytorch/pytorch/compare/v2.5.1...v2.6.0
  Safe upgrade    2.6.0, which has another fault: leak 300 B/step
  Safe downgrade  2.3.1

Pin: pip install "torch!=2.4.*,!=2.5.*"
Listed apart, and counted as unaffected: 2.6.0 (leak, up to 300 B a step in heap).
6 releases were measured and 1 inferred from neighbours that agree. A fault confined to \
inferred releases would be missed: --every minor or --every release looks closer.
The search covered 2.3.0 to 2.6.0, and says nothing of the others.
"""
    )


def test_good_after_bad_looks_for_the_fix(world, answer):
    world.set("1.13.0", "2.2.2", LEAK)
    found = answer("--bad", "2.1.0", "--good", "2.8.0")
    assert edges(found) == ([["2.1.0", "2.2.2"]], None, "2.3.0", ">=2.3.0")


@pytest.mark.parametrize("told", [("--bad", "2.5.0"), ("--good", "2.1.0")])
def test_one_told_release_is_measured_first_and_the_history_mapped(world, answer, told):
    world.set("2.4.0", "2.6.0", LEAK)
    assert edges(answer(*told))[:3] == ([["2.4.0", "2.6.0"]], "2.4.0", "2.7.0")
    assert world.measured[0] == (told[1], None)


@pytest.mark.parametrize(
    ("good", "bad", "complaint"),
    [
        (CLEAN, CLEAN, "--bad 2.8.0 is not affected"),
        (LEAK, LEAK, "--good 2.1.0 is affected"),
        (LEAK, CLEAN, "Swap --good and --bad"),
    ],
)
def test_ends_that_do_not_behave_as_told_name_no_culprit(
    world, answer, printed, good, bad, complaint
):
    world.verdicts = {"2.1.0": good, "2.8.0": bad}
    ends = ("--good", "2.1.0", "--bad", "2.8.0")
    found = answer(*ends)
    assert (found["outcome"], *edges(found)[1:]) == ("ends_contradicted", None, None, None)
    assert len(found["tested"]) == 2
    assert complaint in printed(*ends)


def test_an_end_that_cannot_run_is_stepped_over(world, answer):
    world.set("2.0.0", "2.0.1", ERROR)
    world.set("2.4.0", "2.6.0", LEAK)
    found = answer("--good", "2.0.0", "--bad", "2.6.0")
    assert edges(found) == ([["2.4.0", "2.6.0"]], "2.4.0", None, "<2.4.0")
    assert "--good 2.0.0 gave no verdict" in found["notes"][0]


def test_releases_without_a_verdict_widen_the_answer_and_the_pin(world, answer, printed):
    world.set("2.4.0", "2.6.0", LEAK)
    world.uninstallable = {"2.4.0"}
    world.verdicts.update({"2.3.1": ERROR, "2.7.0": {"verdict": "inconclusive"}})
    found = answer()
    assert found["introduced_among"] == ["2.3.1", "2.4.0", "2.4.1"]
    assert found["fixed_among"] == ["2.7.0", "2.7.1"]
    assert found["pin"] == "!=2.3.1,!=2.4.*,!=2.5.*,!=2.6.*,!=2.7.0"
    assert "at the latest; no verdict on 2.3.1, 2.4.0" in printed()


def test_releases_left_out_by_a_list_widen_them_too(world, answer):
    world.set("2.5.1", "2.5.1", LEAK)
    found = answer("--torch", "2.4.1,2.5.1,2.7.0")
    assert found["introduced_among"] == ["2.5.0", "2.5.1"]
    assert found["pin"] == "!=2.5.*,!=2.6.*"
    assert "unsearched releases that adjoin" in found["notes"][-1]


def test_introduced_and_fixed_are_those_of_the_newest_range(world, answer):
    world.set("2.1.0", "2.2.2", LEAK)
    world.set("2.9.0", "99.0.0", LEAK)
    affected, *rest = edges(answer("--every", "minor"))
    assert affected == [["2.1.0", "2.2.2"], ["2.9.0", available_versions()[-1]]]
    assert rest == ["2.9.0", None, "!=2.1.*,!=2.2.*,<2.9.0"]


def test_nothing_affected_and_nothing_safe_have_no_pin(world, answer, printed):
    assert edges(answer()) == ([], None, None, None)
    assert "no release affected" in printed()
    world.set("1.0.0", "99.0.0", LEAK)
    assert edges(answer("--fresh")) == ([["1.13.0", available_versions()[-1]]], None, None, None)


def test_nothing_running_is_not_a_clean_bill(world, answer, printed):
    world.set("1.0.0", "99.0.0", ERROR)
    assert answer()["outcome"] == "nothing_ran"
    assert "no release affected" not in printed().lower()


def test_a_confirmation_that_disagrees_names_no_culprit_and_no_pin(world, answer, printed):
    world.set("2.4.0", "2.6.0", LEAK)
    world.second_verdicts["2.3.1"] = LEAK
    found = answer()
    assert (found["outcome"], found["introduced"], found["fixed"]) == ("disputed", None, "2.7.0")
    assert (found["pin"], found["upgrade"], found["downgrade"]) == (None, None, None)
    assert [(span["upgrade"], span["downgrade"]) for span in found["ranges"]] == [(None, None)]
    for report in (printed(), printed("--markdown")):
        assert "not established" in report and "No release is recommended" in report
        assert "safe" not in report.lower() and "pip install" not in report
    assert "| disputed |" in report


def test_a_confirmation_that_cannot_be_had_leaves_the_answer(world, answer, monkeypatch):
    world.set("2.4.0", "2.6.0", LEAK)
    world.second_verdicts["2.3.1"] = ERROR
    monkeypatch.setattr(
        torch_axis, "common_setup", lambda a, b: ("3.11", "1.26.4") if a == "2.3.1" else None
    )
    found = answer()
    assert (found["introduced"], found["fixed"]) == ("2.4.0", "2.7.0")
    assert [second["standing"] for second in found["confirmations"]] == ["unconfirmed"] * 2


def test_resumes_after_an_interrupt_and_fresh_starts_over(world, answer):
    world.set("2.4.0", "2.6.0", LEAK)
    world.interrupt_after = 4
    assert main(["bisect", "case.py"]) == 130
    assert world.fetched and world.release is None

    world.interrupt_after = None
    assert len(answer()["reused"]) == 4
    assert len(set(world.measured)) == len(world.measured)
    assert answer("--fresh")["reused"] == []


def test_while_probing_each_release_is_fetched_ahead(world, answer):
    answer()
    assert world.fetched == [release for release, _ in world.measured[1:]]


def test_a_users_text_stays_text(world, printed, tmp_path):
    name = "a`<b>[x](y)|\x1b[31m.py"
    (tmp_path / name).write_text('def step():\n    """\n```\n<img src=x>\n"""\n')
    reason = f"`` <script>\n# @someone \x1b[2J [bold] {tmp_path}/private/f.py"
    world.verdicts["2.4.0"] = {**ERROR, "reason": reason}
    options = ("--torch", "2.4.0,2.4.1")

    terminal = printed(*options, target=name)
    assert "\x1b" not in terminal and "[bold]" in terminal

    markdown = printed("--markdown", *options, target=str(tmp_path / name))
    assert "\x1b" not in markdown and str(tmp_path) not in markdown
    assert "--torch 2.4.0,2.4.1" in markdown
    html = MarkdownIt().enable("table").render(markdown)
    assert not any(tag in html for tag in ("<b>", "<img", "<script", "<a ", "<h1"))
    assert "&lt;script&gt;" in html and "<table>" in html


@pytest.mark.parametrize(
    "options",
    [["--good", "2.5", "--bad", "2.5.1"], ["--good", "; rm"], ["--json", "--markdown"]],
)
def test_usage_errors(world, options):
    assert main(["bisect", "case.py", *options]) == 2
    assert not world.measured
