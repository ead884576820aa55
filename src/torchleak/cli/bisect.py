"""`torchleak bisect`: the releases that have a fault, and what to pin."""

import argparse
import sys
from contextlib import ExitStack, closing
from typing import Any, get_args

from torchleak.bisection.answer import BisectionAnswer
from torchleak.bisection.axis import Axis
from torchleak.bisection.driver import Bisection
from torchleak.bisection.hints import shipped_hints
from torchleak.bisection.metrics import LeakMeasurer, MetricMeasurer, PeakMeasurer, TimeMeasurer
from torchleak.bisection.package_axis import open_package_axis, parse_package
from torchleak.bisection.search import ReleaseSearch
from torchleak.bisection.torch_axis import (
    OLDEST_BY_DEFAULT,
    TorchAxis,
    is_on_index,
    releases_to_search,
)
from torchleak.bisection.wheel_axis import WheelAxis
from torchleak.cli.console import notify, out, show
from torchleak.cli.options import add_request_options, read_request, read_torch
from torchleak.cli.verdicts import mask_for, open_archive, print_answer, show_workload_output
from torchleak.explain.investigation import explain
from torchleak.explain.model import Conclusion, Explanation
from torchleak.history.observation import Metric
from torchleak.measuring.request import Request
from torchleak.releases.spec import parse_spec, parse_version
from torchleak.releases.table import all_releases, version_key
from torchleak.report.bisection import answer_lines, as_json, progress
from torchleak.report.bisection_markdown import as_markdown, reported_release
from torchleak.support.errors import Unavailable, UsageError
from torchleak.trace.outcomes import FAULTS

# They change how the answer is stored or shown here, not what it is.
_LOCAL_OPTIONS = ("json", "markdown", "machine", "results", "fresh")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_request_options(parser)
    parser.add_argument("--markdown", action="store_true", help="print a report for a bug tracker")
    add = parser.add_argument_group("search").add_argument
    add("--good", metavar="VERSION", help="a release without the fault, older or newer than --bad")
    add("--bad", metavar="VERSION", help="a release with the fault")
    add(
        "--metric",
        choices=get_args(Metric),
        default="leak",
        help="a leak (default), or a peak or a time per step that is worse than the best release's",
    )
    add(
        "--package",
        metavar="NAME",
        help="search this package's releases and hold torch still; 'NAME>=2' narrows them",
    )
    add(
        "--torch",
        metavar="SPEC",
        help=f"the releases to consider (default: from {OLDEST_BY_DEFAULT}, or --good to --bad); "
        "with --package, the one to hold (default: as for check)",
    )
    add("--wheels", metavar="FOLDER|INDEX", help="search these dated builds, such as nightlies")
    add("--python", metavar="PATH", help="with --package: an interpreter that already has torch")
    add(
        "--every",
        choices=("minor", "release"),
        help="measure each minor release, or each release, even after a fault is found",
    )
    add("--fresh", action="store_true", help="ignore stored verdicts and the shipped history")


def run(options: argparse.Namespace) -> int:
    if options.json and options.markdown:
        raise UsageError("--json and --markdown both print to stdout; choose one")
    request = read_request(options)
    target = request.target
    with ExitStack() as held:
        answer = _bisect(options, request, held)
        explanation = _explain(answer) if options.markdown else None
    results = [each.result for each in answer.measured.values() if each.result]
    if answer.outcome == "nothing_ran" and results:
        show_workload_output(results[-1], target)
    # Someone else would repeat the search without the folder that the file lies in.
    is_shared = options.markdown and target.kind != "command" and not target.catalogued
    command = {**vars(options), "target": target.path.name if is_shared else options.target}
    by_peak = _words({**command, "metric": "peak"})
    if options.json:
        print_answer(as_json(answer, by_peak, mask_for(target)), request)
    elif options.markdown:
        report = as_markdown(answer, explanation, _words(command), by_peak, mask_for(target))
        sys.stdout.write(report)
    else:
        show(answer_lines(answer, by_peak, out.width))
    return 0


def _bisect(options: argparse.Namespace, request: Request, held: ExitStack) -> BisectionAnswer:
    target = request.target
    measurer = _open_measurer(options, request, held)
    axis, search = _open_axis(options, request, held)
    if not target.catalogued:
        notify(f"{target.name} will be run several times: on each release tried, and to confirm.")
    return Bisection(axis, measurer, lambda *each: notify(progress(*each))).run(search, request)


def _explain(answer: BisectionAnswer) -> Explanation | None:
    """A stored verdict has no readings to plan the traces by, so it is taken again."""
    release = reported_release(answer)
    if not (release and (result := answer.measured[release].result)):
        return None
    notify(f"Tracing the allocations on {answer.axis.package} {release}")
    try:
        with answer.axis.prepare(release, iter(())) as prepared, prepared.measurer() as measurer:
            if result.reused:
                result = measurer.verdict(prepared.request)
            if result.subject and result.record.verdict in FAULTS:
                return explain(prepared.request, measurer, result)
        cause = f"run again, its verdict was {result.record.verdict}"
    except Unavailable as error:
        cause = str(error)
    return Explanation(conclusion=Conclusion("unknown", f"It could not be traced: {cause}"))


def _open_measurer(
    options: argparse.Namespace, request: Request, held: ExitStack
) -> MetricMeasurer:
    if options.metric == "leak":
        return LeakMeasurer(open_archive(options, request.target), reuse=not options.fresh)
    if options.metric == "peak":
        return PeakMeasurer()
    if request.device == "nullcuda":
        raise UsageError("nullcuda computes nothing, so it has no time; choose another --device")
    return TimeMeasurer(held)


def _open_axis(
    options: argparse.Namespace, request: Request, held: ExitStack
) -> tuple[Axis, ReleaseSearch]:
    ends = options.good, options.bad
    if options.wheels is not None:
        if other := next((n for n in ("package", "torch", "python") if vars(options)[n]), None):
            raise UsageError(f"--wheels and --{other} both say what to search; choose one")
        wheels = WheelAxis(options.wheels, request, *ends)
        return wheels, ReleaseSearch(wheels.searched, wheels.good, wheels.bad, options.every, True)
    wanted = parse_package("torch" if options.package is None else options.package)
    if wanted.name != "torch":
        if options.torch is not None and options.python is not None:
            raise UsageError("--torch and --python both name the torch to hold; choose one")
        axis = held.enter_context(open_package_axis(wanted, read_torch(options), request))
        good, bad = (None if text is None else axis.release_named(text) for text in ends)
        return axis, ReleaseSearch(
            axis.releases_to_search(good, bad), good, bad, options.every, True
        )
    if options.python is not None:
        raise UsageError("--python has one torch; add --package NAME to search another's releases")
    if wanted.specifier:
        raise UsageError(f"name torch's releases with --torch '{wanted.specifier}'")
    good, bad = (None if text is None else _torch_release(text) for text in ends)
    chosen = None if options.torch is None else parse_spec(options.torch)
    releases = releases_to_search(chosen, good, bad)
    torch_axis = held.enter_context(closing(TorchAxis(request, releases)))
    hints = {} if options.fresh else shipped_hints(request, options.metric, releases)
    return torch_axis, ReleaseSearch(releases, good, bad, options.every, hints=hints)


def _torch_release(text: str) -> str:
    """One newer than the table may be out by now. Only the index can tell."""
    hint = "For another package's version, add --package NAME."
    try:
        release = parse_version(text)
    except UsageError as error:
        raise UsageError(f"{error} {hint}") from None
    last = all_releases()[-1].version
    if version_key(release) > version_key(last) and not is_on_index(release):
        raise UsageError(f"torch {release} is no release: the newest known is {last}. {hint}")
    return release


def _words(options: dict[str, Any]) -> list[str]:
    """The command line that has these options."""
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    words = ["torchleak", "bisect", *filter(None, [options["target"]])]
    for name, default in vars(parser.parse_args([])).items():
        if name == "requirements":
            words += [word for requirement in options[name] for word in ("--with", requirement)]
        elif name == "keep_writes":
            words += ["--keep-writes"] * options[name]
        elif options[name] != default and name not in ("target", *_LOCAL_OPTIONS):
            words += [f"--{name.replace('_', '-')}", str(options[name])]
    return [*words, "--", *options["script_arguments"]] if options["script_arguments"] else words
