"""Tells of what a command has undone, however the command ends."""

import argparse

from torchleak.cli.console import notify, say
from torchleak.measuring.undoing import NotUndone, Undoing, recover
from torchleak.report.undoing import PARTLY_SEEN, undone_line, warnings_about_others


def run_with_undoing(options: argparse.Namespace) -> int:
    """For the commands that run a user's program."""
    options.undoing = Undoing(keeps_writes=options.keep_writes)
    is_prose = False
    try:
        exit_code: int = options.run(options)
        is_prose = not getattr(options, "json", True) and not getattr(options, "markdown", False)
        return exit_code
    finally:
        tell_what_was_undone(options.undoing, with_the_answer=is_prose)


def undo_what_was_abandoned() -> None:
    for outcome in recover():
        if isinstance(outcome, NotUndone):
            notify(f"torchleak: after a run that was cut short, {outcome}")
            continue
        if line := undone_line([outcome]):
            notify(f"torchleak: a run that was cut short is now undone: {line}")
        for warning in warnings_about_others([outcome]):
            notify(f"torchleak: {warning}")


def tell_what_was_undone(undoing: Undoing, *, with_the_answer: bool) -> None:
    tell = say if with_the_answer else notify
    for reason in dict.fromkeys(undoing.refusals):
        notify(f"The program was ended: {reason}.")
    if line := undone_line(undoing.outcomes):
        tell(f"Undone (--keep-writes would not): {line}")
    for warning in warnings_about_others(undoing.outcomes):
        tell(warning)
    if undoing.lacks_kernel:
        notify(PARTLY_SEEN)
