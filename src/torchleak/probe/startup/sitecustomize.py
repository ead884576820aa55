"""The way into a Python where torchleak is not installed.

On PYTHONPATH, it starts the probe in every Python process of a program. Run by path, it is the
fork server.
"""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _load_package() -> None:
    import importlib.util

    # By location, since our site-packages on the path would shadow the interpreter's own.
    folder = os.path.dirname(os.path.dirname(_FOLDER))
    spec = importlib.util.spec_from_file_location(
        "torchleak", os.path.join(folder, "__init__.py"), submodule_search_locations=[folder]
    )
    assert spec is not None and spec.loader is not None
    sys.modules["torchleak"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["torchleak"])


def _attach(folder: str) -> None:
    from torchleak.probe.channel import read_job
    from torchleak.probe.trial import join_trial

    join_trial(read_job(folder).guard, folder)
    from torchleak.probe.program.trial_attachment import attach

    attach(folder)


def _stop_out_of_reach() -> None:
    """This process belongs to a trial run, but a launcher has put it on another machine."""
    if os.path.isdir(os.environ["TORCHLEAK_PROBE"]):
        return
    said = "torchleak: a process on " + os.uname()[1] + " is out of reach, and is not measured"
    if os.environ.get("TORCHLEAK_UNDOES"):
        said += "; nor could its writes be undone, so run it on one machine, or add --keep-writes"
    sys.stderr.write(said + "\n")
    if os.environ.get("TORCHLEAK_UNDOES"):
        os._exit(125)


def _import_the_one_that_this_hides() -> None:
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(_FOLDER)]
if __name__ == "__main__":
    if sys.version_info < (3, 8):  # noqa: UP036
        sys.exit("torchleak measures Python 3.8 and later; pass a newer one to --python")
    _load_package()
    from torchleak.probe.server import main

    main(*sys.argv[1:])
else:
    try:
        if sys.version_info >= (3, 8) and os.path.isdir(os.environ.get("TORCHLEAK_PROBE", "")):
            _load_package()
            _attach(os.environ["TORCHLEAK_PROBE"])
        elif os.environ.get("TORCHLEAK_JOURNAL") and os.environ.get("TORCHLEAK_PROBE"):
            _stop_out_of_reach()
    finally:
        _import_the_one_that_this_hides()
