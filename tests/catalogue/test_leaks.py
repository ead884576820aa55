"""On a real release a catalogued case leaks, and its control does not."""

import pytest

from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.support.units import KIB, MIB
from torchleak.targets.catalogue import catalogued

pytestmark = [pytest.mark.long, pytest.mark.real_torch]

# The counter that grows on 2.8.0, and the bytes that the mechanism says it keeps in a step.
KEPT = {
    "aoti_mapped_weights": ("mapped", 4 * KIB),
    "dlpack_refused": ("heap", 4 * MIB),
    "generator_unpickle": ("heap", 624 * 4),  # a Mersenne twister's state
    "pinned_shared_state_dict": ("mapped", 4 * KIB),
    "post_accumulate_hook": ("heap", 4 * KIB),
    "sparse_copy": ("heap", 3 * KIB),
    "storage_bad_item": ("heap", KIB),
    "stream_record_event": ("heap", 32),
    "warning_as_error": ("heap", 4 * KIB),
    "workers_copy_dataset": ("children", 48 * KIB),
}


@pytest.fixture(scope="module")
def measurer():
    with Measurer("2.8.0") as measurer:
        yield measurer


@pytest.mark.parametrize("name", KEPT)
def test_the_case_leaks_what_it_keeps_and_the_control_is_clean(measurer, name):
    scenario, (counter, kept) = catalogued(name), KEPT[name]
    device = "cpu" if "cpu" in scenario.devices else "nullcuda"
    case, control = (
        measurer.verdict(Request(scenario, device, variant)).record for variant in scenario.variants
    )
    assert (case.verdict, case.counter, control.verdict) == ("leak", counter, "clean")
    assert kept <= case.bytes_per_step <= 4 * kept


def test_inductor_without_a_compiler_is_unsupported(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with Measurer("2.8.0") as measurer:
        record = measurer.verdict(Request(catalogued("aoti_mapped_weights"))).record
    assert record.verdict == "unsupported"
    assert "C++ compiler" in record.reason
