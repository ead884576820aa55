"""Every file in repro/ keeps to the form that CONTRIBUTING.md describes."""

import ast
import re
import sys

import pytest
from packaging.version import Version

from torchleak.history.machine import Claim
from torchleak.targets.catalogue import catalogue

SCENARIOS = {scenario.name: scenario for scenario in catalogue()}
REPORTED_DEFAULTS = {
    "maxpool2d": "pooling",
    "copy_cast": "round_trip",
    "conv_softmax": "native_softmax",
    "requires_grad_alias": "lost_handle",
    "jit_freeze": "trace_attribute",
}


@pytest.fixture(params=SCENARIOS)
def scenario(request):
    return SCENARIOS[request.param]


@pytest.fixture(params=[name for name in SCENARIOS if not name.startswith("model_")])
def reported(request):
    return SCENARIOS[request.param]


@pytest.mark.parametrize("name", [name for name in SCENARIOS if name.startswith("model_")])
def test_a_model_claims_no_fault_and_has_its_real_size_on_a_gpu(name):
    model = SCENARIOS[name]
    assert {(v.role, v.figure) for v in model.variants.values()} == {("model", "leak")}
    assert all(variant.about for variant in model.variants.values())
    assert not model.upstream and model.is_timed_by_default
    if model.role_on("nullcuda"):
        assert model.has_timings_on("nullcuda") and model.timed_size("nullcuda") == "report"


def test_the_five_reported_scenarios_are_the_timed_ones():
    timed = {name: found.default_variant for name, found in SCENARIOS.items() if found.timed}
    assert timed == REPORTED_DEFAULTS


def test_conv_softmax_defaults_to_the_size_at_which_it_fragments():
    assert SCENARIOS["conv_softmax"].default_size("nullcuda") == "report"
    assert SCENARIOS["conv_softmax"].default_size("cpu") == "quick"


def test_maxpool2d_has_the_reports_size_where_it_leaks():
    sizes = [SCENARIOS["maxpool2d"].default_size(device) for device in ("mps", "cpu", "cuda")]
    assert sizes == ["report", "quick", "quick"]


def test_has_a_title_and_a_mechanism(scenario):
    title, _, mechanism = scenario.doc.partition("\n\n")
    assert title == scenario.title
    assert mechanism


def test_leads_with_its_case_and_has_a_control(reported):
    roles = [variant.role for variant in reported.variants.values()]
    assert roles[0] == "case"
    assert "control" in roles
    assert set(roles) <= {"case", "control", "workaround"}
    for name, variant in reported.variants.items():
        assert re.fullmatch(r"[a-z][a-z0-9_]*", name)
        assert variant.about
        assert all(reported.variants[case].role == "case" for case in variant.belongs_to)


def test_both_sizes_set_the_same_parameters(scenario):
    assert list(scenario.sizes) == ["quick", "report"]
    assert scenario.sizes["quick"].keys() == scenario.sizes["report"].keys()


def test_a_timing_size_sets_them_too_wherever_one_is_timed(scenario):
    declared = re.findall(r"^TIMING_SIZE = (\{[^}]*\})", scenario.source, re.MULTILINE)
    parameters = [ast.literal_eval(size).keys() for size in declared]
    has_real_size_only = scenario.is_model and not scenario.role_on("cpu")
    needs_one = scenario.is_timed_by_default and not has_real_size_only
    assert parameters == [scenario.sizes["quick"].keys()] * needs_one


def test_is_at_home_on_a_real_device(scenario):
    assert set(scenario.devices) <= {"cpu", "cuda", "mps"}
    assert "home" in scenario.devices.values()
    assert set(scenario.report_size_on) <= set(scenario.devices)


def test_says_what_upstream_claims(reported):
    upstream = reported.upstream
    optional = {"also", "symptoms", "seen", "needs", "capacity", "removed", "api"}
    assert set(upstream) - optional == {"url", "claim", "device", "introduced", "fixed"}
    assert upstream["claim"]
    assert upstream["device"] in ("cpu", "cuda", "mps")
    for link in filter(None, [upstream["url"], *upstream.get("also", [])]):
        assert link.startswith("https://")
    releases = [Version(upstream[end]) for end in ("introduced", "fixed") if upstream[end]]
    assert releases == sorted(set(releases))


def test_a_release_that_a_gpus_claim_names_is_not_left_in_doubt(scenario):
    claim = Claim(scenario)
    named = re.findall(r"\b[12]\.\d+\.\d+\b", scenario.upstream.get("claim", ""))
    assert not claim.is_about_a_gpu or "unknown" not in map(claim.covers, named)


def test_needs_only_torch_numpy_and_python_38(scenario):
    imported = set()
    for node in ast.walk(ast.parse(scenario.source, feature_version=(3, 8))):
        if isinstance(node, ast.Import):
            imported.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module)
    packages = {name.partition(".")[0] for name in imported}
    assert packages - sys.stdlib_module_names <= {"torch", "numpy"}


def test_runs_its_default_variant_when_run_alone(scenario):
    _, _, main_block = scenario.source.partition('if __name__ == "__main__":')
    assert f'["{scenario.default_variant}", ' in main_block
