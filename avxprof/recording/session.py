"""One recording, from the first check to the workload's exit status."""

import math
import os
import signal
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from avxkit.console import signals
from avxkit.console.errors import AvxkitError
from avxkit.host import processes
from avxkit.host.machine import local_host
from avxkit.host.slowdown import kept_slowdown
from avxkit.host.workload import Workload
from avxprof.importing.assemble import Collected, assemble
from avxprof.importing.binaries import Binaries
from avxprof.importing.perf_data import PerfData
from avxprof.profile.model import Profile
from avxprof.recording import notices, storage
from avxprof.recording.burst_results import with_bursts
from avxprof.recording.burst_watch import BurstWatch, CannotWatch
from avxprof.recording.call_counts import CallCounter, probes_for
from avxprof.recording.clock_trace import ClockWatch, clock_trace, is_worth_following
from avxprof.recording.intake import Intake
from avxprof.recording.plan import CPU_SECONDS_AT_FULL_RATE, Plan, RecordRequest, choose_counters
from avxprof.recording.sampler import MOST_EVENTS, Sampler
from avxprof.recording.survey import CpuTime, Survey

_POLL_SECONDS = 0.1


def record(request: RecordRequest) -> int:
    """Record, save the profile, and return the exit status."""
    storage.check_destinations(request)
    size_limit = storage.size_limit(request)
    with ExitStack() as raw_data:
        # Opening a pipe waits for its reader, so signals are not deferred yet.
        raw = raw_data.enter_context(storage.raw_file(request))
        with signals.deferred(), ExitStack() as cleanup:
            return _Session(request, size_limit, cleanup).run(raw, raw_data)


class _Session:
    def __init__(self, request: RecordRequest, size_limit: int, cleanup: ExitStack) -> None:
        self._request, self._size_limit, self._cleanup = request, size_limit, cleanup
        self._plan = Plan(request, choose_counters(request))
        self._workload = Workload(request.command, request.duration) if request.command else None
        # Each thread takes several descriptors. A command is forked by now, and keeps its limit.
        processes.raise_file_limit()
        self._survey = Survey(cleanup)
        binaries = Binaries(recorded_at_ns=time.time_ns(), held=self._survey.files.paths)
        self._recording = PerfData(binaries, self._survey.files.identify)
        self._host = local_host()
        self._kept_clock = kept_slowdown(self._host)
        self._bursts: BurstWatch | None = None
        self._clock: ClockWatch | None = None
        self._bursts_obstacle = ""
        self._seconds = 0.0
        self._cpu_seconds: tuple[float, float] | None = None
        self._call_counts: dict[str, int] = {}

    def run(self, raw: Path | None, raw_data: ExitStack) -> int:
        """Closing `raw_data` drops the raw file, or gives it its name."""
        try:
            with ExitStack() as while_sampling:
                intake = self._sample(raw, while_sampling)
            with signals.asking_twice("Saving the profile. Interrupt again to give it up."):
                collected = intake.finish()
                if intake.copy_is_cut:
                    notices.warn_of_full_file(self._request, self._size_limit)
                profile = self._assemble(collected)
                self._save(profile)
                raw_data.close()
                notices.summarize(self._request, profile, collected.too_deep)
        except AvxkitError as error:
            # A workload that failed says more by its status than we can by ours.
            error.exit_status = error.exit_status or self._workload_status()
            raise
        return self._workload_status()

    def _sample(self, raw: Path | None, cleanup: ExitStack) -> Intake:
        request, workload = self._request, self._workload
        calls = None
        if request.count:
            probes = probes_for(request.count, request.command, self._pids())
            calls = CallCounter(probes, self._pids(), cleanup, from_exec=workload is not None)
        self._watch_bursts(cleanup)
        threads = [tid for pid in self._pids() or () for tid in processes.threads_of(pid)]
        if len(threads) * (os.cpu_count() or 1) > MOST_EVENTS:
            self._recording.only_pids = threads
        intake = cleanup.enter_context(Intake(self._recording, raw, self._size_limit))
        sampler = self._start_sampler(intake.inlet)
        cleanup.callback(sampler.close)
        if workload:
            workload.helpers = {sampler.pid, *([calls.helper] if calls else [])}
        if calls:
            calls.restart()
        cpu_time = CpuTime(self._pids(), cleanup, from_exec=workload is not None)
        self._follow_clock(cleanup)
        notices.announce(self._plan)
        if self._recording.only_pids:
            notices.explain_many_threads(misses_new_ones=sampler.is_per_thread)
        start = time.monotonic()
        if workload:
            workload.start()
        if self._bursts:
            self._cleanup.callback(self._bursts.start().join)
        arrived = self._wait(sampler, intake, cpu_time, start + (request.duration or math.inf))
        self._seconds = time.monotonic() - start
        if self._bursts:
            self._bursts.stop()
        if self._clock:
            self._clock.stop()
        cpu_time.look_at(self._living_pids())
        self._cpu_seconds = cpu_time.seconds()
        self._call_counts = calls.calls() if calls else {}
        try:
            sampler.stop()
        finally:
            if workload:
                workload.release(arrived)
        return intake

    def _pids(self) -> list[int] | None:
        """The processes to attach to, or None for the whole system."""
        if self._workload:
            return [self._workload.pid]
        return None if self._request.pid is None else processes.process_tree(self._request.pid)

    def _living_pids(self) -> list[int]:
        """The processes that are being recorded now."""
        if workload := self._workload:
            return [p for p in processes.descendants(os.getpid()) if p not in workload.helpers]
        root = self._request.pid
        return processes.all_processes() if root is None else [root, *processes.descendants(root)]

    def _start_sampler(self, output: BinaryIO) -> Sampler:
        if not self._recording.only_pids:
            return Sampler(self._plan, output, self._pids)
        # There are too many threads for an event on each thread and CPU. One event on each CPU will
        # do, since the reader drops other processes' records. But only root may open those, and a
        # kept file would hold the other processes' stacks.
        if not self._request.keep_perf_data:
            with suppress(AvxkitError):
                return Sampler(self._plan, output, lambda: None)
        return Sampler(self._plan, output, self._pids, is_per_thread=True)

    def _watch_bursts(self, cleanup: ExitStack) -> None:
        request, recording = self._request, self._recording
        try:
            if not request.bursts:
                raise CannotWatch("--no-bursts was given")
            if (pids := self._pids()) is None:
                raise CannotWatch("-a does not watch for them, though -p does")
            bursts = BurstWatch(pids, request.stack_bytes, self._survey.files, recording.binaries)
        except CannotWatch as obstacle:
            self._bursts_obstacle = str(obstacle)
        else:
            self._bursts, recording.watcher = bursts, bursts.watcher
            cleanup.callback(bursts.stop)

    def _follow_clock(self, cleanup: ExitStack) -> None:
        asked = self._request.clock
        if is_worth_following(self._host, self._kept_clock) if asked is None else asked:
            self._clock = ClockWatch(self._plan.cpus, self._kept_clock)
            cleanup.callback(self._clock.stop)

    def _wait(
        self, sampler: Sampler, intake: Intake, cpu_time: CpuTime, deadline: float
    ) -> signal.struct_siginfo | None:
        """Wait for the end of the recording. Returns the signal that ended it, if one did."""
        survey = self._survey
        while sampler.running and not (self._workload and self._workload.is_over()):
            now = time.monotonic()
            if now >= deadline or intake.has_failed:
                break
            if now >= survey.next_look:
                look = survey.look(self._living_pids)
                if cpu_time.look_at(look.pids) >= CPU_SECONDS_AT_FULL_RATE:
                    sampler.slow_down()
                if self._bursts:
                    self._bursts.search(look)
                # A perf that samples every CPU does not stop when the processes have exited.
                if self._recording.only_pids and not processes.any_alive(look.pids):
                    break
            wake = min(survey.next_look, deadline, now + _POLL_SECONDS)
            if arrived := signals.next_stop_signal(wake - time.monotonic()):
                return arrived
        return None

    def _assemble(self, collected: Collected) -> Profile:
        profile = self._survey.with_switches(assemble(collected, self._recording.binaries))
        host, kept, timer = self._host, self._kept_clock, profile.events.get("time")
        has_slowed = timer and self._plan.later_period in timer.weights
        profile = replace(
            profile,
            bursts_obstacle=self._bursts_obstacle,
            seconds=self._seconds,
            call_counts=self._call_counts,
            rate=1e9 / (self._plan.later_period if has_slowed else self._plan.period),
            cpu_seconds=self._cpu_seconds and self._cpu_seconds[0 if profile.user_only else 1],
            slowdowns={host.name: kept} if kept else {},
            processes=[replace(process, host=host) for process in profile.processes],
        )
        if self._bursts:
            profile = with_bursts(profile, self._bursts.stop())
        if self._clock and timer:
            trace = clock_trace(profile, self._clock.readings, self._clock.hold_ns)
            profile = replace(profile, clock=trace)
        return profile

    def _save(self, profile: Profile) -> None:
        if not any(samples.stacks for samples in profile.events.values()):
            raise AvxkitError(notices.no_samples(self._request))
        # The workload may have made a file of one of these names.
        storage.refuse_other_kinds(self._request)
        storage.save_keeping_previous(profile, self._request.output)

    def _workload_status(self) -> int:
        """Waits for a workload that is still running."""
        return self._workload.wait() if self._workload else 0
