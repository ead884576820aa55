import os
import subprocess
import zipfile

import pytest
from packaging.specifiers import SpecifierSet

from torchleak.environments.cache import use_environment, use_extras
from torchleak.environments.companions import domain_libraries
from torchleak.environments.interpreter import Interpreter
from torchleak.support.errors import Unavailable, UsageError


def added(interpreter):
    (folder,) = interpreter.package_dirs
    return {path.name.removesuffix(".dist-info") for path in folder.glob("*.dist-info")}


def test_only_what_is_missing_is_added(wheels, version_of, capsys):
    wheels.add("torchvision", "0.16.2", ["torch==2.1.2", "numpy"])
    wheels.add("torchvision", "0.23.0", ["torch==2.8.0", "numpy"])
    wheels.add("nvidia-ml-py", "1.0")
    wheels.add("zoo", "1.0", ["torchvision", "nvidia-cublas-cu12", "nvidia-ml-py"])
    requirements = ["zoo", "torch==2.8.0", "torchvision==0.23.0"]
    with use_environment("2.1.2", requirements=requirements) as interpreter:
        assert added(interpreter) == {"zoo-1.0", "torchvision-0.16.2", "nvidia_ml_py-1.0"}
        assert version_of(interpreter, "torch") == "2.1.2"
        assert interpreter.environment == {}
    notices = capsys.readouterr().err
    assert "Leaving out torch==2.8.0" in notices
    assert "in place of torchvision==0.23.0" in notices
    with use_environment("2.1.2", requirements=requirements[::-1]) as again:
        assert again == interpreter
    assert "Installing" not in capsys.readouterr().err
    with use_environment("2.1.2") as plain:
        assert version_of(plain, "zoo") is None


def test_a_version_that_is_asked_for_takes_precedence(wheels, version_of):
    with use_environment("2.8.0", requirements=["numpy<2"]) as interpreter:
        assert version_of(interpreter, "numpy") == "1.26.4"
    with use_environment("2.8.0") as plain:
        assert version_of(plain, "numpy") == "2.1.0"


def test_a_package_that_needs_another_torch_is_refused(wheels):
    wheels.add("modern", "1.0", ["torch>=2.5"])
    with (
        pytest.raises(Unavailable, match=r"modern beside torch 2\.1\.2"),
        use_environment("2.1.2", requirements=["modern"]),
    ):
        pass


def test_the_users_interpreter_is_left_as_it_was(wheels, version_of):
    wheel = wheels.add("helper", "1.0", ["torch", "sympy"])
    with use_environment("2.8.0") as built:
        for torch in wheels.folder.glob("torch-*"):
            torch.unlink()  # like a source build, it is on no index
        root = built.executable.parents[1]
        before = set(root.rglob("*"))
        with use_extras(Interpreter(built.executable), [str(wheel)]) as extended:
            assert added(extended) == {"helper-1.0"}
            assert version_of(extended, "helper") == "1.0"
        assert set(root.rglob("*")) == before


@pytest.mark.parametrize("text", ["--index-url=x", "a b", "", "../folder"])
def test_what_is_not_a_requirement_is_refused(text, no_settings):
    with pytest.raises(UsageError), use_environment("2.8.0", requirements=[text]):
        pass


@pytest.mark.parametrize(
    ("torch", "vision", "audio"),
    [
        ("1.10.0", "0.11.1", "0.10.0"),
        ("2.0.1", "0.15.2", "2.0.2"),
        ("2.9.1+cpu", "0.24.1", "2.9.1"),
    ],
)
def test_domain_libraries_match_their_torch(torch, vision, audio):
    specifiers = {name: SpecifierSet(text) for name, text in domain_libraries(torch).items()}
    assert list(specifiers["torchvision"].filter(["0.2.0", vision, "0.29.0"])) == [vision]
    assert list(specifiers["torchaudio"].filter(["0.7.0", audio, "2.11.0"])) == [audio]


def test_the_versions_that_were_installed_are_named(wheels):
    wheels.add("leaf", "3.1")
    wheels.add("zoo", "1.0", ["leaf", "numpy"])
    with use_environment("2.8.0", requirements=["zoo"]) as interpreter:
        assert interpreter.extras == {"leaf": "3.1", "zoo": "1.0"}


def test_a_console_script_starts_the_python_of_its_own_environment(wheels):
    torch = wheels.add_torch("2.8.0", source="import numpy\ndef main(): print(numpy.__version__)")
    with zipfile.ZipFile(torch, "a") as wheel:
        scripts = "[console_scripts]\ntorchrun = torch:main\n"
        wheel.writestr("torch-2.8.0.dist-info/entry_points.txt", scripts)
    with use_environment("2.8.0", numpy="1.26.4") as twin:
        command, variables = [twin.executable.with_name("torchrun")], dict(twin.environment)
        assert subprocess.check_output(command, env={**os.environ, **variables}) == b"1.26.4\n"


def test_a_version_that_takes_precedence_leaves_the_users_modules_in_reach(
    wheels, version_of, tmp_path, monkeypatch
):
    (source := tmp_path / "src").mkdir()
    (source / "mine.py").write_text("__version__ = '7'")
    monkeypatch.setenv("PYTHONPATH", str(source))
    with use_environment("2.8.0", requirements=["numpy<2"]) as interpreter:
        assert [version_of(interpreter, name) for name in ("numpy", "mine")] == ["1.26.4", "7"]
