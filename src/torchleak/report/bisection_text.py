"""A bisection's answer in words, shared by the terminal and Markdown. None comes from a user."""

from collections.abc import Iterator, Sequence

from torchleak.bisection.answer import BisectionAnswer, Confirmation
from torchleak.bisection.evidence import Evidence
from torchleak.history.change import Span, estimates_in
from torchleak.history.observation import Metric, Observation, ObservedFault
from torchleak.report import wording
from torchleak.report.costs import format_seconds
from torchleak.report.finding import run_name
from torchleak.report.peak_doubts import DOUBTS
from torchleak.report.wording import stretch
from torchleak.support.units import format_bytes

Fact = tuple[str, str]
"""A label and its text."""


def compare_link(answer: BisectionAnswer, older: str, newer: str) -> str | None:
    one, other = map(answer.axis.revision_of, (older, newer))
    return f"https://github.com/pytorch/pytorch/compare/{one}...{other}" if one and other else None


def subject(answer: BisectionAnswer) -> str:
    """Holds the target's name, so this one is the user's text."""
    request = answer.request
    torch = f" with torch {answer.axis.held_torch}" if answer.axis.held_torch else ""
    return run_name(request.target.name, request.variant, request.device) + torch


def pin_command(answer: BisectionAnswer) -> str:
    return f'pip install "{answer.axis.package}{answer.pin}"'


def searched(answer: BisectionAnswer) -> str:
    return stretch(answer.search.releases[0], answer.search.releases[-1])


def verdict_of(found: Observation) -> str:
    figure = found.estimate
    if found.ran_out:
        return "out of memory" + (f", needs {format_bytes(figure.value)}" if figure else "")
    if not figure:
        return wording.headline(found)
    if found.has_unseen_memory and not figure.has_known_noise:
        return f"{format_bytes(figure.value)} or more"
    if found.has_unseen_memory:
        return f"{format_bytes(figure.value)} to {format_bytes(figure.high)}"
    unsteady = f" (unsteady: ±{figure.spread:.0%})" * (not figure.is_steady)
    return _amount(found.metric, figure.value) + unsteady


def peak_change(answer: BisectionAnswer) -> str | None:
    """The command for a search by peak should follow it."""
    if not (extremes := answer.peak_change):
        return None
    (low, least), (high, most) = extremes
    return (
        f"No leak was found, but the peak changed: about {format_bytes(most)} on {high}, and "
        f"{format_bytes(least)} on {low}. To find where:"
    )


def describe(fault: ObservedFault) -> str:
    if fault.verdict == "fragmentation":
        return f"fragmentation, up to {format_bytes(fault.size)} stranded"
    if fault.is_count:
        return f"{fault.verdict}, up to {fault.size:.3g} {fault.counter} a step"
    return f"{fault.verdict}, up to {format_bytes(fault.size)} a step in {fault.counter}"


def headline(answer: BisectionAnswer) -> str:
    evidence = answer.evidence
    if answer.outcome == "nothing_ran":
        return "No answer: the target gave no verdict on any release that was tried"
    if answer.outcome == "ends_contradicted":
        return "No answer: " + "; ".join(_contradiction(answer, r) for r in answer.contradicted)
    if answer.outcome == "cannot_tell":
        return "No answer: nullcuda cannot tell whether the peak changed"
    if evidence.out_of_memory:
        return _affected(answer, _out_of_memory(evidence))
    metric, runs = answer.metric, len(evidence.conclusive)
    values = [e.value for r in evidence.conclusive if (e := evidence.timeline[r].estimate)]
    best, worst = (_amount(metric, pick(values, default=0)) for pick in (min, max))
    if evidence.fault:
        excess = f"{metric} up to {worst}, against {best} at best"
        return _affected(answer, excess if values else describe(evidence.fault))
    if metric == "leak":
        return f"Result: no release affected (of the {runs} that gave a verdict)"
    if runs == 1:
        return f"Result: nothing to compare, since only one release gave a {metric} ({best})"
    return f"Result: no change in {metric} ({stretch(best, worst)}, on {runs} releases)"


def _affected(answer: BisectionAnswer, how: str) -> str:
    ranges = ", ".join(stretch(span.first, span.last) for span in answer.evidence.ranges())
    doubt = ", but a second measurement disagrees" if answer.outcome == "disputed" else ""
    return f"Affected: {ranges} ({how}){doubt}"


def _out_of_memory(evidence: Evidence) -> str:
    figures = {r: figure.value for r, figure in estimates_in(evidence.timeline).items()}
    needs = [figures[release] for release in evidence.out_of_memory if release in figures]
    fitting = [figures[release] for release in evidence.unaffected]
    some = evidence.out_of_memory != evidence.affected
    text = "out of memory" + f" on {_listed(evidence.out_of_memory)}" * some
    text += f", needing up to {format_bytes(max(needs))}" if needs else ""
    return text + (f", against {format_bytes(min(fitting))} at best" if fitting else "")


def facts(answer: BisectionAnswer) -> list[list[Fact]]:
    """One group for each affected range, the newest first."""
    if answer.contradicted:
        return []
    return [list(_range_facts(answer, span)) for span in reversed(answer.evidence.ranges())]


def notes(answer: BisectionAnswer) -> list[str]:
    return [*_notes_on_search(answer), *_notes_on_peaks(answer), *_notes_on_packages(answer)]


def _notes_on_search(answer: BisectionAnswer) -> Iterator[str]:
    evidence, search = answer.evidence, answer.search
    if answer.outcome == "nothing_ran":
        if search.is_hopeless(evidence.timeline):
            yield "The same error came every time, so the search stopped; --every minor goes on."
        yield "Get a verdict from one release with `torchleak check`, then bisect again."
        return
    if answer.outcome == "cannot_tell":
        yield "Run the same search with --device cuda, on a GPU."
        return
    if answer.contradicted:
        swapped = len(answer.contradicted) == 2
        way_out = "Swap --good and --bad, or leave" if swapped else "Leave --good and --bad"
        yield f"{way_out} {'them ' * swapped}out to map the whole history."
        return
    yield from _notes_on_ends(answer)
    for older, newer in evidence.jumps():
        before, after = (verdict_of(evidence.timeline[release]) for release in (older, newer))
        yield f"Most of the change lies between {older} ({before}) and {newer} ({after})."
    for other in evidence.other_faults():
        yield (
            f"Listed apart, and counted as unaffected: {stretch(other.first, other.last)} "
            f"({describe(other.worst_fault)})."
        )
    if answer.outcome == "disputed":
        yield (
            "No release is recommended: a verdict changed when it was measured again, so "
            f"something other than the {answer.axis.package} release may decide it."
        )
    elif evidence.affected and not answer.pin and answer.axis.has_pins:
        yield "There is nothing to pin: no release was found safe."
    if doubtful := [r for r in evidence.skipped if r not in answer.excluded]:
        admitted = ", and the pin does not exclude them" if answer.pin else ""
        yield f"Releases without a verdict were stepped over{admitted}: {', '.join(doubtful)}."
    if search.hints and not search.every and search.bears_out_hints(evidence):
        yield (
            "The shipped history chose the releases to measure, and they bear it out. It has this "
            "fault in no other range; --fresh searches without it."
        )
    inferred = [release for release in evidence.untried() if evidence.state(release) != "unknown"]
    if inferred:
        yield (
            f"{len(evidence.timeline)} releases were measured and {len(inferred)} inferred from "
            "neighbours that agree. A fault confined to inferred releases would be missed: "
            "--every minor or --every release looks closer."
        )
    if len(search.releases) < len(answer.axis.known):
        whole = len(answer.up_to(search.releases[0], search.releases[-1])) + 1
        some = f"{len(search.releases)} of the releases from " * (len(search.releases) < whole)
        yield f"The search covered {some}{searched(answer)}, and says nothing of the others."
    if answer.pin and not set(answer.excluded) <= set(search.releases):
        yield "The pin also excludes unsearched releases that adjoin the affected ones, to be safe."


def _notes_on_peaks(answer: BisectionAnswer) -> Iterator[str]:
    evidence = answer.evidence
    for doubt, releases in answer.doubts.items():
        yield f"The peak on {_listed(releases)} is an estimate: {DOUBTS[doubt]}."
    if evidence.out_of_memory and evidence.out_of_memory == evidence.conclusive:
        more = "raise --capacity" if answer.request.device == "nullcuda" else "make it smaller"
        yield f"It ran out of memory on every release; {more} to compare their peaks."


def _notes_on_ends(answer: BisectionAnswer) -> Iterator[str]:
    evidence, good, bad = answer.evidence, answer.search.good, answer.search.bad
    for option, release in (("--good", good), ("--bad", bad)):
        if release in evidence.skipped:
            yield f"{option} {release} gave no verdict, so the other releases were mapped instead."
    if good in evidence.affected:
        yield f"--good {good} is itself affected."
    if bad in evidence.unaffected and answer.metric != "leak":
        yield f"--bad {bad} is no worse than the best release."
    elif bad in evidence.unaffected:
        yield f"--bad {bad} has a milder fault than the one that the search met and followed."


def _notes_on_packages(answer: BisectionAnswer) -> Iterator[str]:
    moves: dict[tuple[str, str, str], list[str]] = {}
    installs: dict[str, dict[str, list[str]]] = {}
    for release, measured in answer.measured.items():
        for name, change in measured.moved.items():
            moves.setdefault((name, *change), []).append(release)
        for name, version in measured.packages.items():
            if name != answer.axis.package and name not in measured.moved:
                installs.setdefault(name, {}).setdefault(version, []).append(release)
    named = [
        f"{name} {version}" + f" (for {', '.join(releases)})" * (len(versions) > 1)
        for name, versions in sorted(installs.items())
        for version, releases in versions.items()
    ]
    if named:
        yield f"Installed beside torch: {', '.join(named)}."
    for (name, usual, taken), releases in moves.items():
        yield f"{name} had to move from {usual} to {taken} for {', '.join(releases)}."


def _contradiction(answer: BisectionAnswer, release: str) -> str:
    verdict, good = verdict_of(answer.evidence.timeline[release]), answer.search.good
    if answer.metric != "leak" and good and release != good and len(answer.contradicted) == 1:
        before = f"--good {good} ({verdict_of(answer.evidence.timeline[good])})"
        return f"no change in {answer.metric} from {before} to --bad {release} ({verdict})"
    if release == answer.search.bad:
        return f"--bad {release} is not affected ({verdict})"
    return f"--good {release} is affected ({verdict})"


def _range_facts(answer: BisectionAnswer, span: Span) -> Iterator[Fact]:
    if span.before:
        yield from _boundary_facts(answer, "First bad", span.before, span.first)
    else:
        oldest = _dated(answer, span.first)
        yield "First bad", f"unknown: {oldest}, the oldest with a verdict, has it"
    if span.after:
        yield from _boundary_facts(answer, "First fixed", span.last, span.after)
    else:
        yield "First fixed", f"none: {_dated(answer, span.last)}, the newest with a verdict, has it"
    if answer.outcome == "disputed":
        return
    choices = {"Safe upgrade": answer.upgrade(span), "Safe downgrade": answer.downgrade(span)}
    for label, release in choices.items():
        if release and answer.evidence.other_fault(release):
            release += f", which has another fault: {verdict_of(answer.evidence.timeline[release])}"
        yield label, release or "none found"


def _boundary_facts(answer: BisectionAnswer, label: str, older: str, newer: str) -> Iterator[Fact]:
    second = next((c for c in answer.confirmations if (c.older, c.newer) == (older, newer)), None)
    places = answer.up_to(older, newer)
    if second and answer.dissenters(second):
        yield label, f"not established: {older} and {newer} differed, but not when measured again"
    elif len(places) == 1:
        yield label, _dated(answer, newer)
    else:
        yield label, f"{_dated(answer, newer)} at the latest; no verdict on {_listed(places[:-1])}"
    if second:
        yield "", _confirmation_text(answer, second)
    commits = answer.axis.commits
    if older in commits and newer in commits:
        yield "", f"from commit {commits[older]} to {commits[newer]}"
    if link := compare_link(answer, older, newer):
        yield "", link


def _confirmation_text(answer: BisectionAnswer, confirmation: Confirmation) -> str:
    if not (setup := confirmation.setup):
        return f"not confirmed: it shares no installed Python with {confirmation.older}"
    if setup.python:
        alike, suspects = f"Python {setup.python} and numpy {setup.numpy}", "Python, numpy"
    else:
        but = f" but for {', '.join(setup.differing)}" * bool(setup.differing)
        alike, suspects = f"the same other packages{but}", "a package that moved"
    standing = answer.standing(confirmation)
    if standing == "confirmed":
        return f"confirmed against {confirmation.older}, both with {alike}"
    seen = ", ".join(f"{r} is {verdict_of(found)}" for r, found in confirmation.timeline.items())
    if standing == "unconfirmed":
        return f"not confirmed: with {alike}, {seen}"
    retry = " (try --fresh)" * (answer.metric == "leak")
    return f"with {alike}, {seen}: suspect {suspects} or an unsteady workload{retry}"


def _amount(metric: Metric, value: float) -> str:
    return format_bytes(value) if metric == "peak" else f"{format_seconds(value)}/step"


def _dated(answer: BisectionAnswer, release: str) -> str:
    date = answer.axis.date_of(release)
    return f"{release} ({date})" if date else release


def _listed(releases: Sequence[str]) -> str:
    return ", ".join(releases) if len(releases) <= 3 else stretch(releases[0], releases[-1])
