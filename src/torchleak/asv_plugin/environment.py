"""One asv environment that stands for every release's own, so that a benchmark stays one line."""

import json
import os
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from asv import util
from asv.console import log
from asv.environment import Environment

from torchleak.asv_plugin.export import ENVIRONMENT
from torchleak.asv_plugin.history import release_of
from torchleak.environments.cache import use_environment
from torchleak.environments.interpreter import Interpreter
from torchleak.measuring.devices import why_absent
from torchleak.measuring.measurer import Torch
from torchleak.support.errors import Unavailable

PROBED_MODULE = "scenarios"
"""The one module in benchmarks/ that runs in asv's own process."""

_LENT = ("asv_runner", "pympler")  # pure Python; pympler is for mem_ benchmarks
_NOT_FOR_A_RELEASE = ("PYTHONHOME", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE")


class ReleaseEnvironment(Environment):  # type: ignore[misc]
    tool_name = name = dir_name = ENVIRONMENT
    matches_python_fallback = False

    def __init__(
        self, conf: Any, python: str, requirements: dict[str, str], tagged_env_vars: dict[Any, str]
    ) -> None:
        if requirements or tagged_env_vars:
            raise util.UserError(
                "torchleak keeps one standard environment for each release. Take `matrix` and "
                "`include` out of asv.conf.json; `torchleak check --with` adds packages."
            )
        self.release: str | None = None
        self._tag: str | None = None
        self._held = ExitStack()
        super().__init__(conf, python, {}, {})

    @property
    def installed_commit_hash(self) -> str | None:
        return self._tag

    def create(self) -> None:
        """There is nothing to make until a release is named."""

    def install_project(self, conf: Any, repo: Any, commit_hash: str) -> None:
        self._held.close()
        self.release = self._tag = None
        try:
            self._held.enter_context(use_environment(release_of(commit_hash)))
        except Unavailable as error:
            log.error(str(error))
            # The one exception after which asv goes on to the next release.
            raise util.ProcessError(["install", commit_hash], 1, "", str(error)) from None
        self.release, self._tag = release_of(commit_hash), commit_hash


def torch_of(env: Any) -> Torch:
    release = env.release if isinstance(env, ReleaseEnvironment) else None
    return release or Path(env._executable)


class ReleaseRunner:
    """Runs asv's benchmark.py with one torch, and installs nothing into its interpreter."""

    def __init__(self, env: Any, torch: Torch) -> None:
        self.env_vars: dict[str, str] = env._global_env_vars | env.env_vars
        self._torch = torch

    def run(self, args: list[str], **options: Any) -> Any:
        variables = {**os.environ, **self.env_vars}
        with ExitStack() as held:
            if isinstance(self._torch, Path):
                interpreter = Interpreter(self._torch)
            else:
                # An ordinary benchmark may use the GPU, which a lean install cannot.
                device = "cpu" if why_absent("cuda", self._torch) else "cuda"
                interpreter = held.enter_context(use_environment(self._torch, device))
                variables = {k: v for k, v in variables.items() if k not in _NOT_FOR_A_RELEASE}
            settings = {"script": args[0], "lent": _lent_packages(), "left_out": PROBED_MODULE}
            launcher = Path(__file__).with_name("in_release.py")
            command = [str(interpreter.executable), str(launcher), json.dumps(settings), *args[1:]]
            options["env"] = {**variables, **interpreter.environment}
            return util.check_output(command, **options)


def _lent_packages() -> dict[str, str]:
    specs = filter(None, map(find_spec, _LENT))
    return {spec.name: str(Path(spec.origin).parents[1]) for spec in specs if spec.origin}
