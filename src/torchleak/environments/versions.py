"""The releases of any package, as the user's indexes and find-links offer them."""

import json
import os
import re
import sys
from importlib.resources import files

from packaging.version import Version

from torchleak.environments.indexes import pip_variables
from torchleak.environments.installer import UNREACHABLE
from torchleak.environments.processes import run_tethered
from torchleak.support.errors import Unavailable

_UNANSWERED = re.compile(r"Retrying \(|Could not fetch URL")
_NOT_LISTED = "No matching distribution"


def released_versions(package: str, python: str) -> list[str]:
    """Those that suit this Python ("3.11"), oldest first, without yanked ones and pre-releases."""
    # uv cannot list versions. The folder is run, since `-m pip` would find a user's own pip.py.
    command = [sys.executable, str(files("pip")), "index", "versions", "--json", "--no-input"]
    command += ["--no-cache-dir", "--disable-pip-version-check", "--retries=1"]
    command += [f"--python-version={python}.99", package]  # a bare 3.9 would mean 3.9.0
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    result = run_tethered(command, environment={**inherited, **pip_variables()})
    if not result.returncode:
        listed = sorted(map(Version, json.loads(result.stdout)["versions"]))
        return list(dict.fromkeys(version.public for version in listed))
    if _UNANSWERED.search(result.stdout + result.stderr):
        cause = f"{UNREACHABLE}."
    elif _NOT_LISTED in result.stderr:
        return []
    else:
        last_words = re.sub(r"(?<=://)[^/\s@]+@", "", result.stderr.strip().rpartition("\n")[2])
        cause = f"pip failed ({last_words[:300]}). Check your index settings."
    raise Unavailable(f"cannot list the releases of {package}: {cause}")
