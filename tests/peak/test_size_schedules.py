from pathlib import Path

import pytest

from torchleak.probe.peak.size_schedules import has_size_schedule

SCHEDULED = [
    "x = torch.ones(8, 128 if step < 1000 else 8192)",
    "x = ids[:, : 64 * (1 + step // 500)]",
    "x = torch.ones(8, LENGTHS[step // 500])",
    "if step == 400: length *= 2\n    x = torch.ones(8, length)",
    "x = torch.ones(length(step))\ndef length(n):\n    if n < 99: return 8\n    return 64",
    "fit(8 if step < 99 else 64)\ndef fit(rows): model(torch.ones(rows, 4))",
]
CONSTANT = [
    "x = data[step * 8 : (step + 1) * 8]",
    "x = data[step // 2 * 8 : step // 2 * 8 + 8]",
    "x = torch.ones(lengths[step])",
    "x = torch.full((8,), step // 9)",
    "if step % 100 == 0:\n        rows = 4\n        sample(torch.ones(rows))",
    "for _ in range(4 if step > 9 else 1): pass",
    "group['lr'] = rate(step)\ndef rate(n):\n    if n < 99: return n / 99\n    return 1",
    "if step % 9 == 0: x = next(batches)\n    x.view(x.size(0), -1)",
]


@pytest.mark.parametrize("body", SCHEDULED + CONSTANT)
@pytest.mark.parametrize("loop", ["step in tqdm(range(9999))", "step, batch in enumerate(data)"])
def test_a_size_that_the_counter_changes_later_is_found(loop, body):
    path = Path(f"{abs(hash(loop + body))}.py").resolve()
    path.write_text(f"for {loop}:\n    {body}")
    assert has_size_schedule(str(path), 1) == (body in SCHEDULED)
