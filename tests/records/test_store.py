import resource
import socket
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from torchleak.records.machine import machine_name
from torchleak.records.model import Record, best
from torchleak.records.store import RecordStore

# Written by format 1. Every later release has to read it.
FORMAT_1_LINE = (
    '{"kind":"verdict","format":1,"method":1,"scenario":"s","variant":"v","size":"quick",'
    '"device":"cpu","torch":"2.8.0","workload":"abc","date":"2026-01-01T00:00:00.000Z",'
    '"verdict":"leak","steps":70,"bytes_per_step":4096,"counter":"heap","curve":[[1,0],[70,282624]]}'
)


def record(verdict="clean", date="2026-01-01", **fields):
    same = {"variant": None, "size": "quick", "device": "cpu", "workload": "abc"}
    fields = {"scenario": "s", "torch": "2.8.0", **same, **fields}
    return Record(format=1, method=1, date=date, verdict=verdict, **fields)


@pytest.fixture
def store(tmp_path):
    (tmp_path / "m").mkdir()
    return RecordStore(tmp_path)


def test_format_1_opens(store):
    (store.root / "m" / "2.8.0.jsonl").write_text(FORMAT_1_LINE + "\r\n")
    (entry,) = store.load("m")
    assert (entry.verdict, entry.bytes_per_step, entry.curve[-1]) == ("leak", 4096, (70, 282624))


def test_a_failure_never_hides_a_value_but_keeps_its_reason(store):
    store.append("m", [record("leak"), record("error", "2026-02-01", reason="it crashed")])
    entries = store.load("m")
    assert [r.verdict for r in best(entries, Record).values()] == ["leak"]
    assert entries[1].reason == "it crashed"
    assert [r.verdict for r in best([*entries, record(date="2026-03-01")], Record).values()] == [
        "clean"
    ]


@pytest.mark.parametrize("junk", [FORMAT_1_LINE[:90].encode(), b'{"other": "tool"}', b"\xff\x00"])
def test_damage_is_named_by_a_reader_and_set_aside_by_a_repair(store, junk, capsys):
    path = store.root / "m" / "2.8.0.jsonl"
    path.write_bytes(FORMAT_1_LINE.encode() + b"\n" + junk)
    store.append("m", [record()])
    assert [entry.verdict for entry in store.load("m")] == ["leak", "clean"]
    assert "2.8.0.jsonl" in capsys.readouterr().err
    assert not list(path.parent.glob("*.damaged"))
    store.repair("m")
    assert "set aside" in capsys.readouterr().err
    (aside,) = path.parent.glob("*.damaged")
    assert junk in aside.read_bytes()
    assert len(store.load("m")) == 2
    assert capsys.readouterr().err == ""


def test_a_newer_format_is_left_alone(store, capsys):
    path = store.root / "m" / "2.8.0.jsonl"
    text = FORMAT_1_LINE + '\n{"format":99,"kind":"other"}\n'
    path.write_text(text)
    assert len(store.load("m")) == 1
    assert "upgrade torchleak" in capsys.readouterr().err
    assert path.read_text() == text


def test_a_full_disk_leaves_no_half_line(store):
    store.append("m", [record()])
    size = (store.root / "m" / "2.8.0.jsonl").stat().st_size
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size + 40, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            store.append("m", [record("leak")])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (store.root / "m" / "2.8.0.jsonl").stat().st_size == size


def test_writers_at_once_lose_nothing(store):
    with ProcessPoolExecutor(3) as pool:
        list(pool.map(store.append, ["m"] * 60, [[record(scenario=f"s{n}")] for n in range(60)]))
    assert {entry.scenario for entry in store.load("m")} == {f"s{n}" for n in range(60)}


def test_a_version_never_becomes_a_path(store):
    store.append("m", [record(torch="../../escape")])
    assert store.releases("m") == ["unknown"]


def test_nothing_private_is_stored(store, monkeypatch):
    monkeypatch.setenv("SOME_SETTING", "hunter2-hunter2")
    monkeypatch.setattr(socket, "gethostname", lambda: "alices-laptop")
    reason = f"no {Path.home()}/a.pt or /srv/secret/b.pt on alices-laptop with hunter2-hunter2"
    store.append("m", [record("error", reason=reason)])
    assert store.load("m")[0].reason == "no <home>/a.pt or .../b.pt on <host> with <variable>"


def test_the_machines_name_is_stable_and_not_the_hosts(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHLEAK_MACHINE", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "one"))
    name = machine_name()
    assert name == machine_name()
    assert socket.gethostname() not in name.split("-")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other"))
    assert machine_name() != name
