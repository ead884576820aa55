"""What this machine's files say of its GPUs, with no torch to ask."""

import ctypes
import functools
import re
from pathlib import Path

from torchleak.releases.builds import Build

# Linux, or a container that was given a GPU; and WSL.
_NVIDIA_DEVICE_FILES = (Path("/dev/nvidiactl"), Path("/usr/lib/wsl/lib/libcuda.so.1"))
# The kernel's, so it shows in every container. The device files may come only with the first use.
_NVIDIA_MODULE = Path("/proc/driver/nvidia")
_NVIDIA_LIBRARY = "libcuda.so.1"
_ROCM_DRIVER_FILE = Path("/dev/kfd")
# The first release that PyPI has for each major version of CUDA, and the oldest driver for that.
_FIRST_RELEASES = {13: (2, 11), 12: (2, 1), 11: (1, 13)}
_OLDEST_DRIVERS = {13: 580, 12: 525, 11: 450}


def has_nvidia_driver() -> bool:
    if any(map(Path.exists, _NVIDIA_DEVICE_FILES)):
        return True
    return _NVIDIA_MODULE.exists() and _drivers_cuda() is not None


def may_have_cuda() -> bool:
    """ROCm's builds of torch answer to `cuda` too."""
    return has_nvidia_driver() or _ROCM_DRIVER_FILE.exists()


def why_cuda_is_absent(release: str | Build | None) -> str | None:
    """None is an interpreter whose torch is not known yet."""
    if not may_have_cuda():
        return "this machine has no NVIDIA or ROCm driver; --device nullcuda needs no GPU"
    if isinstance(release, Build):
        is_for_cpu = release.runtime == "cpu"
        return (
            f"torch {release} is built for no GPU"
            if is_for_cpu
            else why_driver_is_too_old(str(release))
        )
    if release and not has_nvidia_driver():
        return f"the official torch {release} is not built for ROCm; name your own with --python"
    return why_driver_is_too_old(release) if release else None


def why_driver_is_too_old(torch: str) -> str | None:
    """`torch` is a release, or a build's own version such as `2.9.0+cu130`."""
    needed, offered = _cuda_of(torch), _drivers_cuda() if has_nvidia_driver() else None
    if not needed or not offered or offered >= needed:
        return None
    driver = (
        f"driver {_OLDEST_DRIVERS[needed]} or later" if needed in _OLDEST_DRIVERS else "a newer one"
    )
    limit = ".".join(map(str, _FIRST_RELEASES.get(offered + 1, ())))
    older = f", or use a torch before {limit}" if limit else ""
    return (
        f"torch {torch} is built for CUDA {needed}, and this NVIDIA driver for CUDA {offered}; "
        f"install {driver}{older}"
    )


def _cuda_of(torch: str) -> int | None:
    if tag := re.search(r"\+cu(\d+)\d$", torch):
        return int(tag[1])
    if not (numbers := re.fullmatch(r"(\d+)\.(\d+)\.\d+", torch)):
        return None
    release = tuple(map(int, numbers.groups()))
    return next((cuda for cuda, first in _FIRST_RELEASES.items() if release >= first), None)


@functools.cache
def _drivers_cuda() -> int | None:
    """The major version, from the library: a compatibility package outdoes the kernel's module.

    This call starts nothing and touches no GPU.
    """
    version = ctypes.c_int()
    try:
        failure = ctypes.CDLL(_NVIDIA_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return None if failure else version.value // 1000
