"""The login node's part: submit what is left, merge what arrives, and try again what failed."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from torchleak.measuring.archive import Archive
from torchleak.records.model import Record, Timing, best
from torchleak.support.errors import UsageError
from torchleak.support.progress import OnceLog, log
from torchleak.sweep.plan import HostFacts, Plan, SweepProgress, plan_releases, timings_on_scale
from torchleak.sweep.runner import OnProgress, SweepOptions
from torchleak.sweep.slurm import queue
from torchleak.sweep.slurm.folder import JobFolder, KnownNodes
from torchleak.sweep.slurm.job import SlurmJob
from torchleak.sweep.slurm.machines import NodeMachines, entries_for_job
from torchleak.sweep.slurm.node import OUTBOX, JobReport, ReleaseTask
from torchleak.sweep.slurm.settings import Settings

# Slurm's controller serves the whole cluster, so it is polled less and less often.
_FIRST_PAUSE, _LONGEST_PAUSE, _PAUSE_GROWTH = 0.5, 15.0, 1.05
# Slurm gives a job 30 s to end by default.
_SECONDS_TO_CANCEL = 60


def sweep_on_slurm(
    machines: NodeMachines,
    releases: Sequence[str],
    order: SweepOptions,
    settings: Settings,
    progress: OnProgress,
) -> list[Plan]:
    """The plans, filled in. However it ends, short of being killed, its jobs end with it."""
    queue.require_cluster()
    folder = JobFolder.of(machines, releases, order.scope, settings)
    with folder.held():
        try:
            plans = _Controller(folder, machines, order, settings, progress).run(releases)
        except BaseException:
            if _cancel(folder):
                folder.merge(machines)
                folder.clear()
            raise
        folder.clear()
    if len(names := sorted({plan.machine for plan in plans if plan.entries})) > 1:
        log.warning(
            f"The nodes are unlike, so each kind has series of its own: {', '.join(names)}. "
            "--slurm constraint=FEATURE keeps a sweep on one kind."
        )
    return plans


class _Controller:
    def __init__(
        self,
        folder: JobFolder,
        machines: NodeMachines,
        order: SweepOptions,
        settings: Settings,
        progress: OnProgress,
    ) -> None:
        self._folder, self._machines, self._order = folder, machines, order
        self._settings, self._progress = settings, progress
        self._nodes = KnownNodes(settings, order.scope)
        self._log = OnceLog()

    def run(self, releases: Sequence[str]) -> list[Plan]:
        self._gather_abandoned()
        plans = self._already_stored([r for r in releases if not (self._folder.path / r).exists()])
        left = [release for release in releases if release not in plans]
        jobs = [SlurmJob(r, self._folder.job_name(r), self._folder.path / r) for r in left]
        if plans:
            log.info(f"Already stored, so no job is needed: {', '.join(plans)} (--again repeats)")
        self._follow(jobs)
        # Where the anchor cannot run a scenario, jobs that ran side by side each chose their own.
        if off_scale := self._put_on_scale(jobs):
            log.info(f"Timing {', '.join(job.release for job in off_scale)} again, on one anchor")
            for job in off_scale:
                job.reopen()
            self._follow(off_scale)
            self._put_on_scale(jobs)
        plans |= {job.release: job.plan for job in jobs if job.plan}
        return [plans[release] for release in releases]

    def _gather_abandoned(self) -> None:
        for sibling in self._folder.abandoned_siblings():
            live = sibling.live_jobs(queue.listing())
            sibling.merge(self._machines)
            if live:
                log.info(
                    "A run with other options left jobs in the queue. That command takes them up "
                    f"again, and `scancel {' '.join(job.id for job in live)}` ends them."
                )
            else:
                sibling.clear()

    def _already_stored(self, releases: Sequence[str]) -> dict[str, Plan]:
        hosts: defaultdict[str, dict[str, HostFacts]] = defaultdict(dict)
        for release, node in self._nodes.read().items():
            if release in releases:
                hosts[self._machines.name_for(node.hardware)][release] = node.host
        plans = []
        for name, host_for in hosts.items():
            archive = self._archive(name)
            plans += plan_releases(archive, list(host_for), self._order.scope, host_for.__getitem__)
        # Only the node can say that a device is still absent.
        return {
            plan.release: plan
            for plan in plans
            if not plan.devices_needed and plan.reused == len(plan.entries) > 0
        }

    def _follow(self, jobs: Sequence[SlurmJob]) -> None:
        pause = _FIRST_PAUSE
        while unfinished := [job for job in jobs if not job.plan]:
            try:
                listing = queue.listing()
            except queue.SlurmUnreachable as error:
                self._log.say(f"Slurm does not answer ({error}). Waiting for it")
                for job in unfinished:
                    self._collect(job)
            else:
                for job in unfinished:
                    self._update(job, listing.get(job.name))
                self._submit(unfinished)
            if not all(job.plan for job in jobs):
                time.sleep(pause := min(pause * _PAUSE_GROWTH, _LONGEST_PAUSE))

    def _update(self, job: SlurmJob, listed: queue.QueuedJob | None) -> None:
        """The queue is read before the report, so the report of a job that has ended is final."""
        if listed and listed.is_live:
            if listed.is_hopeless(self._settings):
                raise queue.JobRefused(listed.reason, self._settings)
            if listed.is_held_for_failing:
                with suppress(queue.SlurmUnreachable):
                    queue.cancel([listed])
            job.see(listed)
            self._collect(job)
            return
        self._collect(job)
        was_queued, job.is_queued = job.is_queued, False
        outcome, node = job.report.outcome, job.report.node
        if isinstance(outcome, UsageError):
            raise outcome
        name = self._machines.name_for(node.hardware) if node else self._machines.archive.machine
        if outcome and node:
            self._machines.merge(job.folder / OUTBOX)
            self._nodes.add(job.release, node)
            job.plan, outcome.machine = outcome, name
        elif was_queued and (cause := job.count_failure(listed)):
            self._machines.merge(job.folder / OUTBOX)
            got = [e for kind in (Record, Timing) for e in best(job.report.entries, kind).values()]
            job.plan = Plan(job.release, name, entries=got, measured=len(got), unfinished=cause)

    def _collect(self, job: SlurmJob) -> None:
        told, job.report = len(job.report.events), JobReport.read(job.folder)
        if news := job.report.events[told:]:
            self._machines.merge(job.folder / OUTBOX)
        for event in news:
            if isinstance(event, SweepProgress):
                self._progress(event)
            else:
                self._log.say(event)

    def _submit(self, jobs: Sequence[SlurmJob]) -> None:
        waiting = [job for job in jobs if not job.plan and not job.is_queued]
        stored = self._machines.stored() if waiting else {}
        for job in waiting:
            job.folder.mkdir(exist_ok=True)
            known, machine = entries_for_job(job.release, stored), self._machines.archive.machine
            work = ReleaseTask(job.release, self._order, machine, known, job.folder, Path.cwd())
            try:
                number = queue.submit(job.name, job.folder, self._settings, work)
            except queue.JobRefused as error:
                # A similar job was accepted, so this is the limit on a user's queued jobs.
                if not any(other.is_queued for other in jobs):
                    raise
                self._log.say(f"Slurm takes no more jobs for now ({error.cause}). The rest wait")
                return
            job.is_queued = True
            log.info(f"[{job.release}] job {number}: submitted")

    def _put_on_scale(self, jobs: Sequence[SlurmJob]) -> list[SlurmJob]:
        """Each job began a scale of its own. Returns those with a timing on another anchor."""
        done = [(job, job.plan) for job in jobs if job.plan and not job.plan.unfinished]
        names = {plan.machine for _, plan in done}
        standing = {n: timings_on_scale(self._archive(n), self._order.scope) for n in names}
        off_scale = {}
        for job, plan in done:
            for timing in plan.timings:
                scaled = standing[plan.machine].get(timing.key[:4])
                if scaled and scaled.date == timing.date:
                    plan.entries[plan.entries.index(timing)] = scaled
                elif timing.time and not timing.settings:
                    off_scale[job.release] = job
        return list(off_scale.values())

    def _archive(self, name: str) -> Archive:
        return Archive(name, self._machines.archive.history.root)


def _cancel(folder: JobFolder) -> bool:
    """Whether no job is left that could still write in the folder."""
    deadline, cancelled = time.monotonic() + _SECONDS_TO_CANCEL, set[str]()
    try:
        while (live := folder.live_jobs(queue.listing())) and time.monotonic() < deadline:
            if fresh := [job for job in live if job.id not in cancelled]:
                queue.cancel(fresh)
                log.info(f"Cancelled Slurm job {', '.join(job.id for job in fresh)}")
                cancelled |= {job.id for job in fresh}
            time.sleep(_FIRST_PAUSE)
    except queue.SlurmUnreachable as error:
        log.warning(
            f"The jobs could not be cancelled ({error}). The same command takes them up again; "
            f"in `squeue` their names end in {folder.name}."
        )
        return False
    return not live
