"""What can be told about a request without installing anything. The probe has the last word."""

from torchleak import nullcuda
from torchleak.environments.gpu_driver import has_nvidia_driver
from torchleak.measuring.request import Request
from torchleak.probe.libc import IS_DARWIN


def why_unsupported(request: Request, release: str | None) -> str | None:
    target, device = request.target, request.device
    if not target.role_on(device):
        return f"{target.name} does not apply to {device}; it runs on {', '.join(target.devices)}"
    return why_absent(device, release)


def why_absent(device: str, release: str | None = None) -> str | None:
    if device == "mps" and not IS_DARWIN:
        return "mps is absent: it needs a Mac"
    if device == "cuda" and not has_nvidia_driver():
        return "cuda is absent: this machine has no NVIDIA driver; --device nullcuda needs no GPU"
    return nullcuda.why_unavailable(release) if device == "nullcuda" else None
