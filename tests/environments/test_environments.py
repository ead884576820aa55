import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from torchleak.cli.main import main
from torchleak.environments import budget, build, cache, pythons, standins, store
from torchleak.environments.cache import common_setup, installed_versions, prefetch, use_environment
from torchleak.releases.builds import wheel_build
from torchleak.support.errors import Unavailable, UsageError
from torchleak.support.paths import cache_dir

PYTHON = "{}.{}".format(*sys.version_info)


def test_lean_leaves_out_the_gpu_packages_and_is_built_once(wheels, version_of):
    with use_environment("2.1.2") as lean:
        assert (lean.build, lean.release) == ("lean", "2.1.2")
    assert list(lean.executable.parents[1].glob("lib/*/site-packages/stand-ins"))
    packages = store.entries()[0].manifest().packages
    assert packages == {
        "torch": "2.1.2",
        "numpy": "1.26.4",
        "sympy": "1.0",
        "setuptools": "69.0",
        "psutil": "7.0",
    }
    shutil.rmtree(wheels.folder)
    with use_environment("2.1.2", "nullcuda") as again:
        assert again == lean
        assert version_of(again, "torch") == "2.1.2"
    assert (installed_versions(), installed_versions("cuda")) == ({"2.1.2"}, set())


@pytest.mark.parametrize("reason", ["cuda", "forced", "no compiler", "macos"])
def test_full_installs(reason, wheels, version_of, monkeypatch, capsys):
    if reason == "forced":
        monkeypatch.setenv("TORCHLEAK_FULL_INSTALL", "1")
    elif reason == "no compiler":
        monkeypatch.setattr(standins, "find_compiler", lambda: None)
    elif reason == "macos":
        monkeypatch.setattr(cache, "this_platform", lambda: "macos-arm64")
    with use_environment("2.8.0", "cuda" if reason == "cuda" else "cpu") as full:
        assert full.build == "full"
        assert version_of(full, "triton") == "1.0"
    assert ("No C compiler" in capsys.readouterr().err) == (reason == "no compiler")


def test_another_build_does_not_pass_for_the_release(wheels, version_of):
    wheels.add_torch("2.8.0+cpu")
    wheels.add_torch("2.7.1+cpu")
    with use_environment("2.8.0") as interpreter:
        assert version_of(interpreter, "torch") == "2.8.0"
    with pytest.raises(Unavailable, match="no wheel that fits"), use_environment("2.7.1"):
        pass


def test_a_release_newer_than_the_table_installs(wheels, version_of):
    wheels.add_torch("9.0.0")
    with use_environment("9.0") as interpreter:
        assert version_of(interpreter, "torch") == "9.0.0"


def test_a_release_that_does_not_run_is_not_kept(wheels):
    wheels.add_torch("2.6.0", source="raise ImportError('libnew.so is missing')")
    with pytest.raises(Unavailable, match=r"libnew\.so is missing"), use_environment("2.6.0"):
        pass
    assert store.entries() == []


def test_an_environment_whose_python_is_gone_is_rebuilt(wheels, version_of):
    with use_environment("2.8.0") as interpreter:
        interpreter.executable.unlink()
    assert installed_versions() == set()
    with use_environment("2.8.0") as interpreter:
        assert version_of(interpreter, "torch") == "2.8.0"


def test_both_sides_of_a_boundary_get_one_numpy(wheels, version_of):
    prefetch("2.8.0")
    python, numpy = common_setup("2.1.2", "2.8.0")
    assert python == PYTHON
    if sys.version_info < (3, 13):
        assert numpy == "1.26.4"
    with use_environment("2.8.0", python=python, numpy="1.26.4") as twin:
        assert version_of(twin, "numpy") == "1.26.4"
    with use_environment("2.8.0") as default:
        assert version_of(default, "numpy") == "2.1.0"
    assert budget.measure(store.entries()).total < 3_500_000  # one torch of 2 MB, not two


@pytest.mark.parametrize("field", ["torch", "python", "numpy"])
def test_versions_never_reach_a_path_unchecked(field, no_settings):
    with pytest.raises(UsageError), use_environment(**{"torch": "2.8.0", field: "../3.1.1"}):
        pass
    assert not cache_dir().exists()


def test_the_nearest_installed_python_is_taken(monkeypatch, on_platform):
    on_platform("linux-x86_64")
    installed = {"3.8": "eight", "3.9": "nine", "3.12": "twelve"}
    monkeypatch.setattr(pythons, "find_python", installed.get)
    monkeypatch.setattr(pythons, "_download", lambda minor: None)
    assert pythons.choose_python("1.12.1") == ("3.9", "nine")
    assert pythons.choose_python("2.5.1") == ("3.12", "twelve")
    with pytest.raises(Unavailable, match=r"no wheel for Python 3\.12"):
        pythons.choose_python("1.12.1", "3.12")
    installed.clear()
    with pytest.raises(Unavailable, match=r"needs Python 3\.9 or 3\.8; none is installed"):
        pythons.choose_python("1.8.1")
    on_platform("macos-x86_64")
    with pytest.raises(Unavailable, match="has no wheel for"):
        pythons.choose_python("2.8.0")


def test_a_broken_shim_is_passed_over(tmp_path, monkeypatch):
    shim = tmp_path / f"python{PYTHON}"
    shim.write_text("#!/bin/sh\nexit 127\n")
    shim.chmod(0o755)
    real = tmp_path / "pyenv" / "versions" / PYTHON / "bin" / shim.name
    real.parent.mkdir(parents=True)
    real.symlink_to(os.path.realpath(sys.executable))
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PYENV_ROOT", str(tmp_path / "pyenv"))
    assert pythons.find_python(PYTHON) == real.resolve()


def test_a_release_that_hangs_on_exit_is_still_built(wheels, version_of, monkeypatch):
    monkeypatch.setattr(build, "_VERIFY_SECONDS", 20)
    hang = "import atexit, sys, time\nif sys.flags.isolated: atexit.register(time.sleep, 600)"
    wheels.add_torch("2.6.0", source=hang)
    with use_environment("2.6.0") as interpreter:
        assert version_of(interpreter, "torch") == "2.6.0"


def test_requests_at_once_share_one_build(wheels, capsys):
    with ThreadPoolExecutor() as pool:
        list(pool.map(prefetch, ["2.8.0", "2.8.0", "2.8.0", "2.5.1"]))
    assert installed_versions() == {"2.5.1", "2.8.0"}
    assert capsys.readouterr().err.count("Installing torch 2.8.0") == 1


def test_the_least_recently_used_goes_first(wheels, monkeypatch):
    monkeypatch.setenv("TORCHLEAK_CACHE_GB", "0.0058")
    for version in ("2.1.2", "2.5.1", "2.1.2", "2.8.0"):
        prefetch(version)
    assert installed_versions() == {"2.1.2", "2.8.0"}
    assert budget.measure(store.entries()).total <= 5_800_000


def test_an_environment_in_use_is_not_evicted(wheels, monkeypatch):
    monkeypatch.setenv("TORCHLEAK_CACHE_GB", "0")
    with use_environment("2.1.2"):
        prefetch("2.8.0")
        assert installed_versions() == {"2.1.2", "2.8.0"}
    assert installed_versions() == {"2.1.2"}


def test_envs_lists_and_prunes_only_its_own(wheels, capsys):
    others = [cache_dir() / "records" / "kept", cache_dir() / "envs" / "of-conda" / "kept"]
    for file in others:
        file.parent.mkdir(parents=True)
        file.touch()
    prefetch("2.1.2")
    prefetch("2.5.1")
    with use_environment("2.8.0"):
        assert main(["envs", "--prune", "2.1", "--json"]) == 0
        listing = json.loads(capsys.readouterr().out)
        assert listing["removed"] == ["2.1.2-lean"]
        in_use = [(row["torch"], row["in_use"]) for row in listing["environments"]]
        assert in_use == [("2.8.0", True), ("2.5.1", False)]
        assert main(["envs", "--prune"]) == 0
        assert "Kept 2.8.0-lean" in capsys.readouterr().err
    assert installed_versions() == {"2.8.0"}
    assert all(file.exists() for file in others)


def test_a_build_is_pruned_by_the_version_that_envs_lists(wheels, capsys):
    with use_environment("2.8.0"), use_environment(wheel_build(str(wheels.add_torch("2.9.0rc1")))):
        pass
    assert main(["envs", "--prune", "2.9.0rc1", "--json"]) == 0
    assert [row["torch"] for row in json.loads(capsys.readouterr().out)["environments"]] == [
        "2.8.0"
    ]


@pytest.mark.parametrize("text", ["lots", "-1", "nan", "inf"])
def test_a_bad_budget_is_a_usage_error(text, no_settings, monkeypatch, capsys):
    monkeypatch.setenv("TORCHLEAK_CACHE_GB", text)
    assert main(["envs"]) == 2
    assert "TORCHLEAK_CACHE_GB" in capsys.readouterr().err


@pytest.mark.real_torch
def test_a_real_release(real_release, version_of):
    with use_environment(real_release) as interpreter:
        assert version_of(interpreter, "torch").partition("+")[0] == real_release
