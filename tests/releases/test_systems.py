"""What a release asks of the system."""

import platform

import pytest
from packaging.tags import mac_platforms
from sweep.tiny_project import install

from torchleak.environments.pythons import choose_python
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.releases import table
from torchleak.releases.spec import parse_spec
from torchleak.support.errors import Unavailable
from torchleak.targets.load import load_target


@pytest.fixture
def on_macos(monkeypatch):
    monkeypatch.setattr(table, "this_platform", lambda: "macos-arm64")
    return lambda version: monkeypatch.setattr(platform, "mac_ver", lambda: (version, (), ""))


def test_latest_is_the_newest_whose_wheel_installs_on_this_macos(on_macos):
    on_macos("13.6.1")
    assert parse_spec("latest") == parse_spec("all")[-1:] == ["2.11.0"]
    with pytest.raises(Unavailable, match=r"needs macOS 14\.0 .* has 13\.6\.1.* is 2\.11\.0"):
        choose_python("2.12.0")


@pytest.mark.parametrize("version", ["14", "14.0", "26.1", "10.16"])
def test_a_later_macos_takes_every_wheel(on_macos, version):
    on_macos(version)
    assert table.newest() == table.all_releases()[-1].version


@pytest.mark.parametrize("processor", ["arm64", "x86_64"])
def test_every_mac_wheel_that_is_offered_has_a_tag_that_installs(processor):
    systems = {each.oldest_systems.get(f"macos-{processor}") for each in table.all_releases()}
    tags = {f"macosx_{each.replace('.', '_')}_{processor}" for each in systems if each}
    assert tags and tags <= set(mac_platforms((26, 1), processor))


def test_an_old_glibc_takes_the_wheels_from_before_manylinux_2_28(monkeypatch):
    monkeypatch.setattr(table, "this_platform", lambda: "linux-x86_64")
    monkeypatch.setattr("os.confstr", lambda name: "glibc 2.17")
    assert table.newest() == "2.6.0"


def test_an_old_release_is_granted_its_executable_stack(project, monkeypatch):
    install("1.12.1")
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.perturb=0")
    source = "import os\nprint(os.environ['GLIBC_TUNABLES'])\ndef step(): pass"
    (project.folder / "tunables.py").write_text(source)
    for release, is_granted in [("1.12.1", True), ("2.8.0", False)]:
        with Measurer(release) as measurer:
            tunables = measurer.verdict(Request(load_target("tunables.py"))).output.text()
        assert ("glibc.rtld.execstack=2" in tunables) == is_granted
        assert "perturb=0" in tunables
