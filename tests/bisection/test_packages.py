"""`bisect --package`, on wheels that are built here and really installed."""

import shutil

import pytest
from packaging.specifiers import SpecifierSet

HEALTHY = "def work():\n    pass\n"
LEAKING = "kept = []\ndef work():\n    kept.append(bytearray(100_000))\n"
CASE = "import torch, gadget\ndef step():\n    gadget.work()\n"
TWELVE = "0.9 0.10 1 1.0.post1 1.1 1.2.0 1.2.1 1.10 2.0.0.1 2024.1 2024.2 1!0.1".split()  # noqa: SIM905
SEARCH = ("case.py", "--package=gadget", "--torch=2.8.0")


@pytest.fixture
def project(project):
    project.python = project.install("2.8.0")
    project.write(CASE)
    return project


def test_a_leak_in_one_of_twelve_versions_takes_six_measurements(project):
    for index, version in enumerate(TWELVE):
        project.publish("gadget", version, LEAKING if index >= 6 else HEALTHY)
    project.publish("gadget", "1!0.2rc1", HEALTHY)

    found = project.bisect(*SEARCH)

    assert (found["package"], found["torch"], found["searched"]) == ("gadget", "2.8.0", TWELVE)
    assert (found["introduced"], found["downgrade"], found["pin"]) == ("1.2.1", "1.2.0", "<1.2.1")
    assert project.said.count("Measuring gadget") == len(found["tested"]) <= 6
    assert [second["standing"] for second in found["confirmations"]] == ["confirmed"]
    assert "(stored)" not in project.said
    assert found["packages"] == {version: {"gadget": version} for version in found["tested"]}
    assert found["introduced_compare"] is found["introduced_date"] is None

    text = project.call("bisect", *SEARCH, "--steps=100")
    assert 'Pin: pip install "gadget<1.2.1"' in text
    assert project.said.count("(stored)") == len(found["tested"]) + 2


def test_other_packages_are_held_still_and_what_needs_another_torch_is_stepped_over(project):
    for version in ("1.0", "2.0", "3.0"):
        project.publish("helper", version)
    project.publish("gadget", "1.0", HEALTHY, ["helper<2"])
    project.publish("gadget", "2.0", HEALTHY, ["helper"])
    project.publish("gadget", "3.0", LEAKING, ["torch>=99"])
    project.publish("gadget", "4.0", LEAKING, ["helper<3"])

    found = project.bisect(*SEARCH, "--with=gadget==1.0", "--good=v1", "--bad=4.0.0")

    helpers = {version: others.get("helper") for version, others in found["packages"].items()}
    assert helpers == {"1.0": "1.0", "2.0": "2.0", "3.0": None, "4.0": "2.0"}
    assert found["moved"] == {"1.0": {"helper": {"from": "2.0", "to": "1.0"}}}
    assert "helper had to move from 2.0 to 1.0 for 1.0." in found["notes"]
    assert (list(found["skipped"]), found["introduced_among"]) == (["3.0"], ["3.0", "4.0"])
    assert list(SpecifierSet(found["pin"]).filter(helpers)) == ["1.0", "2.0"]


@pytest.mark.long
def test_a_leak_that_came_with_a_dependency_is_not_blamed_on_the_package(project):
    project.publish("helper", "1.0", HEALTHY)
    project.publish("helper", "2.0", LEAKING)
    project.publish("gadget", "1.0", "from helper import work", ["helper"])
    project.publish("gadget", "2.0", "from helper import work", ["helper>=2"])
    site = next(project.python.parents[1].glob("lib/*/site-packages"))
    shutil.unpack_archive(project.wheels / "helper-1.0-py3-none-any.whl", site, "zip")

    def files():
        return {p for p in project.python.parents[1].rglob("*") if "__pycache__" not in p.parts}

    before = files()
    found = project.bisect("case.py", "--package=Gadget", "--python", project.python)

    assert found["tested"] == {"1.0": "clean", "2.0": "leak"}
    assert (found["outcome"], found["introduced"]) == ("disputed", None)
    assert (found["pin"], found["upgrade"], found["downgrade"]) == (None, None, None)
    assert found["moved"] == {"2.0": {"helper": {"from": "1.0", "to": "2.0"}}}
    assert files() == before


@pytest.mark.long
def test_a_copy_beside_the_program_is_named(project):
    project.publish("gadget", "1.0", LEAKING)
    project.write(HEALTHY, "gadget.py")
    project.bisect(*SEARCH)
    assert "gadget.py may be imported in place of" in project.said


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--package=absent", "--torch=2.8.0"], "no release of absent"),
        ([*SEARCH[1:], "--good=1.5"], "Nearest: 1.0 and 2.0"),
        ([*SEARCH[1:], "--good=1", "--bad=1.0"], "both name 1.0"),
        (["--package=gadget>5", "--torch=2.8.0"], "they go from 1.0 to 2.0"),
        (["--package=--index-url=x"], "is not a name"),
        (["--package=torchvision", "--torch=2.8.0"], "--with torchvision"),
        (["--python=python3"], "--package NAME"),
        (["--good=4.57.6"], "--package NAME"),
        (["--good=0.34.2"], "--package NAME"),
    ],
)
def test_usage_errors(project, options, complaint):
    project.publish("gadget", "1.0")
    project.publish("gadget", "2.0")
    assert project.call("bisect", "case.py", *options, status=2) == ""
    assert complaint in project.said and project.said.count("\n") == 1
