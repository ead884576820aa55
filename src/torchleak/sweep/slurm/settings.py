"""`--slurm KEY=VALUE`: the options of sbatch that are the user's to choose."""

import re
from collections.abc import Mapping
from difflib import get_close_matches

from torchleak.support.errors import UsageError

Settings = Mapping[str, str]
"""An empty value stands for an option that takes none."""

# Not those that name a job, move its log or multiply its tasks: following it depends on them.
_KEYS = (
    "account",
    "begin",
    "comment",
    "constraint",
    "cpus-per-gpu",
    "cpus-per-task",
    "dependency",
    "exclude",
    "exclusive",
    "gpus",
    "gpus-per-node",
    "gpus-per-task",
    "gres",
    "hint",
    "licenses",
    "mail-type",
    "mail-user",
    "mem",
    "mem-per-cpu",
    "mem-per-gpu",
    "nice",
    "nodelist",
    "partition",
    "prefer",
    "qos",
    "reservation",
    "threads-per-core",
    "time",
    "tmp",
    "wckey",
)
_COUNT = "[1-9][0-9]*", "a whole number from 1"
_GPUS = r"([^:,]+:)?[0-9]+(,([^:,]+:)?[0-9]+)*", "a number, or a type and a number such as a100:1"
_SIZE = "[0-9]+([KMGT]B?)?", "a size such as 16G"
_FORMS = {
    "time": (
        "([0-9]+-)?[0-9]+(:[0-9]+){0,2}|infinite|unlimited",
        "minutes, HOURS:MINUTES:SECONDS or DAYS-HOURS",
    ),
    **dict.fromkeys(("cpus-per-gpu", "cpus-per-task", "threads-per-core"), _COUNT),
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-task"), _GPUS),
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu", "tmp"), _SIZE),
}


def parse_setting(text: str) -> tuple[str, str]:
    """What only the cluster knows, such as its partitions, is left for sbatch to judge."""
    typed, _, value = text.partition("=")
    key = typed.removeprefix("--").replace("_", "-")
    if key not in _KEYS:
        close = get_close_matches(key, _KEYS, n=1)
        way_out = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(_KEYS)}"
        raise UsageError(f"--slurm takes KEY=VALUE, and has no key {typed!r}; {way_out}")
    if key == "exclusive" and value.lower() in ("", "true", "yes", "1"):
        return key, ""
    pattern, form = _FORMS.get(key, (".+", "its value, on one line"))
    if not re.fullmatch(pattern, value, re.IGNORECASE):
        raise UsageError(f"--slurm {key}: {value!r} will not do; after {key}= write {form}")
    return key, value


def as_flags(settings: Settings) -> list[str]:
    return [f"--{key}={value}" if value else f"--{key}" for key, value in settings.items()]


def placement(settings: Settings) -> list[tuple[str, str]]:
    """Without the time limit, which one raises in order to resume."""
    return sorted(item for item in settings.items() if item[0] != "time")
