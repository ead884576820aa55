"""What was undone, in words."""

import os
from collections.abc import Collection, Iterator, Sequence

from torchleak.undo.restore import Outcome
from torchleak.undo.shelf import DAYS_SET_ASIDE

_MOST_NAMES = 3
PARTLY_SEEN = (
    "On this system, or under this launcher, only what Python, torch and safetensors write can be "
    "undone, and not what other libraries or commands do."
)


def undone_line(outcomes: Sequence[Outcome]) -> str:
    """Empty where the program changed nothing."""
    put_back = {path for each in outcomes for path in each.put_back}
    taken = {path for each in outcomes for path in each.taken_away}
    dropped = {path for each in outcomes for path in each.dropped}
    shelves = dict.fromkeys(folder for each in outcomes for folder in each.set_aside_in)
    parts = [f"put back {_names(put_back)}"] if put_back else []
    parts += [f"took away {_names(taken)}"] if taken else []
    if parts and shelves:
        where = " and ".join(shelves)
        parts.append(f"what the program wrote is set aside for {DAYS_SET_ASIDE} days in {where}")
    parts += [f"the disk had no room to set aside {_names(dropped)}"] if dropped else []
    return "; ".join(parts)


def warnings_about_others(outcomes: Sequence[Outcome]) -> Iterator[str]:
    first = {}
    for outcome in reversed(outcomes):
        first.update(outcome.left_to_others)
    for path, original in sorted(first.items()):
        where = f" As it was before the run, it is in {original}" if original else ""
        yield f"Not undone: another process also wrote {_shown(path)}, and that stays.{where}"


def _names(paths: Collection[str]) -> str:
    """A folder stands for what is in it."""
    tops = sorted(_shown(path) for path in paths if os.path.dirname(path) not in paths)
    more = f" and {len(tops) - _MOST_NAMES:,} more" if len(tops) > _MOST_NAMES else ""
    return ", ".join(tops[:_MOST_NAMES]) + more


def _shown(path: str) -> str:
    try:
        return path.removeprefix(os.getcwd() + os.sep)
    except OSError:
        return path
