"""Finds other packages' libraries that call CUDA, such as bitsandbytes' and flash-attn's."""

import mmap
import os
import re
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from torchleak.environments.linkage import library_name

# NVIDIA's own, which the runtime replaces, and large packages that never link them.
_PASSED_OVER = {"nvidia", "cuda", "triton", "torch", "numpy", "scipy", "sympy", "pandas"}
_DEPTH = 3
_SECTION_TABLE, _SECTION = struct.Struct("<40xQ10xHH"), struct.Struct("<4xI16xQQI")
_DYNAMIC, _NEEDED = 6, 1
_CUDA_LIBRARY = re.compile(
    r"cuda|cudart|cublas(Lt)?|cudnn|cufft|cufile|cupti|curand|cusolver(Mg)?|cusparse(Lt)?|cutensor"
    r"|nccl|nvcuvid|nvidia|nvjpeg|nvJitLink|nvperf|nvrtc|nvshmem|nvToolsExt"
)


def extensions_in(folders: Iterable[Path], cuda_version: int) -> Iterator[Path]:
    """Those built for this major version of CUDA: a wheel may carry one for each."""
    runtime = re.compile(rf"libcudart(-\w+)?\.so\.{cuda_version // 1000}\b")
    for folder in folders:
        for path in _shared_objects(str(folder), _DEPTH):
            if any(map(runtime.match, _needed_by(path))):
                yield Path(path)


def is_namesake(soname: str) -> bool:
    """Such as libcurl, which only begins like one of NVIDIA's."""
    return not _CUDA_LIBRARY.fullmatch(library_name(soname))


def _shared_objects(folder: str, depth: int) -> Iterator[str]:
    try:
        entries = list(os.scandir(folder))
    except OSError:
        return
    for entry in entries:
        if entry.name.endswith(".so"):
            yield entry.path
        elif entry.name == "__pycache__" or (depth == _DEPTH and entry.name in _PASSED_OVER):
            continue
        elif depth and entry.name.isidentifier() and entry.is_dir():
            yield from _shared_objects(entry.path, depth - 1)


def _needed_by(path: str) -> list[str]:
    """Every launch asks this of hundreds of files, for which pyelftools would take seconds."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as elf:
            if elf[:5] != b"\x7fELF\x02":
                return []
            table, step, count = _SECTION_TABLE.unpack_from(elf)
            sections = [_SECTION.unpack_from(elf, table + index * step) for index in range(count)]
            starts = [
                sections[strings][1] + value
                for kind, start, size, strings in sections
                if kind == _DYNAMIC
                for tag, value in struct.iter_unpack("<qQ", elf[start : start + size])
                if tag == _NEEDED
            ]
            return [elf[start : elf.find(b"\0", start)].decode() for start in starts]
    except (OSError, ValueError, IndexError, struct.error):
        return []
