import pytest

from torchleak.support.errors import UsageError
from torchleak.targets.catalogue import catalogue_paths
from torchleak.targets.load import load_target
from torchleak.targets.step import parse_step

SCRIPT = """\
import torch
kept = ["é"]
for i in range(100):
    if i:
        kept.append(torch.ones(3))
"""


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(UsageError, match="not a regular file"):
        load_target(str(tmp_path))


def test_requirements_come_from_the_file_and_the_command_line(load):
    source = f'# /// script\n# dependencies = [\n#   "tqdm>=4",\n# ]\n# ///\n{SCRIPT}'
    assert load(source, requirements=["psutil"]).requirements == ("tqdm>=4", "psutil")


def test_only_settings_that_are_always_made_are_hoisted(load):
    source = """\
import os
os.environ["LRU_CACHE_CAPACITY"] = "1"
os.environ.setdefault("LRU_CACHE_CAPACITY", "2")
os.environ["LD_PRELOAD"] = "x.so"
if os.name == "nt":
    os.environ["OTHER"] = "1"
"""
    assert load(f"{source}def step(): pass\n").environment == {"LRU_CACHE_CAPACITY": "1"}


def test_version_of_a_script_covers_its_main_block(load):
    first, second = (load(f"if __name__ == '__main__':\n    f({n})\n").version for n in (1, 2))
    assert first != second


STEP = "import torch\ndef step():\n    return torch.ones(3)\n"
STATEFUL = "def setup(device):\n    return 1\ndef step(state):\n    return state\n"
MAIN = "if __name__ == '__main__':\n"


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        (STEP, "scenario"),
        (f"{STEP}step()\n", "scenario"),
        (f"{STEP}{MAIN}    for i in range(3):\n        step()\n        print(rss())\n", "scenario"),
        (f"{STATEFUL}{MAIN}    s = setup('cpu')\n    while True:\n        step(s)\n", "scenario"),
        (f"{STEP}for i in range(100):\n    step()\n", "script"),
        (f"{STEP}def main():\n    while True:\n        step()\nmain()\n", "script"),
        (f"{STEP}{MAIN}    for i in range(99):\n        kept.append(step())\n", "script"),
        (f"{STEP}{MAIN}    for i in range(99):\n        step().backward()\n", "script"),
        (f"def step():\n    model(1)\n{MAIN}    model = f()\n    step()\n", "script"),
        ("def setup(rank, size):\n    pass\ndef step():\n    pass\n", "script"),
        ("def step(model, batch):\n    pass\n", "script"),
    ],
)
def test_scenarios_are_told_from_scripts(load, source, kind):
    assert load(source).kind == kind


def test_loop_option(load):
    assert load(SCRIPT, step=parse_step(loop="3")).step.line == 3
    assert load(SCRIPT, step=parse_step(loop="0")).step.source == "run"
    with pytest.raises(UsageError, match="loops start on line 3"):
        load(SCRIPT, step=parse_step(loop="2"))
    with pytest.raises(UsageError, match="is a scenario"):
        load_target("maxpool2d", step=parse_step(loop="2"))


def test_catalogue_files_are_scenarios_by_path_too():
    assert {load_target(str(path)).kind for path in catalogue_paths().values()} == {"scenario"}
