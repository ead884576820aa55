"""The catalogue's workloads run on a real release with nothing but torch."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
# The history has these as `error`: Library._destroy is there, but the method that it calls is not.
ALSO_LACKING = {
    release: {"library_define_destroy:one_library"} for release in ("2.2.0", "2.2.1", "2.2.2")
}

# One process for all of them: importing torch costs more than every step together.
STEP_EVERY_VARIANT = """
import inspect, json, os, runpy, sys

outcomes = {}
for label in sys.argv[2:]:
    name, variant = label.split(":")
    try:
        scenario = runpy.run_path(os.path.join(sys.argv[1], name + ".py"))
        offered = {"device": "cpu", "variant": variant, "size": "quick"}
        named = inspect.signature(scenario["setup"]).parameters
        state = scenario["setup"](**{name: offered[name] for name in named})
        for _ in range(2):
            scenario["step"](state)
        scenario.get("follow_up", id)(state)
        outcomes[label] = "stepped"
    except Exception as error:
        outcomes[label] = repr(error)
    finally:
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            distributed.destroy_process_group()
print(json.dumps(outcomes))
"""
PLANTED = """
def fail_in(place):
    if place == {place!r}:
        raise {error}

fail_in("import")
def setup(): fail_in("setup")
def step(state): fail_in("step")
def follow_up(state): fail_in("follow_up")
"""


def output_of(*command):
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def lacking(release):
    """The variants, as `scenario:variant`, whose API this release is known to lack."""
    files = (CHECKOUT / "results").glob(f"*-reference/{release}.jsonl")
    records = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return ALSO_LACKING.get(release, set()) | {
        f"{record['scenario']}:{record['variant']}"
        for record in records
        if record["device"] == "cpu" and record.get("details", {}).get("lacks_api")
    }


def compiles_native_code(name):
    """That takes too long for the default suite, so a `long` test has to run it."""
    return "from torch._inductor import" in (CHECKOUT / "repro" / f"{name}.py").read_text()


def assert_all_step(python, folder, labels):
    outcomes = json.loads(output_of(python, "-c", STEP_EVERY_VARIANT, folder, *labels)[-1])
    assert outcomes.keys() == set(labels)
    failures = {label: outcome for label, outcome in outcomes.items() if outcome != "stepped"}
    assert not failures, json.dumps(failures, indent=2)


@pytest.mark.real_torch
def test_every_variant_steps_on_the_cpu(real_python, real_release):
    listed = json.loads("".join(output_of(sys.executable, "-m", "torchleak", "list", "--json")))
    labels = {
        f"{scenario['name']}:{variant}"
        for scenario in listed["scenarios"]
        if "cpu" in scenario["devices"] and not compiles_native_code(scenario["name"])
        for variant in scenario["variants"]
    }
    assert "jit_freeze:trace_freeze" in labels
    assert_all_step(real_python, CHECKOUT / "repro", sorted(labels - lacking(real_release)))


@pytest.mark.parametrize(
    ("place", "error"),
    [
        ("import", "ImportError('planted')"),
        ("setup", "NotImplementedError('planted')"),
        ("step", """AttributeError("module 'torch' has no attribute 'planted'")"""),
        ("follow_up", "RuntimeError('planted')"),
    ],
)
def test_a_workload_that_raises_fails(tmp_path, place, error):
    (tmp_path / "raising.py").write_text(PLANTED.format(place=place, error=error))
    with pytest.raises(AssertionError, match=r"raising:only.*planted"):
        assert_all_step(sys.executable, tmp_path, ["raising:only"])


def test_a_variant_is_excused_only_on_releases_that_lack_its_api():
    assert "dtensor_fused_adamw:fused" in lacking("2.3.1") - lacking("2.4.0")
    assert lacking("2.8.0") == set()


@pytest.mark.real_torch
def test_a_scenario_shows_its_growth_when_run_alone(real_python):
    # From a shell, as a user does: a child's ru_maxrss begins at its parent's, and pytest is large.
    scenario = CHECKOUT / "repro" / "requires_grad_alias.py"
    lines = output_of("/bin/sh", "-c", '"$@"; exit', "sh", real_python, scenario)
    peaks = [int(line.split()[-1].replace(",", "")) for line in lines]
    assert peaks[-1] - peaks[0] > 50_000
