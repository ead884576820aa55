import textwrap

import pytest

from torchleak.explain import investigation
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.targets.load import load_target
from torchleak.trace.model import Limits


@pytest.fixture(scope="module")
def measurer(real_release):
    with Measurer(real_release) as measurer:
        yield measurer


@pytest.fixture
def explained(measurer, tmp_path):
    """Explains a workload, in processes that have torch imported already."""

    def run(source, device="cpu", steps=100, **options):
        path = tmp_path / "workload.py"
        path.write_text("import torch\n" + textwrap.dedent(source))
        limits = Limits(budget=60, max_steps=steps)
        request = Request(load_target(str(path)), device, limits=limits, **options)
        result = measurer.verdict(request)
        return result.record, investigation.explain(request, measurer, result)

    return run
