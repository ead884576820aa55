"""The `torchleak` command: finds the subcommand and turns failures into one message."""

import argparse
import errno
import importlib
import signal
import sys
from collections.abc import Sequence

from torchleak.cli.console import flush_or_discard, notify, open_streams, show_progress_log
from torchleak.cli.undoing import run_with_undoing, undo_what_was_abandoned
from torchleak.support.errors import TorchleakError

# Each is a module here with `add_arguments(parser)` and `run(options) -> int`. Only the chosen one
# is imported, which keeps asv and matplotlib out of a quick `check` or `list`.
COMMANDS = {
    "check": "say whether a scenario or script leaks",
    "watch": "run a job once, to its own end, and warn before it runs out of memory",
    "replay": "judge a saved trace again, without the program",
    "explain": "show which line allocates the kept memory, and who holds it",
    "peak": "show what fills the device at the peak, and what fits",
    "bisect": "find the releases that have a leak, and what to pin",
    "run": "measure the catalogue on releases, store the results and publish the site",
    "list": "show the catalogue, or what is known to leak in a release",
    "compare": "show what changed between two releases or builds, in the catalogue or your program",
    "publish": "build the site from stored results",
    "preview": "serve the site on this machine",
    "merge": "join results folders",
    "envs": "list and prune the cached environments",
}
_TAKES_SCRIPT_ARGUMENTS = ("check", "explain", "bisect", "peak", "watch", "compare")


def main(argv: Sequence[str] | None = None) -> int:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # not if it is ignored, as under nohup
            signal.signal(number, signal.default_int_handler)
    open_streams()
    show_progress_log()
    try:
        undo_what_was_abandoned()
        options = _parse(list(sys.argv[1:] if argv is None else argv))
        exit_code: int = (run_with_undoing if "keep_writes" in options else options.run)(options)
        sys.stdout.flush()
    except TorchleakError as error:
        notify(f"torchleak: {error}")
        return error.exit_code
    except KeyboardInterrupt:
        notify("torchleak: interrupted. Finished measurements are kept; run it again to resume.")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as error:
        notify(f"torchleak: {_describe(error)}")
        return TorchleakError.exit_code
    except Exception:
        # A bug of ours must not exit 1, which callers read as "it leaks".
        sys.excepthook(*sys.exc_info())
        return TorchleakError.exit_code
    finally:
        flush_or_discard(sys.stdout)
        flush_or_discard(sys.stderr)
    return exit_code


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="torchleak",
        description="Is it a leak, whose is it, and which PyTorch release should you pin?",
    )
    if argv[:1] == ["--version"]:
        from importlib.metadata import version

        parser.add_argument("--version", action="version", version=version("torchleak"))
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, description=summary)
    if not argv or argv[0] not in COMMANDS:
        return parser.parse_args(argv)
    name, words = argv[0], argv[1:]
    command, parser = importlib.import_module(f"torchleak.cli.{name}"), commands.choices[name]
    command.add_arguments(parser)
    options = argparse.Namespace(run=command.run, script_arguments=[])
    if "--" in words and name in _TAKES_SCRIPT_ARGUMENTS:
        split = words.index("--")
        words, options.script_arguments = words[:split], words[split + 1 :]
    return parser.parse_intermixed_args(words, options)


def _describe(error: OSError) -> str:
    place = f" at {error.filename}" if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"the disk is full{place}. Finished measurements are kept: free some space "
            "(see `torchleak envs`) and run the command again."
        )
    return f"{error.strerror or error}{place}. Check the path and its permissions."
