"""The five reports, on a real release."""

import json

import pytest

from torchleak.cli.main import main
from torchleak.measuring.archive import Archive
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.targets.catalogue import catalogued
from torchleak.targets.load import load_target
from torchleak.trace.model import Limits

pytestmark = pytest.mark.real_torch
JIT_WEIGHT_BYTES = 16_000_000


@pytest.fixture(scope="module")
def measure(real_release):
    # On 1.8.1 the jit workaround warms up for some 500 steps, more than a slow machine fits into
    # the default budget.
    limits = Limits(budget=60)
    with Measurer(real_release) as measurer:
        yield (
            lambda name, variant=None: (
                measurer.verdict(Request(catalogued(name), variant=variant, limits=limits)).record
            )
        )


@pytest.mark.long
def test_jit_keeps_the_weight_and_the_workaround_frees_it(measure):
    record = measure("jit_freeze")
    assert record.verdict == "leak"
    assert record.bytes_per_step == pytest.approx(JIT_WEIGHT_BYTES, rel=0.1)
    assert measure("jit_freeze", "drop_all_functions").bytes_per_step < JIT_WEIGHT_BYTES / 100


@pytest.mark.parametrize(
    ("name", "variant"),
    [("requires_grad_alias", "plain"), ("maxpool2d", None), ("copy_cast", None)],
)
def test_not_leaks_on_cpu(measure, name, variant):
    assert measure(name, variant).verdict in ("clean", "bounded")


def test_a_short_run_with_loader_workers_is_clean(real_release, scenario):
    target = load_target(
        scenario("""
        import torch
        def setup():
            return iter(torch.utils.data.DataLoader(torch.ones(500, 8), num_workers=1))
        def step(batches):
            next(batches)
    """)
    )
    with Measurer(real_release) as measurer:
        record = measurer.verdict(Request(target, limits=Limits(max_steps=100))).record
    assert record.verdict in ("clean", "bounded")


def test_check_reports_and_stores_the_lost_handle(real_release, capsys):
    assert main(["check", "requires_grad_alias", "--torch", real_release, "--json"]) == 1
    answer = json.loads(capsys.readouterr().out)
    assert (answer["verdict"], answer["torch"], answer["device"]) == ("leak", real_release, "cpu")
    assert answer["bytes_per_step"] == pytest.approx(32 * 32 * 32 * 4, rel=0.1)
    stored = Archive().stored(Request(catalogued("requires_grad_alias")), real_release)
    assert stored.bytes_per_step == answer["bytes_per_step"]
