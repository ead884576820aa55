"""Commands are run among a user's own files, which stay byte for byte and get no company."""

import json
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from sweep.tiny_project import install

from torchleak.cli.main import main
from torchleak.environments import store
from torchleak.measuring.output import Output
from torchleak.support import paths
from torchleak.support.errors import Unavailable
from torchleak.support.masking import Mask
from torchleak.support.server import SiteServer

LOSS = '{"step": 1, "loss": 0.5}\n{"step": 2, "lo'
THEIRS = {
    "results/run1/metrics.jsonl": LOSS,
    "results/run1/machine.json": '{"gpu": "A100"}',
    "results/run1/2.8.0.jsonl": LOSS,
    "results/here/1.jsonl": LOSS,
    "results/benchmarks.json": '{"resnet": 0.76}',
    "html/index.html": "my thesis",
    "html/asv/asv.js": "my own project's asv",
    ".html-build/draft/chapter.html": "a draft",
    "checkpoints/last.pt": "weights",
    "torchleak.png": "a logo",
    "torchleak-explain.html": "notes",
}
RUN = "run --torch 2.8.0,2.9.0 --device cpu --scenario registry --verdicts-only"


def plant(files, folder="."):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def snapshot(*names):
    """Folders and hidden files too, and the inode, which tells a file that was written again."""
    found = (path for name in names for path in (Path(name), *Path(name).rglob("*")))
    return {p: (p.lstat().st_ino, p.is_file() and p.read_bytes()) for p in found}


@pytest.fixture
def torchleak(project, tmp_path, monkeypatch, capsys):
    """Runs commands in a project beside the installed torchleak, which ships two releases."""
    project.store("2.8.0", machine="shipped")
    project.store("2.9.0", 100, machine="shipped")
    monkeypatch.setattr(paths, "shipped_dir", lambda: project.folder)
    monkeypatch.setattr(SiteServer, "serve_forever", lambda _: signal.raise_signal(signal.SIGINT))
    for name in ("theirs", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "theirs")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))

    def run(command, status=0):
        capsys.readouterr()
        code, (out, err) = main(command.split()), capsys.readouterr()
        assert code == status and "Traceback" not in err, out + err
        assert not os.listdir(tmp_path / "temporary")
        return out, err

    return run


def test_every_command_leaves_a_users_files_and_folders_as_they_are(torchleak, project):
    plant(THEIRS)
    before = snapshot(".")
    for command, status in [
        ("list", 0),
        ("list --torch 2.9.0", 0),
        ("compare 2.8.0 2.9.0", 1),
        ("envs", 0),
        ("envs --trim", 0),
        ("check registry --torch 2.9.0", 1),
        ("explain registry --torch 2.8.0", 0),
        ("bisect registry --torch 2.8.0", 0),
        (RUN, 2),
        (f"{RUN} --no-publish", 2),
        (f"{RUN} --results mine", 2),
        (f"merge {project.results}", 2),
        ("merge results --into mine", 2),
        ("publish", 2),
        ("preview --port 0", 2),
    ]:
        torchleak(command, status)
        assert snapshot(".") == before, command

    torchleak("check registry --torch 2.9.0 --plot", 1)
    torchleak("explain registry --torch 2.8.0 --html")
    torchleak(f"{RUN} --results mine --html site")
    assert Path("site/machines/here/index.html").is_file()
    torchleak(f"merge {project.results} --results mine")
    torchleak("check moody --torch 2.8.0 --results mine")
    assert "moody" in Path("mine/here/2.8.0.jsonl").read_text()
    torchleak("list --torch 2.9.0 --machine here --results mine")
    torchleak("compare 2.8.0 2.9.0 --machine here --results mine", 1)
    torchleak("preview --port 0 --results mine --html other")
    assert Path("other/machines/here/index.html").is_file()
    torchleak("check registry --torch 2.9.0 --plot", 1)
    torchleak("explain registry --torch 2.8.0 --html")

    added = ["mine", "other", "site", "torchleak-2.png", "torchleak-explain-2.html"]
    assert snapshot(".") == before | snapshot(*added)


def test_a_verdict_is_kept_in_the_cache_and_reused_from_there(torchleak):
    plant(THEIRS)
    out, err = torchleak("check registry --torch 2.8.0")
    assert "clean" in out and str(paths.cache_dir() / "records") in err and "--results" in err
    assert json.loads(torchleak("bisect registry --torch 2.8.0 --json")[0])["reused"] == ["2.8.0"]


@pytest.mark.parametrize("command", ["list --torch 2.9.0", "publish --html site"])
def test_readers_say_once_that_they_use_the_shipped_results(torchleak, command):
    plant(THEIRS)
    assert torchleak(command)[1].count("shipped results") == 1


@pytest.mark.parametrize("name", ["results", "html"])
@pytest.mark.parametrize("kind", ["file", "link to nothing", "link to their folder"])
def test_run_refuses_before_measuring_and_names_the_option(torchleak, name, kind):
    plant({"data/metrics.jsonl": LOSS})
    if kind == "file":
        plant({name: "mine"})
    else:
        Path(name).symlink_to("absent" if kind == "link to nothing" else "data")
    before = snapshot(".")
    _, err = torchleak(RUN, 2)
    assert f"--{name} FOLDER" in err and " to take on " not in err
    assert snapshot(".") == before


def test_empty_folders_are_taken_even_through_a_link(torchleak):
    plant({"disk/.gitkeep": ""})
    Path("results").symlink_to("disk")
    Path("html").mkdir()
    torchleak(RUN)
    assert Path("disk/here/2.9.0.jsonl").is_file() and Path("html/index.html").is_file()


def test_what_a_user_adds_to_our_folders_stays(torchleak, project):
    shutil.copytree(project.results / "shipped", "results/here")
    torchleak("publish")
    added = {name: text for name, text in THEIRS.items() if "run1" in name or "here" in name}
    added |= {f"results/here/{name}.json": "{}" for name in ("notes", "machine", "v2.8.0-wheels")}
    added |= {f"html/{folder}/mine.json": "{}" for folder in ("plots", "scenarios", "asv/graphs")}
    plant(added)
    with open("results/here/2.9.0.jsonl", "a") as records:
        records.write('{"kind":"verd')
    before, everything = snapshot(*added), snapshot(".")

    assert "2.9.0.jsonl" in torchleak("list --torch 2.9.0 --machine here")[1]
    assert snapshot(".") == everything
    torchleak(RUN)
    torchleak(f"merge {project.results}")
    torchleak(f"{RUN} --machine run1", 2)
    assert snapshot(*added) == before
    assert len(os.listdir("results/run1")) == 3
    assert "2.9.0.jsonl" not in torchleak("list --torch 2.9.0 --machine here")[1]


def test_a_cache_among_a_users_own_folders(torchleak, monkeypatch):
    names = ["records/run1/2.8.0.jsonl", "uv-cache/wheel", "uv-cache.discarded/wheel"]
    names += ["envs/2.7.1-full/bin/python", "envs/work/torchleak.json"]
    names += [f"logs/20200101-0000{second:02}-1.log" for second in range(30)]
    plant(dict.fromkeys(names, "{}"))
    before = snapshot(*names)
    monkeypatch.setenv("TORCHLEAK_CACHE", os.getcwd())
    install("2.8.0")
    with pytest.raises(Unavailable, match="TORCHLEAK_CACHE"):
        install("2.7.1")
    with store.using_downloads() as downloads:
        plant({"wheel": "ours"}, downloads)
    plant({f"logs/torchleak-20200101-0000{second:02}-1.log": "" for second in range(30)})
    (output := Output()).add(b"hello")
    assert output.save(Mask()).read_text() == "hello"
    torchleak("check registry --torch 2.8.0 --steps 100")
    assert "2.8.0-full" in torchleak("envs --prune")[0]
    assert snapshot(*names) == before
    assert len(os.listdir("logs")) == 30 + 20 and not downloads.exists()
    assert Path("records/here/2.8.0.jsonl").is_file()
