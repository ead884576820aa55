"""How a verdict looks in a matrix. Its letter says everything that its colour does."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torchleak.history.machine import Machine
from torchleak.history.observation import Observation
from torchleak.history.series import Excuse, ReleaseSeries
from torchleak.report.wording import kind

Colours = tuple[str, str]
"""Fill and ink."""


@dataclass(frozen=True)
class MatrixMark:
    name: str
    glyph: str
    meaning: str
    light: Colours
    dark: Colours

    @property
    def css(self) -> str:
        return self.name.lower().replace(" ", "-")


_RED, _AMBER, _PURPLE = ("#b3261e", "#ffffff"), ("#f2b134", "#2b1d00"), ("#6b3fa0", "#ffffff")
_TEAL, _BLUE = ("#0b6e75", "#ffffff"), ("#1f55b5", "#ffffff")
_PINK = ("#f6c9c4", "#7a1610"), ("#4d2320", "#f6c9c4")
_PALE_BLUE = ("#cfe3f5", "#16436b"), ("#1b3044", "#a9cdee")
_GREEN = ("#dcefe2", "#2a6b41"), ("#1a2e21", "#8fcda4")
_YELLOW = ("#fff6d6", "#5c4a00"), ("#3b3413", "#f0dc8c")
_STARK = ("#3d434b", "#ffffff"), ("#c4c9d1", "#141414")
_GREY = ("#e3e5e8", "#555c66"), ("#2a2c30", "#a8afb9")
_BLANK = ("#ffffff", "#555c66"), ("#141414", "#a8afb9")

MARKS = {
    mark.name: mark
    for mark in (
        MatrixMark("leak", "L", "still growing with every step, after gc", _RED, _RED),
        MatrixMark("cycle", "C", "piles up until the cycle collector runs", _AMBER, _AMBER),
        MatrixMark("fragmentation", "F", "the allocator cannot give memory back", _PURPLE, _PURPLE),
        MatrixMark("higher peak", "P", "the peak is well above an earlier release's", _TEAL, _TEAL),
        MatrixMark("slower", "T", "the time is well above an earlier release's", _BLUE, _BLUE),
        MatrixMark("smaller", "s", "under a tenth of the row's worst, or of its case", *_PINK),
        MatrixMark("another fault", "o", "not the reported one: its control has it too", *_PINK),
        MatrixMark("API removed", "x", "the fault is left only under private names", *_GREY),
        MatrixMark("bounded", "b", "grew, then stopped: a cache or warm-up", *_PALE_BLUE),
        MatrixMark("clean", "✓", "no growth above the detection limit", *_GREEN),
        MatrixMark(
            "not raised", "=", "the row's time or peak is not well above earlier ones", *_GREEN
        ),
        MatrixMark(
            "inconclusive", "?", "the budget ran out first, or a timing cannot tell", *_YELLOW
        ),
        MatrixMark("error", "!", "the workload raised, crashed or hung", *_STARK),
        MatrixMark("unsupported", "/", "the release lacks the API or device", *_GREY),
        MatrixMark(
            "not timed", "·", "the row is about a time or a peak, which was not taken", *_BLANK
        ),
        MatrixMark("not measured", "", "nothing is known", *_BLANK),
    )
}
_EXCUSED: dict[Excuse | None, str] = {
    "control_has_it": "another fault",
    "api_removed": "API removed",
}
_INJECTED = "Injected by the scenario: not PyTorch's fault"
_CONTROLS = "Controls here: reported on another device"


def mark_of(series: ReleaseSeries, release: str) -> MatrixMark:
    return mark_for(series, series.on(release))


def mark_for(series: ReleaseSeries, found: Observation) -> MatrixMark:
    if not found.fault:
        return MARKS[kind(found)]
    excused = _EXCUSED.get(series.excuse_for(found))
    return MARKS[excused or ("smaller" if series.is_leftover(found) else kind(found))]


def marks_in(rows: Iterable[ReleaseSeries], releases: Sequence[str]) -> list[MatrixMark]:
    used = {mark_of(series, release) for series in rows for release in releases}
    return [mark for mark in MARKS.values() if mark in used]


def stylesheet() -> str:
    def rules(colours: Iterable[Colours]) -> str:
        return "".join(
            f".{mark.css} {{ background: {fill}; color: {ink}; }}\n"
            for mark, (fill, ink) in zip(MARKS.values(), colours, strict=True)
        )

    light, dark = rules(m.light for m in MARKS.values()), rules(m.dark for m in MARKS.values())
    return f"{light}@media screen and (prefers-color-scheme: dark) {{\n{dark}}}\n"


def matrix_rows(machine: Machine, device: str) -> list[ReleaseSeries]:
    """The cases, group by group. In each, the measured ones come first."""
    cases = machine.cases(device=device)
    return sorted(
        cases, key=lambda s: (("", _INJECTED, _CONTROLS).index(row_group(s)), not s.is_measured)
    )


def row_group(series: ReleaseSeries) -> str:
    """The heading above rows that do not show a reported fault of PyTorch's on this device."""
    return _CONTROLS if not series.is_at_home else _INJECTED if series.declared.injected else ""


def row_variant(machine: Machine, series: ReleaseSeries) -> str:
    """The variant's name, where the scenario's alone would not tell the rows apart."""
    return (series.variant or "") if machine.cases(series.target, series.device)[1:] else ""
