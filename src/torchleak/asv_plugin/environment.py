"""An asv environment that stands for every release's own, so that a benchmark stays one line.

There is one for each combination of asv's `matrix`, which concerns the user's own benchmarks alone.
"""

import re
from contextlib import ExitStack
from typing import Any

from asv import util
from asv.console import log
from asv.environment import Environment

from torchleak.asv_plugin.export import ENVIRONMENT
from torchleak.asv_plugin.history import torch_tagged
from torchleak.environments.cache import use_environment
from torchleak.records.own_results import MatrixEntry
from torchleak.releases.builds import Build
from torchleak.support.errors import Unavailable, UsageError


class ReleaseEnvironment(Environment):  # type: ignore[misc]
    tool_name = ENVIRONMENT
    matches_python_fallback = False

    def __init__(
        self, conf: Any, python: str, requirements: dict[str, str], tagged_env_vars: dict[Any, str]
    ) -> None:
        variables = {name: value for (_, name), value in tagged_env_vars.items()}
        for name, value in (*requirements.items(), *variables.items()):
            if not isinstance(value, str):
                raise UsageError(f"In asv.conf.json's matrix, write {name}'s value as \"{value}\".")
        self.matrix = MatrixEntry(dict(requirements), variables)
        self.wanted = [_requirement(*each) for each in requirements.items()]
        """The matrix's packages, as pip takes them."""
        self.torch: str | Build | None = None
        self._tag: str | None = None
        self._held = ExitStack()
        super().__init__(conf, python, requirements, tagged_env_vars)

    @property
    def name(self) -> str:
        return self.matrix.name

    dir_name = name

    @property
    def installed_commit_hash(self) -> str | None:
        return self._tag

    def create(self) -> None:
        """There is nothing to make until a release is named."""

    def install_project(self, conf: Any, repo: Any, commit_hash: str) -> None:
        self._held.close()
        self.torch = self._tag = None
        try:
            self._held.enter_context(use_environment(torch_tagged(commit_hash)))
        except Unavailable as error:
            log.error(str(error))
            # The one exception after which asv goes on to the next release.
            raise util.ProcessError(["install", commit_hash], 1, "", str(error)) from None
        self.torch, self._tag = torch_tagged(commit_hash), commit_hash


def _requirement(name: str, version: str) -> str:
    from torchleak.environments.extras import parse_requirements

    text = name.removeprefix("pip+") + "==" * version[:1].isdigit() + version
    try:
        [requirement] = parse_requirements([text])
    except UsageError:
        raise UsageError(
            f"{name!r}: {version!r} in asv.conf.json's matrix is no package and version. Write it "
            'like "einops": ["0.8.1"], or with [""] for the newest.'
        ) from None
    if re.fullmatch("(py)?torch", requirement.name, re.IGNORECASE):
        raise UsageError(
            f"asv.conf.json's matrix names {requirement.name}, which is what asv steps through. "
            "Take it out, and name the releases or a wheel: asv run 2.8.0,2.9.0"
        )
    return text
