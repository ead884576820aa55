"""`bisect` reuses a verdict when, and only when, all that the program read is unchanged."""

import json
import os
import sys

import pytest
from released.outside import PYTHON, records_in

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only the kernel reports reads")
long = pytest.mark.long

LOOP = "\nfrom parts import *\nwhile True: train(); kept.append(bytearray(20_000)) if leaks else 0"
STEP = "\nkept = []\ndef step(): kept.append(bytearray(20_000)) if leaks else 0"
OPTIONAL = "try:\n    import extra; leaks = True\nexcept ImportError: leaks = False"


def verdict(trainer):
    answer = trainer.json("bisect", "--torch=2.8.0", "--steps=100", "train.py")
    return answer["tested"]["2.8.0"], bool(answer["reused"])


def case(source, change, *, is_long=True):
    return pytest.param(source, change, id=next(iter(change)), marks=[long] * is_long)


@pytest.mark.parametrize(
    ("source", "change"),
    [
        case("leaks = open('config').read() == 'yes'" + LOOP, {"config": "yes"}, is_long=False),
        case(OPTIONAL + LOOP, {"extra.py": ""}, is_long=False),
        case(OPTIONAL + STEP, {"extra/data": ""}),
        case(OPTIONAL + STEP, {"../common/extra.py": ""}),
        case("import os\nleaks = os.path.exists('a/b/flag')" + LOOP, {"a/b/flag": ""}),
        case("import glob\nleaks = glob.glob('*.yaml')" + LOOP, {"new.yaml": ""}, is_long=False),
        case("import os\nleaks = not os.system('grep -q Y config')" + LOOP, {"config": "Y"}),
        case("from library import leaks" + LOOP, {"../site-packages/library/flag.py": "leaks = 1"}),
        case(
            "from importlib.metadata import distributions\n"
            "leaks = list(distributions(name='plugin'))" + LOOP,
            {"plugin-1.dist-info/METADATA": "Name: plugin"},
        ),
    ],
)
def test_only_a_change_in_what_was_read_counts(trainer, source, change):
    library = {"__init__.py": "from .flag import leaks", "flag.py": "leaks = False"}
    trainer.plant({f"../site-packages/library/{name}": text for name, text in library.items()})
    trainer.plant({"train.py": source, "config": "no", "../common/other.py": ""})
    folders = (str(trainer.folder.with_name(name)) for name in ("common", "site-packages"))
    trainer.environment["PYTHONPATH"] = os.pathsep.join(folders)
    assert verdict(trainer) == ("clean", False)
    if "glob" not in source:
        trainer.plant({"report.md": "unrelated", "NOTES": ""})
    assert verdict(trainer) == ("clean", True)
    trainer.plant(change)
    assert verdict(trainer) == ("leak", False)


@long
def test_a_change_in_what_a_scenarios_torch_imported_counts(trainer):
    torch = trainer.python.parents[1] / f"lib/python{PYTHON}/site-packages/torch/__init__.py"
    torch.write_text(f"{torch.read_text()}\nfrom backend import leaks")
    trainer.plant({"train.py": "from torch import leaks" + STEP, "lib/backend.py": "leaks = 0"})
    trainer.environment["PYTHONPATH"] = str(trainer.folder / "lib")
    assert [verdict(trainer), verdict(trainer)] == [("clean", False), ("clean", True)]
    trainer.plant({"lib/backend.py": "leaks = True"})
    assert verdict(trainer) == ("leak", False)


def test_what_was_written_and_undone_spoils_nothing_and_the_stored_list_is_short(trainer):
    source = """
import asyncio, email.parser, os, tempfile, unittest
leaks = open("state").read() != "first" or os.path.exists("/home/someone-else/data")
open("state", "w").write("second"); os.stat("/")
open(os.path.join(tempfile.mkdtemp(), "scratch"), "w+").read()
open(os.path.expanduser("~/settings")).read()
os.path.exists("login-" + os.environ["HUB_TOKEN"])"""
    trainer.plant({"train.py": source + LOOP, "state": "first", "../home/settings": ""})
    trainer.environment["HUB_TOKEN"] = "made-up-Zq81xT0pLm"
    assert [verdict(trainer), verdict(trainer)] == [("clean", False), ("clean", True)]
    [paths] = [record["modules"] for record in records_in(trainer.cache / "records")]
    assert {"./state", "~/settings"} <= set(paths) and len(paths) < 100
    for private in ("made-up", "someone-else", trainer.environment["HOME"]):
        assert private not in json.dumps(paths)
