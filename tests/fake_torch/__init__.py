"""The one fake torch, so that most tests need no install.

`torch/` has the parts that the probe calls or hooks into. A test that needs more appends source
to its copy with `extend_torch`, or gives it a GPU with `add_cuda` or `add_mps`.
"""

import shutil
from pathlib import Path

_HERE = Path(__file__).parent


def install_torch(site_packages, release="0.0.1"):
    """Copies the package into `site_packages`, and returns the copy's folder."""
    package = Path(site_packages) / "torch"
    shutil.copytree(_HERE / "torch", package, ignore=shutil.ignore_patterns("__pycache__"))
    extend_torch(package, f"__version__ = {release!r}")
    return package


def extend_torch(package, source):
    with open(package / "__init__.py", "a") as file:
        file.write(f"\n{source}\n")


def add_cuda(package):
    shutil.copy(_HERE / "cuda.py", package)
    extend_torch(
        package,
        "from . import cuda\n"
        "backends = types.SimpleNamespace(cuda=types.SimpleNamespace(is_built=lambda: True))\n"
        "def manual_seed(seed): cuda.is_available()",
    )


def add_mps(package):
    shutil.copy(_HERE / "mps.py", package)
    extend_torch(
        package,
        "from . import mps\n"
        "empty = ones = Tensor = mps.Tensor\n"
        "backends = types.SimpleNamespace(mps=types.SimpleNamespace(is_available=lambda: True))",
    )
