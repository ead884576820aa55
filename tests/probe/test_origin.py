import linecache
import zipfile

import pytest

from torchleak.probe.origin import frame_at, origin_of, origin_of_globals


@pytest.fixture
def register(monkeypatch):
    def add(name):
        monkeypatch.setitem(linecache.cache, name, (9, None, ["  kept = 1\n"], name))
        return name

    return add


@pytest.mark.parametrize(
    "name",
    [
        "/absent/ipykernel_1/123.py",
        "/absent/marimo_7/__marimo__cell_Hbol_.py",
        "<ipython-input-3-9f2c>",
        "<python-input-0>",
        "<command-4021>",
    ],
)
def test_a_cell_is_the_users_and_carries_its_line(register, name):
    frame = frame_at("<module>", register(name), 1)
    assert (frame.origin, frame.source) == ("user", "kept = 1")


@pytest.mark.parametrize(
    "name",
    [
        "<eval_with_key>.3",
        "fx_c0ffee.py",
        "<attrs generated init __main__.Cell>",
        "<lambdifygenerated-1>",
        "<string>",
        "/absent/torchinductor_me/ab/cab.py",
        "/absent/site-packages/made/up.py",
    ],
)
def test_generated_code_is_a_librarys(register, name):
    assert origin_of(register(name)) == "library"


def test_neither_a_zipped_module_nor_an_unregistered_name_is_a_cell(register, tmp_path):
    zipfile.ZipFile(tmp_path / "packed.zip", "w").close()
    assert origin_of(register(str(tmp_path / "packed.zip" / "module.py"))) == "library"
    assert origin_of("/absent/ipykernel_1/456.py") == "library"


def test_globals_without_a_file_are_those_of_the_code_that_runs_in_them(register):
    variables = {}
    exec(compile("import sys; frame = sys._getframe()", register("<cell-2>"), "exec"), variables)
    assert origin_of_globals(variables, [variables["frame"]]) == "user"
    assert origin_of_globals({"__name__": "__main__"}) == "user"
    assert origin_of_globals({"__name__": "builtins"}) == "library"
