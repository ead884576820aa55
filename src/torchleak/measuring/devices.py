"""Whether a request's device is there, which one the program took, and which it wanted."""

from collections.abc import Collection, Iterator

from torchleak import nullcuda
from torchleak.environments.gpu_driver import why_cuda_is_absent, why_driver_is_too_old
from torchleak.measuring.request import Request
from torchleak.measuring.runner import AnyRunner
from torchleak.probe.libc import IS_DARWIN
from torchleak.protocol.gpus import on_one_machine
from torchleak.protocol.messages import AskedForCuda, Environment, OnDevice, PlaysRank, StartedCuda
from torchleak.releases.builds import Build


def device_used(job: AnyRunner, pids: Collection[int] = ()) -> str:
    """A GPU if any of these processes used one. Without `pids`, any of the job's."""
    if job.request.probed_device != "auto":
        return job.request.device
    for pid, message in job.messages:
        if isinstance(message, OnDevice) and (not pids or pid in pids):
            return message.name
    # A process that was killed before its first step could not say more.
    return "cuda" if job.killed_for and not pids and job.last(StartedCuda) else "cpu"


def gpus_simulated(job: AnyRunner) -> int | None:
    """None on any device but nullcuda."""
    if job.request.device != "nullcuda":
        return None
    ranks = max((each.ranks for each in job.all(PlaysRank)), default=1)
    return ranks if ranks > 1 else on_one_machine(job.request.gpus or 1)


def notes_on_device(job: AnyRunner) -> list[str]:
    """Where the program did not run on the device that it, or the user, asked for."""
    used, notes = device_used(job), []
    is_hidden = job.request.device == "cpu"
    if is_hidden and used != "cpu":
        notes.append(f"--device cpu could not hide {used} from the program, so that is measured.")
    notes += _about_ranks(job)
    asked = job.all(AskedForCuda)
    if asked and not job.last(StartedCuda):
        place = f" ({asked[0].place})" if asked[0].place else ""
        why = "which --device cpu hides" if is_hidden else "and there is none"
        notes.append(
            f"The program asked for CUDA{place}, {why}, so what it does only there was not "
            "measured. --device nullcuda stands in for a GPU, on Linux."
        )
        found = None if is_hidden else job.last(Environment)
        if found and (reason := why_driver_is_too_old(found.torch)):
            notes.append(f"The GPU is out of reach: {reason}.")
    return notes


def _about_ranks(job: AnyRunner) -> Iterator[str]:
    asked, count = job.request.gpus or 0, gpus_simulated(job) or 1
    if played := sorted({each.rank for each in job.all(PlaysRank)}):
        *others, last = map(str, played)
        named = f"ranks {', '.join(others)} and {last} were" if others else f"rank {last} was"
        rest = ", and the others taken to be like them" if len(played) < count else ""
        yield f"Of {count:,} ranks, {named} simulated{rest}."
    if count < asked:
        yield (
            f"The program had {count:,} of the {asked:,} GPUs that --gpus names: its launcher "
            "decides how many ranks there are. torchrun is taken to run on enough machines."
        )


def why_unsupported(request: Request, release: str | Build | None) -> str | None:
    """As far as can be told without installing anything. The probe has the last word."""
    target, device = request.target, request.device
    if not target.role_on(device):
        return f"{target.name} does not apply to {device}; it runs on {', '.join(target.devices)}"
    return why_absent(device, release)


def why_absent(device: str, release: str | Build | None = None) -> str | None:
    if device == "mps" and not IS_DARWIN:
        return "mps is absent: it needs a Mac"
    if device == "cuda" and (reason := why_cuda_is_absent(release)):
        return f"cuda is absent: {reason}"
    if device != "nullcuda":
        return None
    if isinstance(release, Build) and release.runtime in ("cpu", "rocm"):
        return f"nullcuda needs a CUDA build of torch, and {release} is none"
    return nullcuda.why_unavailable(str(release) if release else None)
