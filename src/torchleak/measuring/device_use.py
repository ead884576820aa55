"""Which device a program took, going by what its processes said, and whether it wanted another."""

from collections.abc import Collection

from torchleak.measuring.supervisor import Supervisor
from torchleak.protocol.messages import AskedForCuda, OnDevice, StartedCuda


def device_used(job: Supervisor, pids: Collection[int] = ()) -> str:
    """A GPU if any of these processes used one. Without `pids`, any of the job's."""
    if job.request.probed_device != "auto":
        return job.request.device
    for pid, message in job.messages:
        if isinstance(message, OnDevice) and (not pids or pid in pids):
            return message.name
    # A process that was killed before its first step could not say more.
    return "cuda" if job.killed_for and not pids and job.last(StartedCuda) else "cpu"


def notes_on_device(job: Supervisor) -> list[str]:
    """Where the program did not run on the device that it, or the user, asked for."""
    used, notes = device_used(job), []
    is_hidden = job.request.device == "cpu"
    if is_hidden and used != "cpu":
        notes.append(f"--device cpu could not hide {used} from the program, so that is measured.")
    asked = job.all(AskedForCuda)
    if asked and not job.last(StartedCuda):
        place = f" ({asked[0].place})" if asked[0].place else ""
        why = "which --device cpu hides" if is_hidden else "and there is none"
        notes.append(
            f"The program asked for CUDA{place}, {why}, so what it does only there was not "
            "measured. --device nullcuda stands in for a GPU, on Linux."
        )
    return notes
