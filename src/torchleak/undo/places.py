"""Which folders hold caches, temporary files, or nothing that is a file at all."""

from __future__ import annotations

import getpass
import os
import re
import tempfile
from typing import Iterable, Mapping, NamedTuple, Sequence

_IN_THE_CACHE_HOME = (
    *("huggingface", "torch", "torch_extensions", "clip", "whisper", "modelscope", "kagglehub"),
    *("pip", "uv", "numba", "matplotlib", "fontconfig", "vllm", "flashinfer"),
)
_IN_THE_HOME = (
    *(".triton", ".nv", ".keras/datasets", ".keras/models", ".matplotlib", ".cupy"),
    *("nltk_data", "scikit_learn_data", "tensorflow_datasets"),
)
_CACHE_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_DATASETS_CACHE", "HF_XET_CACHE"),
    *("HF_MODULES_CACHE", "TRANSFORMERS_CACHE", "SENTENCE_TRANSFORMERS_HOME", "TORCH_HOME"),
    *("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"),
    *("NLTK_DATA", "TIKTOKEN_CACHE_DIR", "NUMBA_CACHE_DIR", "MPLCONFIGDIR", "PIP_CACHE_DIR"),
    *("UV_CACHE_DIR", "PYTHONPYCACHEPREFIX"),
)
_SHARED_MEMORY = "/dev/shm"
_PARTS_OF_A_DOWNLOAD = (".incomplete", ".part", ".partial", ".lock")
_INSTALLED = re.compile(r"/(?:site|dist)-packages/|/lib(?:64)?/python3")
_BYTECODE = re.compile(r"/__pycache__(?:/[^/]+\.pyc(?:\.\d+)?)?$")
_FRESH_BYTECODE = re.compile(r"/__pycache__/[^/]+\.pyc\.\d+$")
_TEMPORARY_NAME = re.compile(r"(?:tmp|pymp-|torchelastic_)[a-z0-9_]{8}[^/]*")


class Places(NamedTuple):
    ours: Sequence[str]
    """torchleak's own code and environments."""
    library_caches: Sequence[str]
    cache_homes: Sequence[str]
    """Such as ~/.cache, where some programs also keep their checkpoints."""
    temporary: str

    def is_ignored(self, path: str) -> bool:
        if path.startswith(("/proc/", "/sys/", "/dev/")):
            return not is_under(path, [_SHARED_MEMORY])
        if _BYTECODE.search(path):
            return self.is_installed(path)
        # A resumed download is appended to and renamed. Undoing that would cut the whole file.
        return path.endswith(_PARTS_OF_A_DOWNLOAD) and self.is_cache(path)

    def is_installed(self, path: str) -> bool:
        return bool(_INSTALLED.search(path)) or is_under(path, self.ours)

    def is_cache(self, path: str) -> bool:
        return is_under(path, self.library_caches) or is_under(path, self.cache_homes)

    def is_fresh_bytecode(self, path: str) -> bool:
        """The temporary name under which an import writes it, beside the user's own code."""
        if not _FRESH_BYTECODE.search(path):
            return False
        return not self.is_installed(path) and not is_under(path, self.library_caches)

    def scratch_root(self, path: str) -> str | None:
        """The shared-memory segment, bytecode folder or randomly named temporary that a path is."""
        if os.path.dirname(path) == _SHARED_MEMORY or path.endswith("/__pycache__"):
            return path
        inside = path.startswith(self.temporary + os.sep)
        name = inside and _TEMPORARY_NAME.match(path, len(self.temporary) + 1)
        return path[: name.end()] if name else None


def find_places(variables: Mapping[str, str], ours: Iterable[str]) -> Places:
    """A cache that holds the current folder is none: the project is never left changed."""
    home, temporary = os.path.expanduser("~"), os.path.realpath(tempfile.gettempdir())
    homes = [variables.get("XDG_CACHE_HOME"), f"{home}/.cache", f"{home}/Library/Caches"]
    named = [
        *(f"{folder}/{name}" for folder in homes if folder for name in _IN_THE_CACHE_HOME),
        *(f"{home}/{name}" for name in _IN_THE_HOME),
        *map(variables.get, _CACHE_VARIABLES),
        f"{temporary}/torchinductor_{_user()}",
        f"{temporary}/data-gym-cache",  # tiktoken's
    ]

    def real(folders: Iterable[str | None]) -> list[str]:
        resolved = (os.path.realpath(os.path.expanduser(each)) for each in folders if each)
        return sorted({each for each in resolved if not is_under(os.getcwd(), [each])})

    return Places([*map(os.path.realpath, ours)], real(named), real(homes), temporary)


def is_under(path: str, folders: Iterable[str]) -> bool:
    """Or is one of them."""
    return (path + os.sep).startswith(tuple([each.rstrip(os.sep) + os.sep for each in folders]))


def _user() -> str:
    """As Inductor names its folder."""
    try:
        return re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        return f"uid_{os.getuid()}"
