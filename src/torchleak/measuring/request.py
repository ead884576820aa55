"""One measurement to be taken, and the conditions that it is taken under."""

import hashlib
import os
from dataclasses import dataclass, field

from torchleak.environments.gpu_driver import has_nvidia_driver
from torchleak.measuring.process_tree import default_memory_cap
from torchleak.measuring.undoing import Undoing
from torchleak.protocol.jobs import Step
from torchleak.records.model import Key
from torchleak.support.errors import UsageError
from torchleak.targets.target import Target
from torchleak.trace.model import Limits, Policy
from torchleak.trace.outcomes import METHOD

# Variables that change how PyTorch allocates: under them a result is not a standard one.
_ALLOCATOR_VARIABLES = (
    "PYTORCH_ALLOC",
    "PYTORCH_CUDA_ALLOC",
    "PYTORCH_NO_CUDA_MEMORY",
    "PYTORCH_MPS_",
    "PYTORCH_JIT",
    "CUBLAS_WORKSPACE",
    "ONEDNN_PRIMITIVE",
    "DNNL_PRIMITIVE",
    "LRU_CACHE_CAPACITY",
    "LD_PRELOAD",
    "DYLD_INSERT_LIBRARIES",
    "MALLOC_",
    "GLIBC_TUNABLES",
    "TORCHDYNAMO_",
    "TORCH_COMPILE_",
)


@dataclass(frozen=True)
class Request:
    target: Target
    device: str = "auto"
    """`auto` is whichever a program uses. For a scenario it becomes cpu."""
    variant: str | None = None
    """None becomes the target's default."""
    size: str | None = None
    """None means the target's default on this device."""
    capacity: int | None = None
    limits: Limits = field(default_factory=Limits)
    threads: int | None = None
    """None leaves a program its own. For a scenario it becomes 1."""
    timeout: float | None = None
    memory_cap: int | None = None
    segments: bool = False
    """Also fetch the allocator's segments, for a plot."""
    drive: str | None = None
    """A shell command that sends a server its traffic."""
    tolerate: int | None = None
    """Bytes of growth a step that pass."""
    gpus: int | None = None
    """How many nullcuda simulates. None is one, or as many as the program's launcher starts."""
    is_watched: bool = False
    undoing: Undoing = field(default_factory=Undoing, compare=False, repr=False)
    """Shared by every request that is made from this one."""

    def __post_init__(self) -> None:
        if self.target.kind == "scenario":
            object.__setattr__(self, "device", "cpu" if self.device == "auto" else self.device)
            object.__setattr__(self, "threads", self.threads or 1)
        known = self.target.variants
        if self.variant is None:
            object.__setattr__(self, "variant", self.target.default_variant)
        elif self.variant not in known:
            choices = f"choose from {', '.join(known)}" if known else "it declares no VARIANTS"
            raise UsageError(f"{self.target.name} has no variant {self.variant!r}; {choices}")
        if self.capacity is not None and self.device != "nullcuda":
            raise UsageError("--capacity sizes the stand-in GPU; add --device nullcuda")
        if self.gpus is not None and self.device != "nullcuda":
            raise UsageError("--gpus is the number of stand-in GPUs; add --device nullcuda")

    @property
    def chosen_size(self) -> str:
        return self.size or self.target.default_size(self.device)

    @property
    def step_timeout(self) -> float:
        """Wall-clock seconds that set-up or any one step may take."""
        return self.timeout or max(20.0, 10 * self.limits.budget)

    @property
    def policy(self) -> Policy:
        target = self.target
        return Policy(
            "watch" if self.is_watched else "catalogue" if target.catalogued else "check",
            self.limits,
            self.tolerate,
            is_step_named=bool(target.step.source),
            is_command=target.kind == "command",
            patience=0 if target.kind == "scenario" else self.step_timeout,
            memory_cap=self.cap,
        )

    @property
    def probed_device(self) -> str:
        """Not every GPU can be hidden, so a program is followed to one on cpu too."""
        return "auto" if self.device == "cpu" and self.target.kind != "scenario" else self.device

    @property
    def cap(self) -> int | None:
        """None is as much as the machine can hold."""
        return self.memory_cap or (default_memory_cap() if self.target.kind == "scenario" else None)

    def key(self, release: str | None, **overrides: str | None) -> Key:
        what = self.target.name, self.variant, self.device, release, self.target.version
        return Key(*what, METHOD, self.settings(**overrides), self.chosen_size)

    def settings(self, **overrides: str | None) -> str:
        """Empty under the standard conditions, the only ones that enter the history."""
        target = self.target
        is_program = target.kind != "scenario"
        unusual = {
            # A record names the device that was used, which follows from these two.
            "device": is_program and (self.device, has_nvidia_driver()),
            "size": self.chosen_size != target.default_size(self.device) and self.size,
            "capacity": self.capacity,
            "gpus": self.gpus,
            "limits": self.limits != Limits() and self.limits,
            "threads": (is_program or self.threads != 1) and self.threads,
            "memory_cap": self.memory_cap,
            "arguments": target.arguments,
            "requirements": sorted(target.requirements),
            "step": target.step != Step() and target.step,
            "drive": self.drive,
            "tolerate": self.tolerate,
            "path": not target.catalogued and str(target.path),
            "variables": sorted(
                v for v in os.environ.items() if v[0].startswith(_ALLOCATOR_VARIABLES)
            ),
            **overrides,
        }
        differences = sorted((name, value) for name, value in unusual.items() if value)
        return hashlib.sha256(ascii(differences).encode()).hexdigest()[:12] if differences else ""
