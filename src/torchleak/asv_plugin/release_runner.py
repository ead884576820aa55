"""Runs asv's benchmark.py with one torch, and installs nothing into its interpreter."""

import json
import os
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from asv import util
from packaging.utils import canonicalize_name

from torchleak.asv_plugin.workspace import list_packages
from torchleak.environments.cache import use_environment
from torchleak.environments.extras import parse_requirements, read_contents
from torchleak.environments.interpreter import Interpreter
from torchleak.measuring.devices import why_absent
from torchleak.measuring.measurer import Torch
from torchleak.support.errors import Unavailable
from torchleak.support.progress import log

PROBED_MODULE = "scenarios"
"""The one module in benchmarks/ that runs in asv's own process."""

_LENT = ("asv_runner", "pympler")  # pure Python; pympler is for mem_ benchmarks
_NOT_FOR_A_RELEASE = ("PYTHONHOME", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE")


class ReleaseRunner:
    def __init__(self, env: Any, torch: Torch) -> None:
        self.env_vars: dict[str, str] = env._global_env_vars | env.env_vars
        self.packages: dict[str, str] = {}
        """The version of each that the matrix named or brought in, once something has run."""
        self._torch = torch
        self._wanted: list[str] = [] if isinstance(torch, Path) else env.wanted
        self._failure: str | None = None

    def run(self, args: list[str], **options: Any) -> Any:
        """The output, the errors and the exit status."""
        with ExitStack() as held:
            if not (interpreter := self._install(held)):
                return self._failure, "", 1
            settings = {"script": args[0], "lent": _lent_packages(), "left_out": PROBED_MODULE}
            launcher = Path(__file__).with_name("in_release.py")
            command = [str(interpreter.executable), str(launcher), json.dumps(settings), *args[1:]]
            return util.check_output(command, **{**options, "env": self._variables(interpreter)})

    def _install(self, held: ExitStack) -> Interpreter | None:
        if isinstance(self._torch, Path):
            return Interpreter(self._torch)
        if self._failure:
            return None
        # An ordinary benchmark may use the GPU, which a lean install cannot.
        device = "cpu" if why_absent("cuda", self._torch) else "cuda"
        try:
            environment = use_environment(self._torch, device, requirements=self._wanted)
            interpreter = held.enter_context(environment)
        except Unavailable as error:
            self._failure = str(error).replace("--with and the script ask", "the matrix asks")
            log.error(self._failure)
            return None
        if self._wanted and not self.packages:
            named = {canonicalize_name(each.name) for each in parse_requirements(self._wanted)}
            present = read_contents(interpreter).packages
            self.packages = {name: present[name].version for name in sorted(named & present.keys())}
            self.packages |= interpreter.extras
            log.info(f"torch {self._torch} runs with {list_packages(self.packages)}")
        return interpreter

    def _variables(self, interpreter: Interpreter) -> dict[str, str]:
        left_out = _NOT_FOR_A_RELEASE if interpreter.release else ()
        variables = {name: value for name, value in os.environ.items() if name not in left_out}
        variables |= self.env_vars
        # The interpreter's PYTHONPATH would bring the user's back. Its folders are added below.
        variables |= {k: v for k, v in interpreter.environment.items() if k != "PYTHONPATH"}
        # Not sys.path, since a timeraw_ benchmark starts a Python of its own.
        for name, inside in (("PYTHONPATH", ""), ("PATH", "bin")):
            if folders := [str(folder / inside) for folder in interpreter.package_dirs]:
                variables[name] = os.pathsep.join(filter(None, [*folders, variables.get(name)]))
        if "PYTHONPATH" in variables:  # asv's script drops its folders unless this one is set
            variables.setdefault("ASV_PYTHONPATH", variables["PYTHONPATH"])
        return variables


def _lent_packages() -> dict[str, str]:
    specs = filter(None, map(find_spec, _LENT))
    return {spec.name: str(Path(spec.origin).parents[1]) for spec in specs if spec.origin}
