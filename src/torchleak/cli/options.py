"""Options that several commands share, and the types of their values."""

import argparse
import importlib.util
import math
import os
import shutil
import sys
from collections.abc import Callable, Collection
from pathlib import Path

from torchleak.cli.folders import add_results_option
from torchleak.cli.verdicts import mask_for
from torchleak.measuring.measurer import Torch
from torchleak.measuring.request import Request
from torchleak.protocol.gpus import MOST_GPUS
from torchleak.releases.spec import parse_torch
from torchleak.releases.table import newest
from torchleak.support.errors import UsageError
from torchleak.support.units import MIB, parse_bytes
from torchleak.targets.command import python_of
from torchleak.targets.load import load_target
from torchleak.targets.step import HOOKS, parse_step
from torchleak.targets.target import DEVICES, SIZES
from torchleak.trace.model import Limits
from torchleak.verdict.thresholds import MIN_STEPS

_MOST_STEPS, _MOST_PROCESSES = 1_000_000, 1 << 22


def add_request_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "target",
        nargs="?",
        metavar="TARGET",
        help="a scenario's name, or a file whose arguments follow --; without it, what follows -- "
        "is a command",
    )
    add_program_options(parser)
    add("--variant", help="default: the scenario's first")
    add("--size", choices=SIZES, help="default: the scenario's own for the device")
    add(
        "--loop",
        metavar="[FILE:]LINE",
        help="the loop whose iteration is a step; 0 repeats the whole script",
    )
    add("--drive", metavar="COMMAND", help="a shell command that sends a server its requests")
    add(
        "--with",
        dest="requirements",
        action="append",
        default=[],
        metavar="PACKAGE",
        help="another package that the program needs; repeatable",
    )
    add("--keep-writes", action="store_true", help="leave the files that the program changes")
    add("--json", action="store_true", help="print one JSON object")
    add_machine_option(parser)
    add_results_option(parser)
    add = parser.add_argument_group("limits").add_argument
    add(
        "--budget",
        type=positive_seconds,
        default=Limits.budget,
        metavar="SECONDS",
        help="follow growth this long (default: %(default)g)",
    )
    add(
        "--steps",
        type=whole_number(MIN_STEPS),
        metavar="N",
        help=f"and for this many steps (default: {Limits.max_steps})",
    )
    add(
        "--min-steps",
        type=whole_number(0),
        default=0,
        metavar="N",
        help="run this many, past the budget too, even if nothing grows",
    )
    add(
        "--timeout",
        type=positive_seconds,
        metavar="SECONDS",
        help="longest wait for set-up or one step (default: 10 budgets)",
    )
    add(
        "--memory-cap",
        type=memory_size,
        metavar="SIZE",
        help="stop the workload here (default: when the machine is about to run out; half of RAM "
        "for a scenario)",
    )
    add("--tolerate", type=any_size, metavar="SIZE", help="growth per step that passes, as in 2KiB")
    add(
        "--threads",
        type=whole_number(1),
        metavar="N",
        help="torch's threads (default: the program's own; 1 for a scenario)",
    )


def add_program_options(parser: argparse.ArgumentParser) -> None:
    """Those that `watch` has too."""
    add = parser.add_argument
    add(
        "--device",
        choices=("auto", *DEVICES),
        default="auto",
        help="default: auto, which is whichever the program uses, and cpu for a scenario",
    )
    add("--capacity", type=memory_size, metavar="SIZE", help="of nullcuda (default: 16GiB)")
    add(
        "--gpus",
        type=whole_number(1, MOST_GPUS),
        metavar="N",
        help="how many GPUs nullcuda simulates (default: one, or what the launcher starts)",
    )
    add(
        "--step",
        metavar="SOURCE",
        help=f"what ends a step: {', '.join(HOOKS)} or MODULE:FUNCTION (default: found as it runs)",
    )


def add_machine_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--machine", metavar="NAME", help="store results under this name")


def add_trace_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--save-trace", type=Path, metavar="FILE", help="keep the readings, for `torchleak replay`"
    )


def add_torch_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--torch",
        metavar="VERSION|WHEEL",
        help="a release or a wheel (default: the active interpreter's torch, else the newest)",
    )
    group.add_argument("--python", metavar="PATH", help="an interpreter that already has torch")


def other_option_given(
    options: argparse.Namespace,
    add_arguments: Callable[[argparse.ArgumentParser], None],
    allowed: Collection[str],
) -> str | None:
    """One that is not at its default, as the user writes it."""
    add_arguments(parser := argparse.ArgumentParser(add_help=False))
    for action in parser._actions:
        if action.dest not in allowed and getattr(options, action.dest) != action.default:
            return str(next(iter(action.option_strings), action.metavar))
    return "the command after --" if options.script_arguments else None


def read_request(options: argparse.Namespace) -> Request:
    target = load_target(
        options.target,
        step=parse_step(options.step, options.loop),
        arguments=options.script_arguments,
        requirements=options.requirements,
    )
    mask_for(target)  # before anything of it is printed
    max_steps = options.steps or max(Limits.max_steps, options.min_steps)
    if options.min_steps > max_steps:
        raise UsageError("--min-steps is above --steps; raise --steps or leave it out")
    if options.drive is not None and target.kind == "scenario":
        raise UsageError(f"--drive is for a server, and {target.name} is a scenario; leave it out")
    return Request(
        target,
        options.device,
        options.variant,
        options.size,
        options.capacity,
        Limits(options.budget, max_steps, options.min_steps),
        options.threads,
        options.timeout,
        options.memory_cap,
        drive=options.drive,
        tolerate=options.tolerate,
        gpus=options.gpus,
        undoing=options.undoing,
    )


def read_torch(options: argparse.Namespace) -> Torch:
    if options.torch is not None:
        return parse_torch(options.torch)
    if options.python is not None:
        return find_python(options.python)
    if options.target is None:
        return python_of(options.script_arguments[0])
    return _active_python() or newest()


def find_python(text: str) -> Path:
    path = Path(text).expanduser()
    found = shutil.which(path / "bin" / "python" if path.is_dir() else os.path.expanduser(text))
    if not found:
        raise UsageError(f"{text!r} is not an interpreter; pass one like .venv/bin/python")
    return Path(found).absolute()  # not resolved: a venv's python is a link out of the venv


def _active_python() -> Path | None:
    """An activated environment first: torchleak itself may live elsewhere, as under pipx."""
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        prefix = os.environ.get(variable)
        installs = ("torch/version.py", "torch-*.dist-info", "torch.egg-link")
        if prefix and any(
            any(Path(prefix).glob(f"lib/python*/site-packages/{p}")) for p in installs
        ):
            return Path(prefix, "bin", "python")
    spec = importlib.util.find_spec("torch")
    return Path(sys.executable) if spec and spec.origin else None


def any_size(text: str) -> int:
    try:
        return parse_bytes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def memory_size(text: str) -> int:
    if (size := any_size(text)) < 2 * MIB:
        raise argparse.ArgumentTypeError(f"{text!r} is under 2 MiB; give a unit, as in 14GiB")
    return size


def positive_seconds(text: str) -> float:
    try:
        seconds = float(text.removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return seconds


def process_id(text: str) -> int:
    return whole_number(1, _MOST_PROCESSES)(text)


def whole_number(least: int, most: int = _MOST_STEPS) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or len(text) > 9 or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {least} to {most:,}"
            )
        return int(text)

    return parse
