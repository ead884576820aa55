import json
import subprocess
import sys

import pytest
from site_world import DRIP, HEAVY, MODEL, in_turns, keep, keep_series, record


def test_list_names_variants_devices_and_controls(torchleak):
    code, out, _ = torchleak("list")
    assert code == 0
    assert "kept, dropped (control), cleared (workaround)" in out
    assert "cpu (control), mps" in out
    drip, metal = json.loads(torchleak("list", "--json")[1])["scenarios"]
    assert drip["devices"] == {"cpu": "home", "cuda": "home", "nullcuda": "home"}
    assert metal["default_variant"] is None


def test_list_answers_from_the_shipped_results_and_writes_nothing(torchleak, shipped, tmp_path):
    keep_series({"2.5.1": 900, "2.6.0": "clean"}, folder=shipped)
    keep_series({"2.5.1": 800}, folder=shipped, variant="cleared")
    keep_series({"2.5.1": 512}, folder=shipped, device="nullcuda")
    keep_series({"2.5.1": "unsupported"}, folder=shipped, scenario="metal")
    code, out, _ = torchleak("list", "--torch", "2.5")
    assert code == 0
    assert "drip [kept]: leak 900 B/step" in out
    assert "nearest release without it: 2.6.0" in out
    assert "cleared (does not help here: leak 800 B/step)" in out
    assert "On nullcuda (a stand-in" in out
    assert "Unsupported, so not known to be clean: metal on cpu" in out
    assert "not measured: metal on mps (fixed in 2.2.0) https://example.org/metal" in out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("control", "shared"), [(880, True), (40, False), ("error", False)])
def test_a_leak_that_the_control_shares_is_not_put_down_to_the_mechanism(
    torchleak, control, shared
):
    keep_series({"2.5.1": 900})
    keep_series({"2.5.1": control}, variant="dropped")
    assert ("control has it too" in torchleak("list", "--torch", "2.5.1")[1]) == shared
    [machine] = json.loads(torchleak("list", "--torch", "2.5.1", "--json")[1])["machines"]
    assert machine["faults"][0]["control_has_it"] == shared


def test_list_puts_a_control_and_a_workaround_only_beside_their_own_case(torchleak, shipped):
    (shipped / "repro" / "heavy.py").write_text(HEAVY)
    for variant in ("copying", "sorting", "viewing"):
        keep(record("2.5.1", 900, "heavy", variant=variant))
    [machine] = json.loads(torchleak("list", "--torch", "2.5.1", "--json")[1])["machines"]
    beside = {
        f["variant"]: (list(f["workarounds"]), f["control_has_it"]) for f in machine["faults"]
    }
    assert (beside["copying"], beside["sorting"]) == ((["in_place"], True), ([], False))
    out = " ".join(torchleak("list")[1].split())
    assert "in_place (workaround for copying) warning: in_place: It overwrites." in out


@pytest.mark.parametrize(
    ("release", "standing"), [("2.1.2", "undated"), ("2.2.0", "other_releases")]
)
def test_list_says_whether_a_claim_is_about_the_release(torchleak, release, standing):
    keep_series({release: "clean"})
    [machine] = json.loads(torchleak("list", "--torch", release, "--json")[1])["machines"]
    assert [(c["scenario"], c["standing"]) for c in machine["claims"]] == [("metal", standing)]


def test_list_keeps_each_machines_answer_apart(torchleak, shipped):
    keep_series({"2.5.1": 900}, folder=shipped)
    keep_series({"2.5.1": "clean"}, machine="laptop")
    answer = json.loads(torchleak("list", "--torch", "2.5.1+cu124", "--json")[1])
    summary = [(m["machine"], m["yours"], len(m["faults"])) for m in answer["machines"]]
    assert summary == [("lab", False, 1), ("laptop", True, 0)]
    assert "leak 900" not in torchleak("list", "--torch", "2.5.1", "--machine", "laptop")[1]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["list", "--torch", "2.6.0"], 125, "torchleak run --torch 2.6.0"),
        (["list", "--torch", "2.7.0"], 125, "no verdicts"),
        (["list", "--torch", "2.9.0rc1+cpu"], 2, "`torchleak run --torch WHEEL` measures"),
        (["compare", "2.5.1", "./nowhere"], 2, "torchleak: './nowhere' is not an interpreter"),
        (["compare", "2.5.1", "https://me:hunter2@example.org/torch.whl"], 2, "<masked>@ex"),
        (["list", "--torch", "soon"], 2, "not a torch release"),
        (["list", "--torch", "2.5.1", "--machine", "other"], 2, "there are: lab"),
        (["compare", "2.5.1", "2.6.0"], 125, "torchleak run --torch 2.5.1,2.6.0"),
    ],
)
def test_what_is_unknown_is_refused(torchleak, arguments, code, message):
    keep_series({"2.5.1": 900, "2.7.0": "unsupported"})
    result = torchleak(*arguments)
    assert result[:2] == (code, "")
    assert message in result[2]


def test_list_and_compare_import_nothing_slow(shipped):
    keep_series({"2.5.1": 900}, folder=shipped)
    program = (
        "import sys; from torchleak.cli.main import main\n"
        "assert main(['list', '--torch', '2.5.1']) == main(['compare', '2.5.1', '2.5.1']) == 0\n"
        "assert not {'asv', 'matplotlib', 'numpy', 'jinja2', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=shipped, check=True)


@pytest.mark.parametrize(
    ("before", "after", "code", "kind"),
    [
        ("clean", 900, 1, "began"),
        ("bounded", "cycle", 1, "began"),
        (64, 90_000, 1, "worsened"),
        ("cycle", 900, 1, "worsened"),
        (900, "clean", 0, "ceased"),
        (90_000, 64, 0, "eased"),
        (900, 1200, 0, "persists"),
        (900, "unsupported", 0, "not_compared"),
        ("unsupported", 900, 0, "not_compared"),
        ("clean", "error", 125, "not_compared"),
        ("clean", None, 125, "not_compared"),
        (None, 900, 125, "not_compared"),
    ],
)
def test_compare(torchleak, before, after, code, kind):
    keep_series({"2.5.1": "clean", "2.6.0": "clean"}, scenario="metal")
    keep(*(record(r, outcome) for r, outcome in (("2.5.1", before), ("2.6.0", after)) if outcome))
    status, out, _ = torchleak("compare", "2.5.1", "2.6.0", "--json")
    answer = json.loads(out)
    assert (status, answer["new_leak"]) == (code, {0: False, 1: True, 125: None}[code])
    assert answer["machines"][0][kind][0]["variant"] == "kept"
    status, out, _ = torchleak("compare", "2.5.1", "2.6.0")
    assert status == code
    assert ("drip [kept] on cpu" in out) == (kind != "persists")


def test_compare_counts_a_control_that_begins_to_leak(torchleak):
    keep_series({"2.5.1": "clean", "2.6.0": 900}, variant="dropped")
    code, out, _ = torchleak("compare", "2.5.1", "2.6.0")
    assert code == 1
    assert "clean -> leak 900 B/step; a control" in out


def test_compare_never_crosses_machines(torchleak):
    keep_series({"2.5.1": "clean"}, machine="one")
    keep_series({"2.6.0": 900}, machine="other")
    assert torchleak("compare", "2.5.1", "2.6.0")[0] == 125


def test_compare_with_nothing_conclusive_is_not_a_pass(torchleak):
    keep_series({"2.5.1": "clean", "2.6.0": "unsupported"})
    assert torchleak("compare", "2.5.1", "2.6.0")[0] == 125


def test_a_fixed_fault_is_not_present_for_the_sake_of_a_leak_that_its_control_has(torchleak):
    keep_series({"2.3.0": 260_000, "2.3.1": 339, "2.5.1": 339})
    keep_series({"2.3.0": 338, "2.3.1": 338, "2.5.1": 338}, variant="dropped")
    before, after = (
        " ".join(torchleak("list", "--torch", r)[1].split()) for r in ("2.3.0", "2.5.1")
    )
    assert "Faults in 1 of 1 case." in before and "Every step keeps a tensor" in before
    assert "Faults in 0 of 1 case." in after and "Every step keeps a tensor" not in after
    assert "the reported fault was fixed in 2.3.1" in after
    [machine] = json.loads(torchleak("list", "--torch", "2.5.1", "--json")[1])["machines"]
    assert [fault["reported"] for fault in machine["faults"]] == [False, False]
    assert "on 2.3.1 its control has it" in " ".join(
        torchleak("compare", "2.3.0", "2.3.1")[1].split()
    )


@pytest.mark.parametrize(
    ("old", "new", "count", "why"),
    [
        (
            '"role": "case"',
            '"role": "case", "injected": True',
            "0 of 0",
            "injected by the scenario",
        ),
        ('"device": "cpu"', '"device": "cpu", "removed": "2.6.0"', "0 of 1", "removed"),
    ],
)
def test_a_leak_that_no_user_of_the_release_meets_is_not_counted(
    torchleak, shipped, old, new, count, why
):
    (shipped / "repro" / "drip.py").write_text(DRIP.replace(old, new))
    keep_series({"2.5.1": 900, "2.6.0": 900})
    listed = " ".join(torchleak("list", "--torch", "2.6.0")[1].split())
    assert f"Faults in {count} case" in listed and why in listed.partition("Not counted")[2]
    assert why in torchleak("compare", "2.5.1", "2.6.0")[1].partition(" 0 leaking in both.")[2]


def test_list_gives_a_models_figures_and_counts_it_as_no_case(torchleak, shipped):
    (shipped / "repro" / "model_net.py").write_text(MODEL)
    keep_series({"2.6.0": 900})
    keep(in_turns("2.5.1", 0.1, scenario="model_net"), in_turns("2.6.0", 0.3, scenario="model_net"))
    listed = " ".join(torchleak("list", "--torch", "2.6.0")[1].split())
    assert "Faults in 1 of 1 case." in listed
    assert "time on cpu 300 ms ±2% (3.0 times that of 2.5.1), peak on cpu 50 MiB Not" in listed
    assert "2 scenarios, and 1 everyday model" in torchleak("list")[1]


def test_compare_tells_models_that_did_not_change_from_those_not_timed(torchleak, shipped):
    (shipped / "repro" / "model_net.py").write_text(MODEL)
    keep_series(dict.fromkeys(("2.5.0", "2.5.1", "2.6.0"), "clean"))
    keep(in_turns("2.5.1", 0.1, scenario="model_net"), in_turns("2.6.0", 0.3, scenario="model_net"))
    status, out, _ = torchleak("compare", "2.5.1", "2.6.0")
    assert status == 0 and "Those of everyday models: 2, of which 1 got worse and 0 better." in out
    assert "models were not timed on both" in torchleak("compare", "2.5.0", "2.6.0")[1]


def test_models_alone_make_a_history(torchleak, shipped):
    (shipped / "repro" / "model_net.py").write_text(MODEL)
    keep(in_turns("2.5.1", 0.1, scenario="model_net"), in_turns("2.6.0", 0.3, scenario="model_net"))
    status, out, _ = torchleak("compare", "2.5.1", "2.6.0", "--fail-on", "time")
    assert status == 1 and "Those of everyday models: 2, of which 1 got worse" in out
