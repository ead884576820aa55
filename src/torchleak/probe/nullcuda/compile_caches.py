"""Keeps inductor and Triton to a cache in the job's folder, whichever the program names.

Timings that were made up here would choose the kernels of the user's next real run.
"""

from __future__ import annotations

import os
from typing import Any

from torchleak.probe.program.imports import after_import

# `cache_dir` has moved from release to release.
_HOMES_OF_CACHE_DIR = ("runtime.cache_dir_utils", "runtime.runtime_utils", "utils", "codecache")
_REMOTE_CACHES = ("RemoteCache", "RedisRemoteCacheBackend")


def redirect_to(folder: str) -> None:
    def made(*parts: str) -> str:
        os.makedirs(path := os.path.join(folder, *parts), exist_ok=True)
        return path

    def redirect_inductor(module: Any) -> None:
        for name in {"cache_dir", "default_cache_dir"} & vars(module).keys():
            setattr(module, name, made)
        if hasattr(module, "triton_cache_dir"):
            module.triton_cache_dir = lambda device: made("triton")

    def redirect_triton(module: Any) -> None:
        def open_cache(key: str) -> Any:
            cache = object.__new__(module.FileCacheManager)  # its __init__ makes the user's folder
            cache.key, cache.cache_dir = key, made("triton", key)
            cache.lock_path = os.path.join(cache.cache_dir, "lock")
            return cache

        module.get_cache_manager = open_cache

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
    os.environ["TRITON_CACHE_DIR"] = os.path.join(folder, "triton")
    for name in _HOMES_OF_CACHE_DIR:
        after_import(f"torch._inductor.{name}", redirect_inductor)
    after_import("torch._inductor.remote_cache", _empty_remote_caches)
    after_import("triton.runtime.cache", redirect_triton)


def _empty_remote_caches(module: Any) -> None:
    for cache in filter(None, map(vars(module).get, _REMOTE_CACHES)):
        cache.get = cache.put = lambda *arguments, **options: None
