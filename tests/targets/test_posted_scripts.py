import os

import pytest
from targets.corpus import read_corpus

from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.targets.load import load_target
from torchleak.targets.step import parse_step
from torchleak.trace.model import Limits

pytestmark = pytest.mark.real_torch

# One for each path through the probe; TORCHLEAK_TEST_ALL=1 runs the rest too.
ALWAYS = """
    continue_and_while three_iterations results_loop_only no_loop_cycle failing_exit runs_only_once
    epoch_leak_three_epochs leak_in_evaluate worker_leaks second_loop_leaks asynchronous in_a_child
    waits_at_the_end small_garbage_adds_up cycle_each_epoch features_then_training monitor_thread
"""
CORPUS = [p for p in read_corpus() if p.name in ALWAYS.split() or os.getenv("TORCHLEAK_TEST_ALL")]


@pytest.fixture(scope="module")
def measure(real_python):
    with Measurer(real_python) as measurer:

        def run(path, loop=None, **options):
            step = parse_step(loop=None if loop is None else str(loop))
            target = load_target(str(path), step=step, **options)
            request = Request(target, limits=Limits(max_steps=60))
            return measurer.verdict(request)

        yield run


@pytest.mark.parametrize("posted", CORPUS, ids=lambda posted: posted.name)
def test_verdict_and_loop(posted, measure, tmp_path):
    record = measure(posted.save(tmp_path)).record
    assert record.verdict in posted.verdicts, (record.reason, record.notes)
    assert record.details.get("loop_line") in posted.loop_lines
    if posted.bytes_per_step:
        assert record.bytes_per_step == pytest.approx(posted.bytes_per_step, rel=0.2)


@pytest.mark.long
def test_loop_option_overrides_the_choice(measure, tmp_path):
    path = tmp_path / "nested.py"
    path.write_text(
        "kept = []\nfor epoch in range(30):\n    for _ in range(10):\n"
        "        kept.append(bytearray(10000))\n"
    )
    assert measure(path, loop=2).record.bytes_per_step == pytest.approx(100_000, rel=0.1)
    inner = measure(path, loop=3).record
    assert (inner.steps, inner.bytes_per_step) == (60, pytest.approx(10_000, rel=0.1))
    assert "line 3" in " ".join(inner.notes)
    assert measure(path, loop=0).record.verdict == "clean"


def test_a_traceback_has_the_pages_own_lines(measure, tmp_path):
    path = tmp_path / "post.md"
    path.write_text("Text\n\n```python\nfor i in range(100):\n    1 / (3 - i)\n```\n")
    result = measure(path)
    assert "ZeroDivisionError" in result.record.reason
    assert "line 5, in <module>\n    1 / (3 - i)" in result.traceback
    assert "torchleak/probe" not in result.traceback


def test_a_page_can_spawn_import_its_siblings_and_read_arguments(measure, tmp_path):
    folder = tmp_path / "mes données"
    folder.mkdir()
    (folder / "sizes.py").write_text("WIDTH = 100\n")
    (folder / "post.md").write_text("""\
```python
import multiprocessing, sys
from sizes import WIDTH

def scale(n):
    return n * WIDTH

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        size = pool.apply(scale, [int(sys.argv[1])])
    kept = []
    for _ in range(100):
        kept.append(bytearray(size))
```
""")
    record = measure(folder / "post.md", arguments=["300"]).record
    assert record.bytes_per_step == pytest.approx(30_000, rel=0.1)


def test_hooks_keep_nothing_and_leave_loops_as_written(measure, tmp_path):
    path = tmp_path / "semantics.py"
    path.write_text("""\
import weakref, torch
for x in (torch.ones(1) for _ in range(1000)):
    gone = weakref.ref(x)
    del x
    assert gone() is None
""")
    assert measure(path, loop=2).record.verdict == "clean"
