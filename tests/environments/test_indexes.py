import socket
from pathlib import Path

import pytest

from torchleak.environments.cache import installed_versions, prefetch, use_environment
from torchleak.environments.indexes import index_settings
from torchleak.environments.versions import released_versions
from torchleak.support.errors import Unavailable


@pytest.fixture
def pip_conf(no_settings, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path))
    return tmp_path / "pip.conf"


def test_pips_settings_apply_without_the_folders_that_are_gone(pip_conf, tmp_path, monkeypatch):
    pip_conf.write_text(
        "[global]\nindex-url = file:///overruled\nfind-links = /gone\n"
        f"[install]\nextra_index_url =\n  file:///gone\n  {tmp_path.as_uri()}\n"
    )
    monkeypatch.setenv("PIP_INDEX_URL", "file:///chosen")
    _, variables = index_settings(tmp_path)
    assert variables["UV_INDEX_URL"] == "file:///chosen"
    assert variables["UV_EXTRA_INDEX_URL"] == tmp_path.as_uri()
    assert "UV_FIND_LINKS" not in variables


def test_a_broken_pip_conf_is_named(pip_conf, tmp_path):
    pip_conf.write_text("index-url = file:///no-section\n")
    with pytest.raises(Unavailable, match=r"pip's settings.*pip\.conf"):
        index_settings(tmp_path)


@pytest.mark.parametrize("place", ["variable", "file"])
def test_uvs_own_settings_win(place, pip_conf, tmp_path, monkeypatch):
    pip_conf.write_text("[global]\nindex-url = file:///pips\nno-index = true\n")
    if place == "variable":
        monkeypatch.setenv("UV_DEFAULT_INDEX", "file:///uvs")
    else:
        monkeypatch.delenv("UV_NO_CONFIG")
        Path("uv.toml").write_text('[[index]]\nurl = "file:///uvs"\ndefault = true\n')
    arguments, variables = index_settings(tmp_path)
    assert "--no-index" not in arguments
    assert "UV_INDEX_URL" not in variables


def test_the_users_pins_on_torch_do_not_apply(wheels, monkeypatch, tmp_path):
    monkeypatch.delenv("UV_NO_CONFIG")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    Path("pyproject.toml").write_text(
        '[project]\nname = "mine"\nversion = "1"\n'
        '[tool.uv]\noverride-dependencies = ["torch==2.1.2"]\n'
    )
    Path("pins.txt").write_text("torch==2.1.2")
    monkeypatch.setenv("UV_CONSTRAINT", "pins.txt")
    monkeypatch.setenv("PIP_CONSTRAINT", "pins.txt")
    prefetch("2.8.0")
    assert installed_versions() == {"2.8.0"}


def test_no_network_is_one_message_without_the_password(wheels, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.delenv("PIP_NO_INDEX")
        monkeypatch.setenv("PIP_INDEX_URL", f"http://me:secret@127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("UV_HTTP_RETRIES", "0")
        with pytest.raises(Unavailable, match="cannot be reached") as raised:  # noqa: SIM117
            with use_environment("2.6.0"):
                pass
        with pytest.raises(Unavailable, match="cannot be reached"):
            released_versions("absent", "3.11")
    assert "secret" not in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("place", ["pip.conf", "variable", "uv.toml"])
def test_versions_come_from_where_installs_do(place, pip_conf, tmp_path, monkeypatch):
    marks = {"1.0": "", "1.1": "data-yanked=''", "1.2": "data-requires-python='&gt;=3.10'"}
    marks |= {"1.3": "data-requires-python='&gt;=3.9.2'", "1.10+cpu": "", "2.0rc1": ""}
    page = tmp_path / "my index" / "gadget" / "index.html"
    page.parent.mkdir(parents=True)
    page.write_text(
        "".join(f"<a href='gadget-{v}-py3-none-any.whl' {mark}></a>" for v, mark in marks.items())
    )
    Path("links").mkdir()
    Path("links", "gadget-0.5.tar.gz").touch()
    index = page.parents[1].as_uri()
    pip_conf.write_text("[global]\nno-index = true\n")
    if place == "pip.conf":
        pip_conf.write_text(f"[global]\nindex-url = {index}\nfind-links = links\npre = true\n")
    elif place == "variable":
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"mine={index}")
        monkeypatch.setenv("UV_FIND_LINKS", "links")
    else:
        monkeypatch.delenv("UV_NO_CONFIG")
        monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
        Path("uv.toml").write_text(
            'find-links = ["links"]\n[[index]]\nurl = "my index"\ndefault = true\n'
        )
        monkeypatch.chdir("links")
    assert released_versions("gadget", "3.9") == ["0.5", "1.0", "1.3", "1.10"]
