"""A results folder of version 0.1.0 opens whole, and is taken as torchleak's own.

That version's `merge` wrote format_1/, from the committed records of four scenarios and of the
import on cpu, under the machine name `released`. Never write it again with later code.
"""

import json
import re
import shutil
import signal
from http.client import HTTPConnection

import pytest
from released.outside import CHECKOUT, FORMAT_1, assert_keys, records_in

RECORDS = records_in(FORMAT_1)
SERIES = "scenario variant role device device_role injected"
VERDICT = "torch python verdict bytes_per_step counter stranded_bytes reason"
BEGAN = ("compile_aliased_args_guard", "aliased_then_distinct")
PERSIST = {
    ("backward_create_graph", "create_graph"),
    ("requires_grad_alias", "lost_handle"),
    ("requires_grad_alias", "lost_handle_host"),
}


@pytest.fixture
def results(user):
    return shutil.copytree(FORMAT_1, user.folder / "results")


def names(entries):
    return {(entry["scenario"], entry["variant"]) for entry in entries}


def figures(file):
    """Takes out each row's values, parameters, workload and date. Its noise is derived afresh."""
    rows = file.pop("results", {}).items()
    return {name: (*row[:2], row[2].partition(".")[0], row[3]) for name, row in rows}


def assert_whole(results):
    """Every record is there, and asv's files, which may be derived again, hold the same figures."""
    stored = records_in(results / "released")
    assert [record for record in RECORDS if record not in stored] == []
    assert not list(results.rglob("*.damaged"))
    for name in ("machine.json", "v2.3.1-wheels.json", "v2.4.0-wheels.json"):
        # NaN as text, so that it equals itself.
        then, now = (
            json.loads((root / "released" / name).read_text(), parse_constant=str)
            for root in (FORMAT_1, results)
        )
        assert figures(now).items() >= figures(then).items()
        assert now.items() >= then.items()


def test_list(user, results):
    answer = user.json("list", "--torch=2.4.0", "--machine=released")
    pinned = {
        "": "torch machines",
        "machines.*": "machine yours faults without_verdict",
        "machines.*.faults.*": f"{SERIES} {VERDICT} nearest_without workarounds control_has_it",
        "machines.*.faults.*.nearest_without.*": VERDICT,
        "machines.*.faults.*.workarounds.*": VERDICT,
        "machines.*.without_verdict.*": f"{SERIES} why",
    }
    assert_keys(answer, pinned)
    (machine,) = answer["machines"]
    assert names(machine["faults"]) == {BEGAN, *PERSIST}
    (began,) = (fault for fault in machine["faults"] if fault["scenario"] == BEGAN[0])
    assert (began["verdict"], began["bytes_per_step"], began["counter"]) == ("leak", 65973, "heap")
    assert_whole(results)


@pytest.mark.parametrize(
    ("before", "after", "kind", "new_leak", "status"),
    [("2.3.1", "2.4.0", "began", True, 1), ("2.4.0", "2.3.1", "ceased", False, 0)],
)
def test_compare(user, results, before, after, kind, new_leak, status):
    answer = user.json("compare", before, after, "--machine=released", status=status)
    pinned = {
        "machines.*": """machine yours compared began worsened ceased eased persists not_compared
            devices_not_compared""",
    }
    for listed in (kind, "persists", "not_compared"):
        pinned[f"machines.*.{listed}.*"] = f"{SERIES} before after"
        pinned[f"machines.*.{listed}.*.before"] = pinned[f"machines.*.{listed}.*.after"] = VERDICT
    assert_keys(answer, pinned)
    assert (answer["before"], answer["after"], answer["new_leak"]) == (before, after, new_leak)
    (machine,) = answer["machines"]
    assert (names(machine[kind]), names(machine["persists"])) == ({BEGAN}, PERSIST)
    assert machine["compared"] == 9
    assert_whole(results)


@pytest.mark.parametrize("line", ["list --torch=2.8.0", "compare 2.7.0 2.8.0"])
def test_a_release_without_records_exits_125(user, results, line):
    assert user.call(*line.split(), "--machine=released", status=125) == ""


def test_merge_from_it(user):
    source = shutil.copytree(FORMAT_1, user.folder / "shard")
    answer = user.json("merge", "shard", "--into=joined")
    assert answer["added"] == len(RECORDS)
    assert user.folder / answer["results"] == user.folder / "joined"
    assert_whole(user.folder / "joined")
    assert_whole(source)


def test_merge_into_it(user, results):
    shutil.copytree(FORMAT_1, user.folder / "shard")
    records = results / "released" / "2.4.0.jsonl"
    records.write_bytes(records.read_bytes().partition(b"\n")[2])
    assert user.json("merge", "shard")["added"] == 1
    assert_whole(results)


def test_run_adds_to_it(user, results):
    user.install("2.4.0")
    options = ("--torch=2.4.0", "--scenario=maxpool2d", "--device=cpu", "--machine=released")
    user.call("run", *options, "--verdicts-only", "--no-publish")
    assert ("maxpool2d", "pooling") in names(records_in(results / "released"))
    derived = json.loads((results / "released" / "v2.4.0-wheels.json").read_text())
    assert "maxpool2d.track_leaked_bytes_per_step" in derived["results"]
    assert_whole(results)


def test_publish_and_preview(user, results):
    # As a clone with these scenarios alone, which spares drawing the whole shipped history.
    for folder in ("repro", "src/torchleak"):
        (user.folder / folder).mkdir(parents=True)
    for name in {record["scenario"] for record in RECORDS} - {"import_torch"}:
        shutil.copy(CHECKOUT / "repro" / f"{name}.py", user.folder / "repro")
    shutil.copy(CHECKOUT / "asv.conf.json", user.folder)
    shutil.copytree(CHECKOUT / "benchmarks", user.folder / "benchmarks")
    site = user.folder / "html"
    user.call("publish")
    assert_whole(results)

    def graph(benchmark):
        (path,) = site.glob(f"asv/graphs/**/machine-released/{benchmark}.json")
        return [value for _, value in json.loads(path.read_text())]

    assert graph(f"{BEGAN[0]}.track_leaked_bytes_per_step") == [[0, 0], [65973, 0]]
    assert graph("import_torch.time_import") == [1.328, 1.486]

    with user.start("preview", "--port=0") as server:
        try:
            port = next(
                m[1] for line in server.stdout if (m := re.search(r"http://\S+:(\d+)", line))
            )
            connection = HTTPConnection("127.0.0.1", int(port), timeout=120)
            connection.request("GET", f"/scenarios/{BEGAN[0]}.html")
            assert "64.4" in connection.getresponse().read().decode()
            connection.close()
            server.send_signal(signal.SIGINT)
            assert server.wait(timeout=120) == 0
        finally:
            server.kill()
