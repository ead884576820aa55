"""`bisect --wheels`, on local nightlies of the fake torch."""

import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest
from fake_torch.wheels import add_companions, torch_wheel

from torchleak.bisection.wheel_axis import WheelAxis
from torchleak.environments.wheel_index import list_wheels
from torchleak.support.errors import UsageError

LEAKS = "_kept = []\ndef work(): _kept.append(bytes(100_000))"
NEEDS_MORE = "def work(): bytearray(50_000_000)"
SOUND = "def work(): pass"


def night(day, label="cpu"):
    return f"2.17.0.dev202701{day:02}+{label}"


def commit(day):
    return f"{day:02}" * 20


@pytest.fixture
def nightlies(project):
    def publish(days, first_bad, fault=LEAKS):
        add_companions(project.wheels)
        project.write("import torch\ndef step():\n    torch.work()\n")
        for day in days:
            source = fault if day >= first_bad else SOUND
            torch_wheel(project.folder / "nightly", night(day), source, commit(day))
        return project.folder / "nightly"

    return publish


@pytest.fixture
def served(project, monkeypatch):
    """Turns a folder of wheels into a simple index on loopback."""
    monkeypatch.delenv("UV_OFFLINE")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=project.folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def serve(folder):
            links = [f'<a href="/{folder.name}/{quote(p.name)}">x</a>' for p in folder.iterdir()]
            (page := project.folder / "simple" / "torch").mkdir(parents=True)
            (page / "index.html").write_text("\n".join(links))
            return f"http://127.0.0.1:{server.server_port}/simple"

        yield serve
        server.shutdown()


def test_an_index_is_read_with_the_certificates_of_an_install(nightlies, served, monkeypatch):
    monkeypatch.setenv("PIP_CERT", "/no/such.pem")  # which an install passes over
    assert len(list_wheels(served(nightlies(range(1, 3), first_bad=2)))) == 2


def test_a_malformed_address_is_refused():
    with pytest.raises(UsageError, match="neither a folder nor an http address"):
        list_wheels("http://[x")


def test_one_night_of_thirty_is_found_in_seven_measurements(project, nightlies, served):
    found = project.bisect("case.py", "--wheels", served(nightlies(range(1, 31), first_bad=19)))
    assert (found["outcome"], found["introduced"], found["pin"]) == ("found", night(19), None)
    assert len(found["tested"]) <= 7 and len(found["searched"]) == 30
    assert [each["standing"] for each in found["confirmations"]] == ["confirmed"]
    assert found["commits"][night(18)] == commit(18) and found["introduced_date"] == "2027-01-19"
    assert found["introduced_compare"].endswith(f"/compare/{commit(18)}...{commit(19)}")
    assert not (project.folder / "results").exists()


@pytest.mark.long
def test_a_peak_is_followed_past_a_damaged_wheel(project, nightlies):
    folder = nightlies(range(1, 6), first_bad=3, fault=NEEDS_MORE)
    next(folder.glob(f"*{night(3)}*")).write_bytes(b"PK")
    text = project.call("bisect", "case.py", "--metric=peak", "--wheels", folder, "--good=20270101")
    assert f"{night(4)} (2027-01-04) at the latest; no verdict on {night(3)}" in text
    assert f"from commit {commit(2)} to {commit(4)}" in text and "Pin" not in text


@pytest.mark.long
def test_a_rebuilt_wheel_is_measured_again(project, nightlies):
    folder = nightlies([1, 2], first_bad=2)
    assert project.bisect("case.py", "--wheels", folder)["outcome"] == "found"
    nightlies([2], first_bad=3)
    found = project.bisect("case.py", "--wheels", folder)
    assert found["outcome"] == "none_affected" and night(2) not in found["reused"]


def axis_of(folder, names, good=None, bad=None):
    for name in names:
        (folder / f"torch-{name}.whl").touch()
    return WheelAxis(str(folder), None, good, bad)


def test_only_dated_builds_for_this_platform_and_one_python_are_searched(tmp_path):
    names = [f"{night(day)}-cp312-none-any" for day in (10, 9, 2)]
    names += [f"{night(3)}-cp39-none-any", f"{night(4)}-cp312-cp312-win_amd64"]
    axis = axis_of(tmp_path, [*names, "2.16.0+cpu-cp312-none-any"])
    assert axis.searched == [night(2), night(9), night(10)]


@pytest.mark.parametrize(
    "name", [night(2), "2.17.0.dev20270102", "2027-01-02", f"x/torch-{night(2)}-py3-none-any.whl"]
)
def test_an_end_is_named_by_version_day_or_file(tmp_path, name):
    axis = axis_of(tmp_path, [f"{night(day)}-py3-none-any" for day in (1, 2, 3)], name, night(3))
    assert axis.searched == [night(2), night(3)]


def test_kinds_of_build_are_never_mixed(tmp_path):
    names = [f"{night(day, kind)}-py3-none-any" for day in (1, 2) for kind in ("cpu", "cu128")]
    with pytest.raises(UsageError, match=r"several kinds \(\+cpu, \+cu128\)"):
        axis_of(tmp_path, names)
    with pytest.raises(UsageError, match="names several builds"):
        axis_of(tmp_path, names, "20270101")
    assert axis_of(tmp_path, names, night(1, "cu128")).searched[-1] == night(2, "cu128")


def test_builds_that_have_no_order_are_refused(tmp_path):
    with pytest.raises(UsageError, match="dated version"):
        axis_of(tmp_path, [f"2.17.0a0+git{sha}-py3-none-any" for sha in ("abc1234", "123abcd")])


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--wheels=nowhere"], "neither a folder"),
        (["--wheels=."], "no wheel of torch"),
        (["--wheels=.", "--torch=2.8.0"], "choose one"),
    ],
)
def test_what_cannot_be_searched_is_named(project, words, said):
    project.call("bisect", project.write("def step(): pass"), *words, status=2)
    assert said in project.said
