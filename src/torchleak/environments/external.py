"""Which build of torch a user's own interpreter has."""

import json
import os
import zlib
from pathlib import Path

from torchleak.environments.processes import run_tethered
from torchleak.releases.builds import Build, Runtime, build_id, build_version
from torchleak.support.errors import Unavailable
from torchleak.support.units import MIB

_SECONDS = 600
# `-c` puts the current folder on the path, and that may be a checkout of PyTorch.
DESCRIBE_TORCH = """
import json, sys
sys.path[:] = filter(None, sys.path)
import torch
about = lambda name: getattr(getattr(torch, "version", None), name, None)
found = {name: str(about(name) or "") for name in ("git_version", "cuda", "hip")}
print("\\n" + json.dumps(dict(found, version=str(torch.__version__), path=torch.__path__[0])))
sys.stdout.flush()
"""


def read_torch_description(output: str) -> dict[str, str]:
    return dict(json.loads(next(s for s in reversed(output.splitlines()) if s.startswith("{"))))


def interpreter_build(python: Path) -> Build:
    """It reads every file of torch: a checkout changes without changing its version."""
    result = run_tethered([python, "-B", "-c", DESCRIBE_TORCH], timeout=_SECONDS)
    if result.returncode or "{" not in result.stdout:
        cause = result.stderr.strip().rpartition("\n")[2][:300] or "no answer"
        raise Unavailable(f"{python} cannot import torch ({cause}). Install it, or use --torch.")
    found = read_torch_description(result.stdout)
    if not (version := build_version(found["version"])):
        raise Unavailable(
            f"the torch of {python} calls itself {found['version'][:80]!r}, which is no version "
            "to store it under. Build it with another PYTORCH_BUILD_VERSION."
        )
    package = Path(found["path"])
    walk = os.walk(package)
    files = (
        Path(top, name) for top, _, names in walk if "__pycache__" not in top for name in names
    )
    sums = [(file.relative_to(package).as_posix(), _crc(file)) for file in files if file.is_file()]
    runtime: Runtime = "rocm" if found["hip"] else "cuda" if found["cuda"] else "cpu"
    return Build(version, str(python), build_id(sums), runtime)


def _crc(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(MIB):
            checksum = zlib.crc32(block, checksum)
    return checksum
