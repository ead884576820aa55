"""Gives back the disk that a wheel's GPU code takes. Without a GPU nothing reads it."""

import mmap
from contextlib import suppress
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from torchleak.environments.linkage import section_headers

# Where nvcc puts compiled kernels; the second holds those that are still to be linked.
_GPU_CODE = (".nv_fatbin", "__nv_relfatbin")


def drop_gpu_code(site_packages: Path) -> None:
    """Turn it into holes. Every file keeps its length and its addresses, and reads zeros there."""
    for library in (site_packages / "torch" / "lib").glob("*.so*"):
        # The environment works as well without: some file systems have no holes.
        with suppress(OSError, ELFError):
            _punch_holes(library)


def _punch_holes(library: Path) -> None:
    if library.is_symlink() or library.stat().st_nlink > 1:  # the bytes are someone else's too
        return
    with library.open("r+b") as stream:
        for name, _, start, size in list(section_headers(ELFFile(stream))):
            first = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE
            length = (start + size - first) // mmap.PAGESIZE * mmap.PAGESIZE
            if name in _GPU_CODE and length > 0:
                with mmap.mmap(stream.fileno(), length, offset=first) as pages:
                    pages.madvise(mmap.MADV_REMOVE)
