"""An everyday model's GPU peak is taken on nullcuda, at its real size, and is what it must be."""

import pytest

from torchleak.measuring.archive import Archive
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.sweep.timer import Timer
from torchleak.targets.catalogue import catalogued

pytestmark = [pytest.mark.long, pytest.mark.real_torch]

WEIGHTS = 4 * 24 * (12 * 1024**2 + 13 * 1024)


@pytest.mark.parametrize(
    ("variant", "copies"),
    [("fused_adamw", 4), ("adamw", 5)],  # weights, gradients, two moments; and a square root
)
def test_an_optimizer_needs_whole_copies_of_the_weights(tmp_path, variant, copies):
    request = Request(catalogued("model_optimizers"), "nullcuda", variant)
    with Measurer("2.8.0") as measurer, Timer(Archive("here", tmp_path)) as timer:
        timing = timer.timing(measurer, request)
    assert timing.peak.value == pytest.approx(copies * WEIGHTS, rel=0.001)
    assert (timing.time, timing.resident_peak, timing.settings) == (None, None, "")
    assert timing.is_settled and timing.size == "report"
