"""What `watch` says on stderr: as little as it can, since the stream is the program's."""

from collections.abc import Iterator

from torchleak.answer.fields import deadline_of, describe_process
from torchleak.answer.notes import notes_on
from torchleak.answer.reasons import NAME_A_STEP, reason
from torchleak.measuring.holders import grown, limits_reached
from torchleak.protocol.findings import LiveHolder
from torchleak.report.explanation import place
from torchleak.report.finding import process_name
from torchleak.report.holders import holder_text, side_of
from torchleak.support.units import format_bytes, format_duration
from torchleak.verdict.model import Verdict
from torchleak.verdict.outlook import Deadline
from torchleak.verdict.thresholds import MIN_STEPS
from torchleak.watch.job import JobState
from torchleak.watch.looks import Seen

_SECONDS_WITHOUT_A_STEP = 600
_HOLDERS_NAMED, _LARGE_SHARE = 3, 0.1
# A warning is repeated when the time left has shrunk to this share of what the last one gave.
_REMINDER_SHARE, _SHORTEST_REMINDER = 1 / 4, 10


def time_left(deadline: Deadline) -> str:
    place = "job's cgroup" if deadline.room.place == "cgroup" else deadline.room.place
    return (
        f"At this rate the {place} is full in about {format_duration(deadline.seconds)} "
        f"({format_bytes(deadline.room.free)} left)."
    )


def look_sentences(seen: Seen) -> Iterator[str]:
    failed, growing = seen.look.failed, grown(seen.holders)[:_HOLDERS_NAMED]
    if failed:
        size = failed.requested_bytes
        what = f"A request for {format_bytes(size)}" if size else "A request for memory"
        where = f" at {place(failed.file, failed.line or 0)}" if failed.file else ""
        yield f"{what} failed{where}."
    for holder in growing:
        yield (
            f"Growing: {holder_text(holder)}, by {format_bytes(holder.grown_bytes or 0)} in "
            f"{format_duration(seen.seconds_apart or 0)}, to {_size(holder)}."
        )
    if seen.seconds_apart and seen.look.is_whole and not growing:
        yield "No Python object was seen to grow; `torchleak explain` traces native memory too."
    if failed or not growing:
        holders = [holder for holder in seen.holders if holder.kind != "allocator_cache"]
        large = [each for each in holders if each.bytes >= _LARGE_SHARE * holders[0].bytes]
        on_device = [each for each in holders if side_of(each.counter) == "device"]
        for holder in holders:  # a dataset on the host may dwarf what has filled the device
            if holder in (*large[:_HOLDERS_NAMED], *on_device[:1]) and holder not in growing:
                yield f"Large: {holder_text(holder)}, {_size(holder)}."
    yield from limits_reached(seen.look)


def _size(holder: LiveHolder) -> str:
    return f"{format_bytes(holder.bytes)} on the {side_of(holder.counter)}"


class Announcer:
    """Says each thing once."""

    def __init__(self) -> None:
        self._warned: dict[int, float] = {}
        self._has_complained = False
        self._named: dict[int, object] = {}

    def news(self, state: JobState, now: float) -> Iterator[str]:
        warned, self._warned = self._warned, {}
        for own in state.verdict.processes:
            yield from self._news_of(own, warned, state)
        for pid, seen in state.seen.items():
            yield from self._news_of_look(pid, seen, state)
        if not self._has_complained and (complaint := _complaint(state, now)):
            self._has_complained = True
            yield complaint

    def _news_of_look(self, pid: int, seen: Seen, state: JobState) -> Iterator[str]:
        """A refusal that the program has got over is no news."""
        readings = (each.latest.times[-1] for each in state.trace.processes if each.pid == pid)
        went_on = next(readings, 0) > seen.look.time + seen.look.seconds
        is_last = state.trace.ending.exhaustion or not went_on
        has_died = bool(seen.look.failed and state.status and is_last)
        is_ripe = pid in self._warned and (seen.seconds_apart or state.status is not None)
        gist = has_died, [holder.chain[0] for holder in grown(seen.holders)[:1]]
        if (has_died or (is_ripe and not seen.look.failed)) and self._named.get(pid) != gist:
            self._named[pid] = gist
            yield " ".join([f"in process {pid}:", *look_sentences(seen)])

    def _news_of(self, own: Verdict, warned: dict[int, float], state: JobState) -> Iterator[str]:
        trace, fields = state.trace, describe_process(state.trace, state.verdict, own)
        name, said = process_name(fields), warned.get(fields["pid"])
        if not own.faults:
            if said is not None:
                yield f"{name} has stopped growing, so the warning is withdrawn"
            return
        deadline = deadline_of(trace, state.verdict, own)
        left = deadline.seconds if deadline else None
        is_nearer = said and left is not None and _SHORTEST_REMINDER < left < said * _REMINDER_SHARE
        if said is None or is_nearer or state.status:
            said = left or 0.0
            sentences = [f"warning: {own.outcome} in {name}: {reason(trace, own)}."]
            sentences += [time_left(deadline)] if deadline else []
            yield " ".join([*sentences, *notes_on(trace, own, fields["counter"])])
        self._warned[fields["pid"]] = said


def _complaint(state: JobState, now: float) -> str | None:
    """Why there is no verdict."""
    record = state.record
    if state.probe_failure:
        return state.probe_failure
    if state.status is not None:
        is_blind = record.verdict == "inconclusive" and record.steps < MIN_STEPS
        return record.reason if is_blind or record.verdict == "error" else None
    if not state.verdict.processes and now - state.started > _SECONDS_WITHOUT_A_STEP:
        cause = f"no step has been seen; {NAME_A_STEP}" if record.torch else "torch is not imported"
        return f"after {format_duration(now - state.started)}, {cause}"
    return None
