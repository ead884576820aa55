import textwrap
from pathlib import Path

import pytest

from torchleak.probe.peak.value_uses import uses_of_value

LOGGED = [
    "print(f'{loss.item():.3f}')",
    "print(loss)",
    "total += loss.item(); print(total / len(loader))",
    "history.append(float(loss)); print(history[-1], range(len(history)))",
    "best = min(best, loss.item())",
    "run.log({'loss': loss.item(), 'first': x[:4]})",
    "preds = out.cpu(); top = torch.topk(preds, 5); torch.zeros(preds.shape)",
    "kept = out.cpu(); print(1 if kept is None else 2)",
    "assert loss.item() < 9",
    "print(loss.item() if verbose else '')",
    "torch.full((3,), loss.item())",
    "log(loss=loss.item())",
    "on_host[start:end] = out",
    "show(loss.item(), 4)\ndef show(value, n): print(value, x[:n])",
]
BRANCHES = [
    "while loss > 0.1: pass",
    "if mask[:, :length].all(): pass",
    "x = 1 if torch.isnan(loss) else 2",
    "value = loss.item()\nif value < best: save()",
    "scores['val'] = loss.item()\nif scores['val'] < best: save()",
    "self.last = float(loss)\nif self.last < self.best: save()",
    "kept = [n for n in ids.tolist() if n]",
]
SIZES = [
    "x = x[:, : lengths.max()]",
    "x = x[:, : int(lengths.max())]",
    "n = lengths.max().item()\ntorch.zeros((8, n + 1))",
    "counts = counts.tolist()\nx.split(counts)",
    "for _ in range(steps.item()): pass",
    "torch.zeros(count)",
    "x = x[:, : lengths.max()].to(device)",
    "F.one_hot(labels)",
    "make(mask.sum().item())\ndef make(n): return torch.ones(n + 1, 4)",
    "make(rows=int(count))\ndef make(*, rows): return x[:rows]",
]


def uses(source, *frames):
    name = f"{abs(hash(source))}.py"
    Path(name).write_text(textwrap.dedent(source))
    calls = [(function, str(Path(name).resolve()), line) for function, line in frames]
    return uses_of_value(calls or [("<module>", str(Path(name).resolve()), 1)])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        *((source, set()) for source in LOGGED),
        *((source, {"branch"}) for source in BRANCHES),
        *((source, {"size"}) for source in SIZES),
        ("this is not ( Python", set()),
    ],
)
def test_a_value_is_followed_to_its_use(source, expected):
    assert uses(source) == expected


def test_a_value_is_followed_through_return_and_not_into_another_functions_names():
    source = """\
        def evaluate():
            value = loss.item()
            return value
        def other(value):
            return x[:value]
        print(evaluate())
        if evaluate() < best: save()
    """
    assert uses(source, ("evaluate", 2), ("<module>", 6)) == set()
    assert uses(source, ("evaluate", 2), ("<module>", 7)) == {"branch"}
