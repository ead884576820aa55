"""Follows the loops of the user's file, from the lines that Python reports as they run."""

from __future__ import annotations

import functools
import os
import resource
import signal
import sys
import time
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, Callable

from torchleak.probe.internals import loop_iterator
from torchleak.probe.processes import has_children
from torchleak.probe.program import compiler, events
from torchleak.probe.program.hooks import outermost_model_method
from torchleak.probe.program.imports import after_import
from torchleak.probe.program.lengths import items_left, left_in_a_list
from torchleak.probe.program.sites import Layout, Site, find_sites, lay_out
from torchleak.probe.program.skipped_like_importlib_bootstrap import wrap
from torchleak.probe.program.steps import RunningLoop, Steps
from torchleak.trace.steps import Loop

# A loop over a list this short tries cases, such as sizes or dtypes: no two are the same step.
_MOST_CASES = 16
_case: ContextVar[tuple[int, ...]] = ContextVar("case", default=())
_IDLE_SECONDS = 1.5
_MOST_WAKINGS = 3
_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)


class _Entered:
    """A loop statement that is being executed, whether or not its iterations are steps."""

    def __init__(
        self, site: Site, frame: int, outer: _Entered | None, around: RunningLoop | None
    ) -> None:
        self.site, self.frame, self.outer = site, frame, outer
        self.around, self.case = around, _case.get()
        self.running: RunningLoop | None = None
        self.cases_left = 0
        self.is_in_iteration = False

    def has_more_cases(self) -> bool:
        return self.cases_left > 0 or bool(self.outer and self.outer.has_more_cases())


class Loops:
    """It keeps no frame, since that would keep the frame's variables alive."""

    ends_idle_programs = True

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self.endings: tuple[str, ...] = ()
        self._sites: dict[str, list[Site]] = {}
        self._layouts: dict[int, Layout] = {}
        self._entered: ContextVar[_Entered | None] = ContextVar("entered", default=None)

    def watch(self, path: str, source: str | bytes, only: int | None = None) -> None:
        """Before the file runs. Follows all loops that may be a step, or `only` that line's."""
        real = os.path.realpath(path)
        if real not in self._sites and (sites := find_sites(source, path, only)):
            is_first, self._sites[real] = not self._sites, sites
            self.endings += (os.path.basename(path), os.path.basename(real))
            if is_first:
                compiler.hide(Loops.at_line, Loops.at_exit, Loops.at_jump_back, Loops.has_loops)
                for method in ("_lay_out", "_move", "_leave"):
                    compiler.never_compile(self, method)
                if events.start(self):
                    _pause_while_torch_loads_and_compiles()

    def has_loops(self, code: CodeType) -> bool:
        return bool((self._layouts.get(id(code)) or self._lay_out(code)).inside)

    def can_afford(self, events: int) -> bool:
        return True

    def at_jump_back(self, code: CodeType, offset: int) -> bool:
        return offset in self._layouts[id(code)].restarts

    def at_line(self, frame: FrameType, line: int, offset: int | None) -> bool:
        layout = self._layouts.get(id(frame.f_code))
        if layout is None or self.steps.thread.is_in_call:
            return True
        entered, inside = self._entered.get(), layout.inside.get(line)
        if entered is None:
            is_unchanged = inside is None
        else:
            is_unchanged = inside is not None and inside[-1] is entered.site
            is_unchanged = is_unchanged and entered.frame == id(frame)
        if not is_unchanged or offset in layout.restarts:
            self._move(frame, layout, line, offset)
        elif entered:
            entered.is_in_iteration = True
        return line not in layout.muted

    def at_exit(self, frame: FrameType, *, has_returned: bool) -> None:
        entered = self._entered.get()
        while entered and entered.frame != id(frame):
            entered = entered.outer
        while entered and entered.frame == id(frame):
            self._leave(entered, counts=has_returned)
            entered = entered.outer

    def is_followed(self, site: Site) -> bool:
        return True

    def _lay_out(self, code: CodeType) -> Layout:
        sites = self._sites.get(os.path.realpath(code.co_filename), [])
        layout = self._layouts[id(code)] = lay_out(code, sites, self.is_followed)
        return layout

    def _move(self, frame: FrameType, layout: Layout, line: int, offset: int | None) -> None:
        restarted = None if offset is None else layout.restarts.get(offset)
        line = line or (restarted.line if restarted else 0)
        entered = self._entered.get()
        while entered and entered.frame != id(frame):
            entered = entered.outer
        while entered and entered.frame == id(frame) and entered.site is not restarted:
            is_inside_the_restarted = restarted is not None and entered.site.line > restarted.line
            if entered.site.line <= line <= entered.site.last_line and not is_inside_the_restarted:
                break
            self._leave(entered, counts=sys.exc_info()[1] is None)
            entered = entered.outer
        inside = layout.inside.get(line, ())
        if entered and entered.frame == id(frame):
            self._come_back_to(entered)
            site = entered.site
            if site is restarted or (line < site.first_line and entered.is_in_iteration):
                self._between_iterations(entered, frame)
            entered.is_in_iteration |= site in inside
            inside = tuple(each for each in inside if each.line > site.line)
        for site in inside:
            self._enter(site, frame, is_innermost=site is inside[-1])

    def _come_back_to(self, entered: _Entered) -> None:
        """A coroutine that an exception has ended may have left its loops behind."""
        while (inner := self._entered.get()) and inner is not entered:
            self._leave(inner, counts=False)

    def _enter(self, site: Site, frame: FrameType, *, is_innermost: bool) -> None:
        if site.only_waits and self.ends_idle_programs and _waits_for_nothing(frame, self.steps):
            raise SystemExit  # it is kept alive for a look at `top`, and its work is done
        entered = _Entered(site, id(frame), self._entered.get(), self.steps.loop.get())
        # A loop of one line is entered before it has an iterator, so only its text can tell.
        has_iterator = site.is_for and site.first_line > site.line and is_innermost
        iterator = loop_iterator(frame) if has_iterator else None
        left = left_in_a_list(iterator)
        items = site.items_listed(frame.f_globals) if left is None else left + 1
        if items is not None and items < _MOST_CASES and not self.steps.only:
            entered.cases_left = items
        else:
            entered.running = RunningLoop(self._locate(site, frame, entered.around), entered.around)
            entered.running.measure(1, items_left(iterator))
            self.steps.loop.set(entered.running)
        del iterator
        self._entered.set(entered)
        self._between_iterations(entered)
        entered.is_in_iteration = True

    def _leave(self, entered: _Entered, *, counts: bool) -> None:
        """An iteration that `break` or `return` cuts short `counts`; one that fails does not."""
        if counts and entered.is_in_iteration and not entered.site.ends_on_a_restart:
            self._between_iterations(entered)
        self._entered.set(entered.outer)
        self.steps.loop.set(entered.around)
        _case.set(entered.case)

    def _between_iterations(self, entered: _Entered, frame: FrameType | None = None) -> None:
        """Before the next fetch: a DataLoader's workers end on the one that finds nothing."""
        running, steps = entered.running, self.steps
        entered.is_in_iteration = False
        if running is None:
            entered.cases_left -= 1
            _case.set((*entered.case, entered.cases_left))
        elif steps.loop.get() is running:  # not so in a child that was forked inside it
            if frame and entered.site.is_for and running.done <= 2:
                running.measure(running.done, items_left(loop_iterator(frame)))
            outer = running.around
            while outer:
                if counter := outer.counters.get("loop"):
                    counter.inner_iterations += 1
                outer = outer.around
            steps.report("loop", before=True)
            running.count(steps.now())

    def _locate(self, site: Site, frame: FrameType, around: RunningLoop | None) -> Loop:
        if self.steps.only:
            return Loop(site.file, site.line)
        in_model = outermost_model_method(frame) is not None
        if around:
            return Loop(site.file, site.line, around.loop, in_model=in_model)
        callers = []
        caller = frame.f_back
        while caller:
            if caller.f_code.co_filename == frame.f_code.co_filename:
                callers.append(caller.f_lineno)
            caller = caller.f_back
        lines = {site.line, *callers}
        cases = self._entered.get()
        more_cases = bool(cases and cases.has_more_cases())
        return Loop(
            site.file,
            site.line,
            way_in=(*callers, *_case.get()),
            has_sequel=not site.is_endless and (more_cases or bool(lines & site.work_follows)),
            before_loop=not site.is_endless and (more_cases or bool(lines & site.loop_follows)),
            in_model=in_model,
        )


@functools.lru_cache(maxsize=1)  # once in a process
def _pause_while_torch_loads_and_compiles() -> None:
    """Both are long stretches of Python, which a trace function would slow by half."""

    def paused(function: Callable[..., Any]) -> Callable[..., Any]:
        return wrap(function, lambda _: bool)

    def on_compiler(dynamo: Any) -> None:
        frames: Any = sys.modules.get("torch._dynamo.convert_frame")
        if hasattr(frames, "_compile"):  # tested on torch 2.1.2, 2.8.0 and 2.13.0
            frames._compile = paused(frames._compile)

    after_import("torch", lambda torch: None, paused)
    after_import("torch._dynamo", on_compiler, paused)


def _waits_for_nothing(frame: FrameType, steps: Steps) -> bool:
    """Whether a program that has come to `while True: sleep(...)` has no work left.

    It sleeps as the loop would, to see whether a native thread or a signal does anything.
    """
    if frame.f_globals.get("sleep", time.sleep) is not time.sleep or _has_other_work():
        return False
    work, wakings = steps.work, _wakings()
    time.sleep(_IDLE_SECONDS)
    return steps.work == work and _wakings() - wakings <= _MOST_WAKINGS and not _has_other_work()


def _has_other_work() -> bool:
    has_timer = any(signal.getitimer(timer)[0] for timer in _TIMERS)
    return has_timer or len(sys._current_frames()) > 1 or has_children()


def _wakings() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
