"""What this machine's files say of its GPUs, with no torch to ask."""

from pathlib import Path

# Linux, a container given a GPU, and WSL.
_NVIDIA_DRIVER_FILES = (
    Path("/proc/driver/nvidia"),
    Path("/dev/nvidiactl"),
    Path("/usr/lib/wsl/lib/libcuda.so.1"),
)
_ROCM_DRIVER_FILE = Path("/dev/kfd")


def has_nvidia_driver() -> bool:
    return any(map(Path.exists, _NVIDIA_DRIVER_FILES))


def may_have_cuda() -> bool:
    """ROCm's builds of torch answer to `cuda` too."""
    return has_nvidia_driver() or _ROCM_DRIVER_FILE.exists()
