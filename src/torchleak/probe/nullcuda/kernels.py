"""Triton's kernels, hand-written or inductor's, are neither compiled nor run.

Their callers allocate all that they work on, so the code around them is real. Triton is patched
as it is imported, and nothing here starts CUDA. Tested on torch 2.1.2, 2.8.0 and 2.16.0.
"""

from __future__ import annotations

import os
import sys
from types import FrameType, SimpleNamespace
from typing import Any, Callable

from torchleak.probe.nullcuda.runtime import runtime
from torchleak.probe.origin import origin_of
from torchleak.probe.program.compiler import hide
from torchleak.probe.program.imports import after_import

# Every candidate takes as long, so a tuner keeps its first: for a matrix product, cuBLAS's.
_MILLISECONDS = 1.0
_TUNERS_BUFFER_BYTES = 256 << 20  # with which Triton's tuner empties the GPU's cache
# An A100's, like the limits in device.c. Clocks are in kHz.
_PROPERTIES = {
    "max_shared_mem": 163 << 10,
    "max_num_regs": 65536,
    "multiprocessor_count": 108,
    "warpSize": 32,
    "sm_clock_rate": 1_410_000,
    "mem_clock_rate": 1_593_000,
    "mem_bus_width": 5120,
}
_SETTINGS = {
    # Such processes would have nothing to do, and take a torch each.
    "compile_threads": 1,
    "autotune_in_subproc": False,
    # Made-up times would favour every fusion, and so less memory than a GPU may take.
    "benchmark_epilogue_fusion": False,
    "benchmark_template_fusion": False,
}


class Kernel:
    """Stands for a compiled kernel, with what callers read to size their grids."""

    n_regs, n_spills, shared = 32, 0, 1024
    metadata = SimpleNamespace(shared=shared, num_warps=4, num_stages=1, num_ctas=1)

    def run(self, *arguments: Any, **options: Any) -> Kernel:
        runtime().nullcuda_launch()
        return _KERNEL

    def __getitem__(self, grid: object) -> Callable[..., Kernel]:
        return self.run

    def precompile(self, *arguments: Any, **options: Any) -> None:
        pass

    _init_handles = precompile


_KERNEL = Kernel()


def stand_in() -> None:
    hide(Kernel.run, _launch, _time_candidate)
    for module, patch in {
        "triton.runtime.jit": _patch_launches,
        "triton.runtime.autotuner": _replacing("Autotuner", _bench=_time_candidate),
        "triton.runtime.driver": _patch_driver,
        "triton.backends.nvidia.driver": _patch_driver,
        "triton.backends": _patch_unnamed_driver,
        "triton.testing": _patch_clock,
        "torch.utils._triton": _patch_hash,
        "torch._inductor.config": _apply_settings,
        "torch._inductor.async_compile": _replacing("AsyncCompile", triton=_compile),
        "torch._inductor.codecache": _replacing("AsyncCompile", triton=_compile),
        "torch._inductor.runtime.triton_heuristics": _patch_inductors_tuner,
        "torch._inductor.triton_heuristics": _patch_inductors_tuner,
        "torch._inductor.runtime.benchmarking": _patch_benchmarkers,
        "torch._inductor.runtime.runtime_utils": _patch_benchmarkers,
        "torch._inductor.utils": _patch_benchmarkers,
        "torch._inductor.autotune_process": _replacing(
            "TritonBenchmarkRequest", benchmark=_time, precompile=Kernel.precompile
        ),
    }.items():
        after_import(module, patch)


def call_if_triton_is_missed(report: Callable[[], object]) -> None:
    """With a GPU it comes with torch, so even a program that can do without it would use it."""

    def patch_inductor(module: Any) -> None:
        compile_fx = module.compile_fx

        def compile_with_triton(*arguments: Any, **options: Any) -> Any:
            if "triton" not in sys.modules and sys.modules["torch"].cuda.is_initialized():
                __import__("triton")
            return compile_fx(*arguments, **options)

        module.compile_fx = compile_with_triton

    sys.meta_path.append(_LastFinder(report))
    after_import("torch._inductor.compile_fx", patch_inductor)


class _LastFinder:
    def __init__(self, report: Callable[[], object]) -> None:
        self._report = report

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "triton" and _is_wanted_by(sys._getframe(1)):
            later = sys.meta_path[sys.meta_path.index(self) + 1 :]  # as of an editable install
            if not any(finder.find_spec(name, None) for finder in later):
                self._report()


def _is_wanted_by(frame: FrameType | None) -> bool:
    """torch tries it in any program with an optimizer, and libraries list what is installed."""
    is_import = False
    while frame and str(frame.f_globals.get("__name__")).startswith(
        ("importlib", "_frozen_importlib")
    ):
        is_import |= frame.f_code.co_name == "_find_and_load"
        frame = frame.f_back
    if frame is None or str(frame.f_globals.get("__name__")).partition(".")[0] == "torch":
        return False
    return is_import or origin_of(frame.f_code.co_filename) == "user"


def _replacing(class_name: str, **methods: Callable[..., Any]) -> Callable[[Any], None]:
    def patch(module: Any) -> None:
        for name, method in methods.items() if hasattr(module, class_name) else ():
            setattr(getattr(module, class_name), name, method)

    return patch


def _compile(*arguments: Any, **options: Any) -> Kernel:
    return _KERNEL


def _time(*arguments: Any, **options: Any) -> float:
    return _MILLISECONDS


def _launch(function: Any, /, *arguments: Any, **options: Any) -> Kernel:
    for hook in getattr(function, "pre_run_hooks", ()):
        hook(*arguments, **{k: v for k, v in options.items() if k not in ("grid", "warmup")})
    return _KERNEL if options.get("warmup") else _KERNEL.run()


def _time_candidate(tuner: Any, /, *arguments: Any, **options: Any) -> list[float]:
    """Takes the memory that Triton's own trial does."""
    import torch

    held = [torch.empty(_TUNERS_BUFFER_BYTES, dtype=torch.uint8, device="cuda")]
    named = {**tuner.nargs, **options}
    held += [named[name].clone() for name in getattr(tuner, "restore_value", None) or ()]
    return [_MILLISECONDS] * 3


def _patch_launches(module: Any) -> None:
    module.JITFunction.run = _launch
    module.JITFunction._make_launcher = lambda function: _KERNEL.run  # before Triton 2.2


def _patch_driver(module: Any) -> None:
    """Its helper would be compiled against NVIDIA's driver."""

    def start(helper: Any) -> None:
        helper.get_device_properties = lambda device: dict(_PROPERTIES)

    _replacing("CudaUtils", __init__=start)(module)


def _patch_unnamed_driver(module: Any) -> None:
    """Triton 3.0 to 3.2 load a backend from its file, past the import system."""
    if backend := module.backends.get("nvidia"):
        _patch_driver(SimpleNamespace(**backend.driver.__init__.__globals__))


def _patch_clock(module: Any) -> None:
    module.nvsmi = lambda names: [_PROPERTIES["sm_clock_rate"] // 1000 for _ in names]


def _patch_hash(module: Any) -> None:
    module.triton_hash_with_backend = lambda: "NULLCUDA"  # it would read all of Triton


def _apply_settings(config: Any) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    for name, value in _SETTINGS.items():
        # Newer releases keep what is set for one thread, and backward compiles on another.
        if hasattr(entry := config._config.get(name), "default"):
            entry.default = value
        elif name in config._config:
            setattr(config, name, value)


def _patch_inductors_tuner(module: Any) -> None:
    def precompile(tuner: Any, *arguments: Any, **options: Any) -> None:
        tuner.launchers = [_KERNEL]

    _replacing("CachingAutotuner", precompile=precompile, run=Kernel.run)(module)


def _patch_benchmarkers(module: Any) -> None:
    for name, value in list(vars(module).items()):
        if name in ("do_bench", "do_bench_gpu", "do_bench_using_profiling"):
            setattr(module, name, _time)
        elif name.endswith("Benchmarker"):
            value.benchmark_gpu = value.benchmark_gpu_with_cuda_graph = _time
