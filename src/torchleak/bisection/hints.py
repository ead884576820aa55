"""Where the shipped history has a catalogue scenario's fault. It only chooses what to measure."""

from collections.abc import Sequence

from torchleak.bisection.evidence import Evidence
from torchleak.history.change import find_spans
from torchleak.history.load import load_history
from torchleak.history.observation import Metric
from torchleak.measuring.request import Request
from torchleak.releases.table import version_key
from torchleak.support.paths import suite_dir


def shipped_hints(request: Request, metric: Metric, releases: Sequence[str]) -> dict[str, bool]:
    """The releases at each edge of a range, newest first, and whether each is affected."""
    if request.settings():
        return {}
    place = request.target.name, request.variant, request.device
    machines = load_history(suite_dir() / "results").machines
    everything = (
        series for machine in machines if not machine.is_yours for series in machine.series
    )
    series = next((s for s in everything if (s.target.name, s.variant, s.device) == place), None)
    if series is None or metric not in ("leak", series.metric):
        return {}
    shipped = series.verdicts if metric == "leak" else series.costs
    timeline = {release: shipped[release] for release in releases if release in shipped}
    conclusive = [release for release, found in timeline.items() if found.is_conclusive]
    spans = Evidence(releases, timeline).ranges() if metric == "leak" else find_spans(timeline)
    if not spans:  # here it may be otherwise, and then nothing says where
        return {}
    hints = {release: False for span in spans for release in (span.before, span.after) if release}
    hints |= {release: True for span in spans for release in (span.first, span.last)}
    if releases[-1] not in series.verdicts:  # newer than the history
        hints.setdefault(releases[-1], hints.get(conclusive[-1], False))
    return {release: hints[release] for release in sorted(hints, key=version_key, reverse=True)}
