"""Every Python counts the same steps for each way to write a loop, and none changes the program."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import torchleak

# Each with its loops, by their lines from the outermost: the steps, and the length that was found.
FORMS = {
    "for": ("for i in range(20):\n    x = i\n    y = x", {"1": [20, 20]}),
    "one line": ("for i in range(20): x = i", {"1": [20, 20]}),
    "one line, two long": ("for i in range(20): x = max(i,\n    abs(i))", {"1": [20, 20]}),
    "long header": ("for i in range(\n    2,\n    22,\n):\n    x = i", {"1": [20, 20]}),
    "comprehensions": (
        "for i in [k for k in range(20)]:\n    x = [j for j in range(3)]",
        {"1": [20, 20]},
    ),
    "comprehension on its line": ("for i in range(20): x = [j for j in 'abc']", {"1": [20, 20]}),
    "continue": (
        "for i in range(20):\n    if i % 2:\n        continue\n    x = i",
        {"1": [20, 20]},
    ),
    "break": ("for i in range(99):\n    if i == 19:\n        break\nx = 1", {"1": [20, 99]}),
    "else": ("for i in range(20):\n    x = i\nelse:\n    x = 0", {"1": [20, 20]}),
    "while": ("i = 0\nwhile i < 20:\n    i += 1", {"2": [20, None]}),
    "while on one line": ("i = 0\nwhile i < 20: i += 1\ni = 0", {"2": [20, None]}),
    "while True": (
        "i = 0\nwhile True:\n    i += 1\n    if i == 20: break\ni = 0",
        {"2": [20, None]},
    ),
    "nested": (
        "for e in range(20):\n    for i in range(3):\n        x = i",
        {"1": [20, 20], "1>2": [60, 3]},
    ),
    "nested on one line": (
        "for e in range(20):\n    for i in range(3): x = i",
        {"1": [20, 20], "1>2": [60, 3]},
    ),
    "nested in while True": (
        """
        n = 0
        while True:
            for i in range(3):
                n += 1
            if n == 60:
                break
        n = 0
        """,
        {"2": [20, None], "2>3": [60, 3]},
    ),
    "return": (
        "def f():\n    for i in range(99):\n        if i == 19:\n            return i\nf()",
        {"2": [20, 99]},
    ),
    "called in a loop": (
        "def f():\n    for i in range(3):\n        x = i\nfor e in range(20):\n    f()",
        {"4": [20, 20], "4>2": [60, 3]},
    ),
    "called in a header": (
        """
        def make():
            for i in range(30):
                x = i
            return range(20)
        for e in make():
            x = e
        """,
        {"2": [30, 30], "5": [20, 20]},
    ),
    "exceptions": (
        """
        import contextlib
        def f():
            for i in range(99):
                1 / (20 - i)
        with contextlib.suppress(ZeroDivisionError):
            f()
        for i in range(20):
            try:
                with contextlib.nullcontext():
                    1 / (i % 2)
            except ZeroDivisionError:
                continue
            finally:
                x = i
        """,
        {"3": [20, 99], "7": [20, 20]},
    ),
    "cases": (
        "for size in [1, 2]:\n    for i in range(20):\n        x = i",
        {"2 case 1": [20, 20], "2 case 0": [20, 20]},
    ),
    "cases on one line": (
        "def f():\n    for i in range(20):\n        x = i\nsizes = 1, 2\nfor size in sizes: f()",
        {"2 case 1": [20, 20], "2 case 0": [20, 20]},
    ),
    "enumerate and zip": (
        "for i, pair in enumerate(zip(range(20), range(50))):\n    x = i",
        {"1": [20, 20]},
    ),
    "its own iterator": (
        """
        class Items:
            def __len__(self): raise SystemExit("len was called")
            __length_hint__ = __len__
            def __getitem__(self, index): return range(20)[index]
        def feed():
            for i in range(20):
                yield i
        for x in Items():
            y = x
        for x in feed():
            y = x
        """,
        {"8": [20, None], "10": [20, None]},
    ),
    "tasks": (
        """
        import asyncio
        async def feed():
            for i in range(20):
                yield i
        async def one():
            async for i in feed():
                await asyncio.sleep(0)
        async def other():
            for i in range(30):
                await asyncio.sleep(0)
        async def main():
            await asyncio.gather(one(), other())
        asyncio.run(main())
        """,
        {"6": [20, None], "9": [30, 30]},
    ),
    "thread": (
        """
        import threading
        def work():
            for i in range(20):
                x = i
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        """,
        {"3": [20, 20]},
    ),
    "locals": (
        """
        class Trainer:
            def __init__(self, rate):
                self.kept = locals()
                for i in range(20):
                    later = lambda: self
        assert sorted(Trainer(1).kept) == ["rate", "self"]
        """,
        {"4": [20, 20]},
    ),
    "variables": (
        """
        import sys
        from torchleak.probe.internals import variables_of
        def outer(free):
            def inner(plain, shared):
                kept, cell = locals(), 4
                use = lambda: (cell, shared, free)
                found = variables_of(sys._getframe())
                assert sorted(kept) == ["free", "plain", "shared"]
                assert found == dict(plain=2, shared=3, free=1, cell=4, kept=kept, use=use)
            inner(2, 3)
        outer(1)
        """,
        {},
    ),
    "a tracer of its own": (
        """
        import sys
        assert sys.gettrace() is None
        lines = []
        def tracer(frame, event, argument):
            if frame.f_code.co_name == "f":
                lines.append(event)
                return tracer
        def f():
            for i in range(3):
                x = i
        for e in range(20):
            sys.settrace(tracer if e % 2 else None)
            assert sys.gettrace() is (tracer if e % 2 else None)
            f()
        sys.settrace(None)
        assert lines == ["call", *["line"] * 7, "return"] * 10
        """,
        {"11": [20, 20], "11>9": [60, 3]},
    ),
}


def _pythons():
    """pyenv's, and those that TORCHLEAK_TEST_PYTHONS lists as PATH lists folders."""
    root = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = {path.parts[-3]: path for path in sorted(root.glob("versions/3.*/bin/python"))}
    found = {name: path for name, path in found.items() if int(name.split(".")[1]) >= 8}
    named = filter(None, os.environ.get("TORCHLEAK_TEST_PYTHONS", "").split(os.pathsep))
    return {"own": sys.executable, **found, **{f"named{n}": p for n, p in enumerate(named)}}


@pytest.mark.parametrize("python", _pythons().values(), ids=_pythons())
def test_each_form_of_loop_is_counted(python):
    done = subprocess.run(
        [python, Path(__file__).with_name("loop_forms.py"), Path(torchleak.__file__).parent],
        input=json.dumps({name: source for name, (source, _) in FORMS.items()}),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stderr) == (0, "")
    counted = json.loads(done.stdout)
    assert {name: counted[name] for name in FORMS if counted[name] != FORMS[name][1]} == {}
