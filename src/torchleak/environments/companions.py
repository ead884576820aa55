"""Which versions of other packages fit a torch release, and which a lean environment omits."""

import re

_CUDA_LIBRARIES = (
    "cublas cuda-cupti cuda-nvcc cuda-nvrtc cuda-runtime cudnn cufft cufile curand cusolver "
    "cusparse cusparselt nccl nvjitlink nvshmem nvtx"
)
# By name, for other packages' dependencies: `nvidia-ml-py` and the like are small and must stay.
GPU_LIBRARY_PACKAGES = (
    "triton",
    "cuda-toolkit",
    *(
        f"nvidia-{library}{suffix}"
        for library in _CUDA_LIBRARIES.split()
        for suffix in ("", "-cu11", "-cu12", "-cu13")
    ),
)


def is_gpu_dependency(requirement: str) -> bool:
    """Whether torch needs this requirement of its own only for a real GPU."""
    return bool(re.match(r"(nvidia|cuda)[-_.]|(pytorch[-_])?triton\b", requirement, re.IGNORECASE))


def numpy_requirement(torch: str) -> str:
    return "numpy<2" if _numbers(torch) < (2, 3) else "numpy"


def numpy_fits(numpy: str, torch: str) -> bool:
    return numpy.startswith("1.") or numpy_requirement(torch) == "numpy"


def widely_fitting_numpy(python: str) -> str:
    """A numpy with a wheel for this Python that suits every torch with such a wheel."""
    if _numbers(python) < (3, 9):
        return "1.24.4"
    return "1.26.4" if _numbers(python) < (3, 13) else "2.3.5"


def setuptools_requirement(torch: str) -> str:
    """Older releases use setuptools at run time without saying so, and parts that it has lost."""
    if _numbers(torch) < (1, 11):
        return "setuptools<59.6"  # `distutils.version` without an import
    return "setuptools<70" if _numbers(torch) < (2, 4) else "setuptools"  # pkg_resources.packaging


def domain_libraries(torch: str) -> dict[str, str]:
    """Specifiers for the torchvision and torchaudio that were released with this torch.

    Up to 2.0 their patch numbers stray from torch's; there, their own exact pin on torch decides.
    From torchaudio 2.11 and torchvision 0.29, one release also serves later versions of torch.
    """
    major, minor, patch = _numbers(torch)
    if major == 1:
        return {"torchvision": f"==0.{minor + 1}.*", "torchaudio": f"==0.{minor}.*"}
    if major > 2:
        return {"torchvision": ">=0.29", "torchaudio": ">=2.11"}
    if minor == 0:
        return {"torchvision": "==0.15.*", "torchaudio": "==2.0.*"}
    return {
        "torchvision": f">=0.{min(minor + 15, 29)},<=0.{minor + 15}.{patch}",
        "torchaudio": f">=2.{min(minor, 11)},<=2.{minor}.{patch}",
    }


def _numbers(version: str) -> tuple[int, ...]:
    """The first three numbers, also of a user's own build such as `2.9.0a0+git1234`."""
    return (*map(int, re.findall(r"[0-9]+", version)), 0, 0, 0)[:3]


def carries_cuda(torch: str) -> bool:
    """Whether NVIDIA's libraries are inside its Linux wheel, and not packages of their own."""
    return _numbers(torch) < (1, 13)
