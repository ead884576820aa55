"""Why a peak is an estimate, in words."""

from torchleak.peak.certainty import place
from torchleak.peak.model import Peak
from torchleak.protocol.peak import Doubt, Guess, Profile
from torchleak.support.units import format_bytes

_LINES_NAMED = 4
DOUBTS: dict[Doubt, str] = {
    "read_back": "the program read values back that nullcuda made up, and a branch or a size that "
    "follows from them is not real",
    "value_shapes": "a shape that depends on values was given its largest size",
    "cudnn": "on a GPU, the workspaces of cuDNN and of libraries like it could raise the peak",
    "cufft": "on a GPU, cuFFT would add a workspace for its transforms",
    "unsized_workspace": "on a GPU, a factorisation or a CTC loss would add a workspace, which may "
    "be several times its input",
    "unimplemented": "it made calls that nullcuda does not implement, and they failed",
    "tensors_only": "on cpu its parts are the tensors that operators return; all else that the "
    "host holds is known only as a total",
    "sampled": "mps gives only totals, and they are read as each module begins and ends",
    "resident": "before torch 2.2, cpu gives only a total: how far resident memory rose after the "
    "import",
    "events_lost": "the allocator's history has gaps: the total is right, its parts may not be",
}


def reasons_to_doubt(peak: Peak) -> dict[Doubt, str]:
    profiles, guesses = _profiles(peak), guesses_of(peak)
    least, most = max((each.convolution_workspace for each in profiles), default=(0, 0))
    details: dict[Doubt, str] = {
        "read_back": _places([guess for guess in guesses if guess.kind != "largest"]),
        "value_shapes": _places([guess for guess in guesses if guess.kind == "largest"]),
        "cudnn": f" by {format_bytes(least)} to {format_bytes(most)}" if most else "",
    }
    doubts = sorted({doubt for profile in profiles for doubt in profile.doubts})
    return {doubt: DOUBTS[doubt] + details.get(doubt, "") for doubt in doubts}


def guesses_of(peak: Peak) -> list[Guess]:
    """The user's own lines first."""
    found = dict.fromkeys(guess for profile in _profiles(peak) for guess in profile.guesses)
    return sorted(found, key=lambda guess: not guess.site or guess.site.origin != "user")


def _profiles(peak: Peak) -> list[Profile]:
    return [run.profile for run in (peak, peak.with_room) if run and run.profile]


def _places(guesses: list[Guess]) -> str:
    places = list(dict.fromkeys(place(guess.site) for guess in guesses))
    more = f" and {len(places) - _LINES_NAMED} more" if len(places) > _LINES_NAMED else ""
    return f", at {', '.join(places[:_LINES_NAMED])}{more}" if places else ""
