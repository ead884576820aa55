import errno
import os
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import psutil
import pytest
from site_world import keep_series

from torchleak.site import charts
from torchleak.site.folder import replacing
from torchleak.site.names import slug
from torchleak.support.errors import UsageError
from torchleak.support.server import open_server


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def replace_site(text):
    with replacing(Path("html")) as draft:
        (draft / "index.html").write_text(text)


def test_with_no_results_the_site_says_how_to_get_some(torchleak):
    assert torchleak("publish")[0] == 0
    front = Path("html/index.html").read_text()
    assert "torchleak run" in front
    assert "asv/" not in front


def test_a_scenarios_own_words_have_no_home_folder(torchleak, shipped):
    scenario = shipped / "repro" / "drip.py"
    scenario.write_text(scenario.read_text().replace("holds it", "holds /home/annabel/data"))
    keep_series({"2.5.1": 900}, machine="reference", folder=shipped)
    assert torchleak("publish")[0] == 0
    assert "A list holds &lt;home&gt;/data" in Path("html/scenarios/drip.html").read_text()
    assert [path for path, content in contents("html").items() if b"annabel" in content] == []


def test_a_note_in_the_footer_has_no_home_folder(torchleak, shipped, monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    keep_series({"2.5.1": 900}, machine="reference", folder=shipped)
    Path("results").mkdir()
    Path("results/thesis.txt").write_text("mine")
    assert torchleak("publish")[0] == 0
    front = Path("html/index.html").read_text()
    assert "was not written by torchleak" in front and os.getcwd() not in front


def test_damaged_files_are_named_and_the_rest_is_published(torchleak, shipped):
    keep_series({"2.5.1": 900, "2.6.0": "clean"})
    with open("results/lab/2.6.0.jsonl", "a") as cut_short:
        cut_short.write('{"kind": "verd')
    Path("results/lab/notes.jsonl").write_text('{"shopping": []}\n')
    Path("results/lab/machine.json").write_text("{")
    keep_series({"2.5.1": 900}, machine="reference", folder=shipped)
    (shipped / "results/reference/2.6.0.jsonl").write_bytes(b"\xff\x00")
    before = contents(shipped), contents("results")

    code, _, err = torchleak("publish")
    assert code == 0
    for name in ("lab/2.6.0.jsonl", "reference/2.6.0.jsonl"):
        assert err.count(name) == 1
    assert (contents(shipped), contents("results")) == before
    assert "fixed in 2.6.0" in Path("html/machines/lab/index.html").read_text()
    assert "fixed in 2.6.0" not in Path("html/index.html").read_text()


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_the_old_site_survives_a_failed_publish(torchleak, monkeypatch, failure):
    replace_site("old")
    before = contents("html")
    keep_series({"2.5.1": 900})

    def fail(chart):
        raise failure

    monkeypatch.setattr(charts, "to_svg", fail)
    code, _, err = torchleak("publish")
    assert code != 0
    assert "Traceback" not in err
    assert contents("html") == before
    assert sorted(os.listdir()) == ["html", "results"]


def test_a_publish_cut_short_while_moving_in_is_mended_by_the_next(monkeypatch):
    def publish(text, *names):
        with replacing(Path("html")) as draft:
            for name in names:
                (draft / name).write_text(text)

    def move_until_the_front_page(source, target):
        if target.name == "index.html":
            raise KeyboardInterrupt
        source.replace(target)

    publish("old", "index.html", "site.css", "old.css")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "move", move_until_the_front_page)
        publish("half", "index.html", "site.css", "half.css")
    publish("new", "index.html", "site.css")
    assert {p.name: p.read_text() for p in Path("html").glob("[!.]*")} == {
        "index.html": "new",
        "site.css": "new",
    }


@pytest.mark.parametrize("name", ["index.html", "new/page.html", "new"])
def test_a_users_file_in_the_way_of_a_page_stops_the_publish(name):
    replace_site("old")
    Path("html", name).parent.mkdir(exist_ok=True)
    Path("html", name).write_text("mine")
    before = contents("html")
    with pytest.raises(UsageError, match="--html"), replacing(Path("html")) as draft:
        (draft / "new").mkdir()
        for page in ("index.html", "new/page.html"):
            (draft / page).write_text("new")
    assert contents("html") == before


def test_publishes_at_once_take_turns():
    def publish(name):
        with replacing(Path("html")) as draft:
            (draft / "scenarios").mkdir()
            for page in range(50):
                (draft / "scenarios" / f"{page}.html").write_text(name)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(publish, "abcdefgh"))
    pages = list(contents("html/scenarios").values())
    assert (len(pages), len(set(pages))) == (50, 1)


@pytest.mark.parametrize("command", [["publish"], ["preview", "--port", "0"]])
def test_someone_elses_html_folder_is_left_alone(torchleak, command):
    Path("html").mkdir()
    Path("html/index.html").write_text("my thesis")
    code, _, err = torchleak(*command)
    assert code == 2
    assert "not written by torchleak" in err
    assert contents(".") == {Path("html/index.html"): b"my thesis"}


def test_what_the_user_added_to_the_site_is_kept_and_a_link_stays_a_link():
    Path("pages/.git").mkdir(parents=True)
    Path("html").symlink_to("pages")
    replace_site("old")
    Path("html/CNAME").write_text("example.org")
    replace_site("new")
    assert Path("html").is_symlink()
    assert Path("pages/.git").is_dir()
    assert Path("pages/CNAME").read_text() == "example.org"
    assert Path("pages/index.html").read_text() == "new"


def test_file_names_are_plain_and_distinct():
    names = ["a b", "a_b", "a-b", "A-b", "../a-b", "a/b", "", ".", "\udcff", "x" * 300]
    slugs = [slug(name) for name in names]
    assert len({name.lower() for name in slugs}) == len(names)
    assert all(name.replace("-", "").replace("_", "").isalnum() for name in slugs)
    assert max(map(len, slugs)) <= 64


def test_preview_listens_on_loopback_and_serves_only_the_site():
    replace_site("old")
    Path("private.txt").write_text("private")
    with open_server(Path("html").absolute(), 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def get(path):
            connection = HTTPConnection("127.0.0.1", server.server_port)
            connection.request("GET", path)
            with connection.getresponse() as response:
                return response.status, response.read()

        own = psutil.Process().net_connections()
        assert [c.laddr.ip for c in own if c.laddr.port == server.server_port] == ["127.0.0.1"]
        assert get("/") == (200, b"old")
        assert get("/../private.txt")[0] == get("/%00")[0] == 404
        replace_site("new")
        assert get("/") == (200, b"new")
        server.shutdown()


def test_preview_names_a_port_that_is_taken(torchleak):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, err = torchleak("preview", "--port", str(taken.getsockname()[1]))
    assert code == 2
    assert "--port" in err
