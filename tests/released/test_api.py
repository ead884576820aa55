"""The Python API, and the pytest fixture and marker."""

import dataclasses
import inspect
import sys
from xml.etree import ElementTree

import pytest
from fake_torch import install_torch

import torchleak

OPTIONS = {"device": None, "budget": 15, "steps": 2500, "min_steps": 0}
# In the order in which Report takes them.
FIELDS = """
    verdict reason steps bytes_per_step counter detection_limit_bytes stranded_bytes plateau_bytes
    growth device curve notes
"""
USERS_TESTS = """
import pytest
import torchleak

OPTIONS = {"device": "cpu", "budget": 60, "steps": 200, "min_steps": 10}
kept = []

def leak():
    kept.append(bytearray(100_000))

def test_check():
    report = torchleak.check(leak, **OPTIONS)
    assert isinstance(report, torchleak.Report)
    assert (report.verdict, report.ok, report.device) == ("leak", False, "cpu")
    assert report.bytes_per_step == pytest.approx(100_000, rel=0.1)

def test_assert_no_leak():
    with pytest.raises(torchleak.LeakError) as raised:
        torchleak.assert_no_leak(leak, **OPTIONS)
    assert raised.value.report.verdict == "leak"
    assert torchleak.assert_no_leak(leak, allow=["leak"], **OPTIONS).verdict == "leak"

def test_fixture(assert_no_leak):
    assert assert_no_leak(lambda: None, **OPTIONS).ok

def test_fixture_on_a_leak(assert_no_leak):
    assert_no_leak(leak, **OPTIONS)

@pytest.mark.no_leak(allow=["leak"], **OPTIONS)
def test_marker():
    leak()

@pytest.mark.no_leak(**OPTIONS)
def test_marker_on_a_leak():
    leak()
"""


def test_names():
    assert set(torchleak.__all__) >= {"LeakError", "Report", "assert_no_leak", "check"}


@pytest.mark.parametrize(
    ("name", "options"), [("check", OPTIONS), ("assert_no_leak", {**OPTIONS, "allow": ()})]
)
def test_signatures(name, options):
    signature = inspect.signature(getattr(torchleak, name))
    assert signature.bind(print).arguments == signature.bind(step=print).arguments
    assert signature.bind(print, **options).arguments == {"step": print, **options}
    assert {option: signature.parameters[option].default for option in options} == options


def test_report():
    names = FIELDS.split()
    report = torchleak.Report(*names)
    assert dataclasses.asdict(report).items() >= {name: name for name in names}.items()
    verdicts = ("clean", "bounded", "leak", "cycle", "fragmentation", "error", "unsupported")
    assert [v for v in verdicts if torchleak.Report(v, "why").ok] == ["clean", "bounded"]


def test_leak_error():
    report = torchleak.Report(verdict="leak", reason="why")
    error = torchleak.LeakError(report=report)
    assert isinstance(error, AssertionError)
    assert error.report is report


def test_in_a_users_tests(user):
    install_torch(user.folder, "2.8.0")
    user.command = [sys.executable, "-m", "pytest", "--strict-markers", "--junitxml=report.xml"]
    out = user.call(user.write(USERS_TESTS, "test_mine.py"), status=1)
    cases = ElementTree.parse(user.folder / "report.xml").iter("testcase")
    outcomes = {
        case.get("name"): [
            "LeakError" in end.get("message")
            for end in case
            if end.tag in ("failure", "error", "skipped")
        ]
        for case in cases
    }
    passed = ("test_check", "test_assert_no_leak", "test_fixture", "test_marker")
    leaked = ("test_fixture_on_a_leak", "test_marker_on_a_leak")
    assert outcomes == {name: [] for name in passed} | {name: [True] for name in leaked}, out
