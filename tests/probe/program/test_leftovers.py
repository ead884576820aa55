"""A healthy verdict still points at memory that was kept once."""

import pytest

FIRST_CALL = """\
import gc, parts
def score():
    table = [bytearray(b"x") * ({size} << 20)]
    table.append(table)
gc.disable()
score()
gc.collect()
gc.enable()
for _ in range(40): parts.train()
"""


@pytest.mark.parametrize(("size", "count"), [(16, 1), (1, 0)])
def test_what_a_first_call_left_to_the_collector_is_noted(project, check, size, count):
    project({"run.py": FIRST_CALL.format(size=size)})
    found = check("--python", "python", "run.py")
    assert found["verdict"] == "clean"
    assert sum("`torchleak explain --at 7`" in note for note in found["notes"]) == count


@pytest.mark.real_torch
@pytest.mark.long
@pytest.mark.parametrize(
    "words", [["run.py"], ["--", "python", "run.py"]], ids=["script", "command"]
)
def test_what_a_loop_leaves_at_the_end_is_noted(check, real_release, tmp_path, words):
    (tmp_path / "run.py").write_text(
        "import torch\nfor _ in range(8):\n    kept = torch.empty(80 << 20, dtype=torch.uint8)\n"
    )
    found = check("--torch", real_release, *words)
    assert found["verdict"] == "clean"
    assert any("ends holding 80" in note and "--at end" in note for note in found["notes"])
