"""A program that is watched computes, pickles, warns of and prints what it does alone."""

import subprocess
import sys

import pytest

SCRIPT = ("train.py", "--python", sys.executable)
PROGRAMS = {
    "its locals": """
        from parts import *
        class Trainer:
            def __init__(self, rate=0.1):
                self.settings = locals()
                model()
                for depth in range(30):
                    model()
        class Net(torch.nn.Module):
            def generate(self, width):
                given = locals()
                for token in range(30):
                    self()
                return sorted(given)
        print(sorted(Trainer(0.003).settings), Net().generate(3))
    """,
    "its code": """
        import marshal
        from parts import *
        def fit():
            for step in range(30):
                train()
        fit()
        again = compile(open(__file__).read(), __file__, "exec")
        print(fit.__code__ in again.co_consts, b"torchleak" in marshal.dumps(fit.__code__))
        print(sorted(globals()), sys._getframe().f_back, sys.gettrace())
    """,
    "its objects": """
        from parts import *
        class Loud:
            def __getattribute__(self, name): print("asked for", name); raise AttributeError(name)
            def __len__(self): print("len"); return 30
            def __iter__(self): print("iter"); return iter(range(30))
        for item in Loud():
            train()
        for item in enumerate(Loud()):
            train()
        for batch in torch.utils.data.DataLoader(Loud()):
            train()
    """,
    "a variable that another thread sets": """
        import threading
        from parts import *
        def main():
            count = 0
            def add():
                nonlocal count
                for _ in range(20_000):
                    count += 1
            thread = threading.Thread(target=add)
            thread.start()
            while thread.is_alive():
                train()
            print(count)
        sys.setswitchinterval(1e-5)
        main()
    """,
    "when its objects die": """
        from parts import *
        class Batch:
            def __del__(self): print("freed")
        def fit():
            for step in range(20):
                batch = Batch()
                train()
                del batch; print("after")
        fit()
    """,
    "its warnings": """
        import warnings
        from parts import *
        class Net(torch.nn.Module):
            def forward(self):
                warnings.warn("from the caller", stacklevel=3)
        for step in range(30):
            Net()()
        print(step is 29, "\\d")
    """,
    "its traceback": """
        from parts import *
        class Net(torch.nn.Module):
            def forward(self, step): 1 / (20 - step)
        for step in range(30):
            Net()(step)
    """,
    "a traceback that it prints": """
        import traceback
        from parts import *
        try:
            torch.autograd.backward()
        except TypeError:
            traceback.print_exc(limit=None if sys.version_info >= (3, 11) else 1)
    """,
}


@pytest.mark.parametrize("source", PROGRAMS.values(), ids=PROGRAMS)
def test_watch_changes_nothing(project, source):
    project({"train.py": source})
    command = [sys.executable, "-Wdefault:::__main__", "train.py"]
    alone, watched = (
        subprocess.run([*before, *command], capture_output=True, text=True, check=False)
        for before in ([], [sys.executable, "-m", "torchleak", "watch", "--"])
    )
    assert alone.stdout or alone.stderr
    assert (watched.returncode, watched.stdout) == (alone.returncode, alone.stdout)
    own = [line for line in watched.stderr.splitlines() if not line.startswith("torchleak:")]
    assert own == alone.stderr.splitlines()


ENDLESS = {
    "operators alone": "while True:\n    kept += [b'x' * size]",
    "a task beside it": """
import asyncio
async def work():
    while True:
        keep(); model()
        await asyncio.sleep(0)
async def main():
    task = asyncio.create_task(work())
    while True:
        await asyncio.sleep(1)
asyncio.run(main())
""",
    "a timer beside it": """
import signal
signal.signal(signal.SIGALRM, lambda *_: (keep(), model(), signal.setitimer(0, 0.002)))
signal.setitimer(0, 0.002)
while True:
    time.sleep(1)
""",
    "a sleep of its own": "def sleep(seconds): keep()\nwhile True:\n    sleep(1)",
}


@pytest.mark.parametrize("loop", ENDLESS.values(), ids=ENDLESS)
def test_an_endless_loop_is_left_to_run(project, check, loop):
    project({"train.py": f"from parts import *\nsize = 20_000\n{loop}"})
    answer = check(*SCRIPT, leak=True)
    assert answer["verdict"] == "leak"
    assert answer["bytes_per_step"] == pytest.approx(20_000, rel=0.05)


def test_a_script_that_stays_alive_to_be_looked_at_is_judged_by_its_work(project, check):
    source = (
        "from parts import *\nmodel(); keep()\nif not kept[1:]:\n    while True: time.sleep(600)"
    )
    project({"train.py": source})
    answer = check(*SCRIPT, leak=True)
    assert (answer["verdict"], answer["step_source"]) == ("leak", "run")
