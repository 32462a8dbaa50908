"""One recording, from the first check to the workload's exit status."""

import math
import os
import signal
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from avxkit.console import signals
from avxkit.console.errors import AvxkitError
from avxkit.host.machine import local_host
from avxkit.host.processes import all_processes, descendants, process_tree
from avxkit.host.slowdown import kept_slowdown
from avxkit.host.workload import Workload
from avxprof import native
from avxprof.importing.assemble import Collected, assemble
from avxprof.importing.binaries import Binaries
from avxprof.importing.perf_data import PerfData
from avxprof.profile.model import Profile
from avxprof.recording import notices, storage
from avxprof.recording.burst_results import with_bursts
from avxprof.recording.burst_watch import BurstWatch, CannotWatch, Watched
from avxprof.recording.call_counts import (
    CallCounter,
    files_of_command,
    files_of_processes,
    find_probes,
)
from avxprof.recording.clock_trace import clock_trace, hold_ns, is_worth_following
from avxprof.recording.cpu_time import CpuTime
from avxprof.recording.environment import SwitchesSet
from avxprof.recording.intake import Intake
from avxprof.recording.mapped_files import HeldFiles
from avxprof.recording.plan import RecordRequest, choose_counters, flow, perf_options, timer_period
from avxprof.recording.sampler import Sampler

# Libraries load early, so look for them often at first.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 2.0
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
        self._request, self._size_limit = request, size_limit
        self._counters = choose_counters(request)
        self._workload = Workload(request.command, request.duration) if request.command else None
        self._cleanup = cleanup
        self._held, self._switches = HeldFiles(cleanup), SwitchesSet()
        binaries = Binaries(recorded_at_ns=time.time_ns(), held=self._held.paths)
        self._recording = PerfData(binaries, self._held.identify)
        self._cpu_seconds: tuple[float, float] | None = None
        self._watched: Watched | None = None
        self._bursts_obstacle = ""
        self._clock_cpus = (
            sorted(os.sched_getaffinity(0)) if request.command else range(os.cpu_count() or 1)
        )
        self._clock_readings: list[list[tuple[int, float, bool]]] = []
        self._host = local_host()
        self._kept_clock = kept_slowdown(self._host)
        self._seconds = 0.0
        self._helpers: set[int] = set()
        self._call_counts: dict[str, int] = {}

    def run(self, raw: Path | None, raw_data: ExitStack) -> int:
        """Closing `raw_data` drops the raw file, or gives it its name."""
        try:
            intake = self._sample(raw)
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

    def _sample(self, raw: Path | None) -> Intake:
        request, workload = self._request, self._workload
        with ExitStack() as while_sampling:
            options = perf_options(request, self._counters)
            calls = self._count_calls(while_sampling)
            bursts = self._watch_bursts()
            if bursts:
                self._recording.watcher = bursts.watcher
                while_sampling.callback(bursts.stop)
            intake = while_sampling.enter_context(Intake(self._recording, raw, self._size_limit))
            sampler = Sampler(options, intake.inlet, self._pids, flow(request, self._counters))
            while_sampling.callback(sampler.close)
            self._helpers = {sampler.pid, *([calls.helper] if calls else [])}
            if workload:
                workload.helpers = self._helpers
            if calls:
                calls.restart()
            cpu_time = CpuTime(self._pids(), while_sampling, from_exec=workload is not None)
            clock = self._follow_clock()
            if clock:
                while_sampling.callback(clock.stop)
            notices.announce(request, self._counters)
            if sampler.misses_new_threads:
                notices.warn_of_many_threads()
            start = time.monotonic()
            if workload:
                workload.start()
            if bursts:
                self._cleanup.callback(bursts.start(self._watched_pids).join)
            arrived = self._watch(sampler, intake, cpu_time, start + (request.duration or math.inf))
            self._seconds = time.monotonic() - start
            self._watched = bursts.stop() if bursts else None
            self._clock_readings = clock.stop() if clock else []
            cpu_time.look_at(self._watched_pids())
            self._cpu_seconds = cpu_time.seconds()
            if calls:
                self._call_counts = calls.calls()
            try:
                sampler.stop()
            finally:
                if workload:
                    workload.release(arrived)
        return intake

    def _pids(self) -> list[int] | None:
        if self._workload:
            return [self._workload.pid]
        return None if self._request.pid is None else process_tree(self._request.pid)

    def _watch_bursts(self) -> BurstWatch | None:
        try:
            if not self._request.bursts:
                raise CannotWatch("--no-bursts was given")
            if (pids := self._pids()) is None:
                raise CannotWatch("-a does not watch for them, though -p does")
            return BurstWatch(pids, self._request.stack_bytes, self._held, self._recording.binaries)
        except CannotWatch as obstacle:
            self._bursts_obstacle = str(obstacle)
            return None

    def _follow_clock(self) -> "native.LiveClock | None":
        is_wanted = self._request.clock
        if is_wanted is None:
            is_wanted = is_worth_following(self._host, self._kept_clock)
        return native.LiveClock(self._clock_cpus, hold_ns(self._kept_clock)) if is_wanted else None

    def _count_calls(self, cleanup: ExitStack) -> CallCounter | None:
        request = self._request
        if not request.count:
            return None
        if request.command:
            files = files_of_command(request.command)
        else:
            files = files_of_processes(self._pids() or all_processes())
        probes = find_probes(request.count, files)
        return CallCounter(probes, self._pids(), cleanup, from_exec=bool(request.command))

    def _watch(
        self, sampler: Sampler, intake: Intake, cpu_time: CpuTime, deadline: float
    ) -> signal.struct_siginfo | None:
        """Wait for the end of the recording. Returns the signal that ended it, if one did."""
        pause, next_look = _FIRST_PAUSE, 0.0
        while sampler.running and not (self._workload and self._workload.is_over()):
            now = time.monotonic()
            if now >= deadline or intake.has_failed:
                break
            if now >= next_look:
                pids = self._watched_pids()
                self._held.look_at(pids)
                self._switches.look_at(pids)
                cpu_time.look_at(pids)
                next_look, pause = now + pause, min(pause * 2, _LONGEST_PAUSE)
            wake = min(next_look, deadline, now + _POLL_SECONDS)
            if arrived := signals.next_stop_signal(wake - time.monotonic()):
                return arrived
        return None

    def _watched_pids(self) -> list[int]:
        if self._workload:
            return [pid for pid in descendants(os.getpid()) if pid not in self._helpers]
        root = self._request.pid
        return all_processes() if root is None else [root, *descendants(root)]

    def _assemble(self, collected: Collected) -> Profile:
        profile = self._switches.noted_in(assemble(collected, self._recording.binaries))
        host, kept = self._host, self._kept_clock
        profile = replace(
            profile,
            bursts_obstacle=self._bursts_obstacle,
            seconds=self._seconds,
            call_counts=self._call_counts,
            rate=1e9 / timer_period(self._request, self._counters),
            cpu_seconds=self._cpu_seconds and self._cpu_seconds[0 if profile.user_only else 1],
            slowdowns={host.name: kept} if kept else {},
            processes=[replace(process, host=host) for process in profile.processes],
        )
        if self._watched:
            profile = with_bursts(profile, self._watched)
        if self._clock_readings and "time" in profile.events:
            trace = clock_trace(profile, self._clock_cpus, self._clock_readings, hold_ns(kept))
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
