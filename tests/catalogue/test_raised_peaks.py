"""A catalogued regression of peak memory shows between real releases, and its control does not."""

from pathlib import Path

import pytest

from torchleak.environments.cache import use_environment
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.peaks import measure_peak
from torchleak.measuring.request import Request
from torchleak.support.units import MIB
from torchleak.targets.catalogue import catalogued

BFLOAT16_INPUT = 12 * MIB


def peaks_on(release, name="mean_half_copy"):
    scenario = catalogued(name)
    with use_environment(release) as python, Measurer(Path(python.executable)) as measurer:
        return {
            variant: measure_peak(measurer, Request(scenario, variant=variant)).value
            for variant in scenario.variants
        }


@pytest.mark.long
@pytest.mark.real_torch
def test_mean_gains_a_float32_copy_and_sum_does_not():
    before = {"mean": BFLOAT16_INPUT, "sum": BFLOAT16_INPUT}
    after = {"mean": 3 * BFLOAT16_INPUT, "sum": BFLOAT16_INPUT}
    assert peaks_on("2.1.2") == pytest.approx(before, rel=0.02)
    assert peaks_on("2.8.0") == pytest.approx(after, rel=0.02)


@pytest.mark.long
@pytest.mark.real_torch
def test_an_lstm_needs_more_with_onednn_than_without():
    peaks = peaks_on("2.8.0", "lstm_onednn_workspace")
    assert peaks["onednn"] > 1.5 * peaks["native"]
