"""One recording, from the first check to the workload's exit status."""

import math
import os
import signal
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from avxkit.console import signals
from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import tell, warn
from avxkit.host import processes
from avxkit.host.machine import local_host
from avxkit.host.slowdown import kept_slowdown
from avxkit.host.workload import Workload
from avxprof.importing.assemble import Collected, assemble
from avxprof.importing.binaries import Binaries
from avxprof.importing.perf_data import PerfData
from avxprof.profile.model import Profile
from avxprof.recording import clock_trace as clock
from avxprof.recording import notices, storage
from avxprof.recording.burst_results import with_bursts
from avxprof.recording.burst_watch import BurstWatch, cause_of
from avxprof.recording.call_counts import CallCounter, files_to_search, find_probes
from avxprof.recording.cpu_time import CpuTime
from avxprof.recording.intake import Intake
from avxprof.recording.plan import CPU_SECONDS_AT_FULL_RATE, Plan, RecordRequest, choose_counters
from avxprof.recording.sampler import MOST_EVENTS, Sampler
from avxprof.recording.survey import Survey

_POLL_SECONDS = 0.1


def record(request: RecordRequest) -> int:
    """Record, save the profile, and return the exit status."""
    storage.check_destinations(request)
    size_limit = storage.size_limit(request)
    with ExitStack() as raw_data:
        # Opening a pipe waits for its reader, so signals are not deferred yet.
        raw = raw_data.enter_context(storage.raw_file(request))
        with signals.deferred(), ExitStack() as cleanup:
            session = _Session(request, cleanup)
            status = session.workload.wait if session.workload else lambda: 0
            try:
                with ExitStack() as while_sampling:
                    intake = session.sample(raw, size_limit, while_sampling)
                with signals.asking_twice("Saving the profile. Interrupt again to give it up."):
                    collected = intake.finish()
                    storage.save(profile := session.assemble(collected), request)
                    # This gives the raw file its name.
                    raw_data.close()
                    notices.summarize(request, profile, collected.too_deep)
            except AvxkitError as error:
                # A workload that failed says more by its status than we can by ours.
                error.exit_status = error.exit_status or status()
                raise
            return status()


class _Session:
    def __init__(self, request: RecordRequest, cleanup: ExitStack) -> None:
        self._request, self._cleanup = request, cleanup
        self._plan = Plan(request, choose_counters(request))
        self.workload = Workload(request.command, request.duration) if request.command else None
        # Each thread takes several descriptors. A command is forked by now, and keeps its limit.
        processes.raise_file_limit()
        self._survey, binaries = Survey(cleanup), Binaries()
        binaries.recorded_at_ns, binaries.held = time.time_ns(), self._survey.files.paths
        self._recording = PerfData(binaries, self._survey.files.identify)
        self._host = local_host()
        self._kept_clock = kept_slowdown(self._host)
        self._hold_ns = clock.hold_for(self._kept_clock)
        self._bursts: BurstWatch | None = None
        self._readings: dict[int, clock.Readings] | None = None
        self._cpu_seconds: tuple[float, float] | None = None
        self._measured: dict[str, Any] = {}
        """Fields of the profile that perf's samples do not give."""

    def sample(self, raw: Path | None, size_limit: int, cleanup: ExitStack) -> Intake:
        request, workload, pids = self._request, self.workload, self._pids()
        calls = None
        if request.count:
            probes = find_probes(request.count, files_to_search(request.command, pids))
            calls = CallCounter(probes, self._pids(), cleanup, from_exec=workload is not None)
        self._measured["bursts_obstacle"] = self._watch_bursts(cleanup)
        threads = {tid for pid in self._pids() or () for tid in processes.threads_of(pid)}
        if len(threads) * (os.cpu_count() or 1) > MOST_EVENTS:
            self._recording.only_pids = threads
        intake = cleanup.enter_context(Intake(self._recording, raw, size_limit))
        sampler = self._start_sampler(intake.inlet)
        cleanup.callback(sampler.close)
        if workload:
            workload.helpers = {sampler.perf.pid, *([calls.helper] if calls else [])}
        if calls:
            calls.start()
        cpu_time = CpuTime(self._pids(), cleanup, from_exec=workload is not None)
        with ExitStack() as watching:
            host, kept = self._host, self._kept_clock
            if clock.is_worth_following(host, kept) if request.clock is None else request.clock:
                self._readings = clock.follow_clock(self._plan.cpus, self._hold_ns, watching)
            notices.announce(self._plan)
            if sampler.is_per_thread:
                warn(notices.ONLY_EXISTING_THREADS)
            elif self._recording.only_pids:
                tell(notices.EVERY_CPU)
            start = time.monotonic()
            if workload:
                workload.start()
            if self._bursts:
                self._cleanup.callback(self._bursts.start(pids or ()).join)
                watching.callback(self._bursts.stop)
            arrived = self._wait(sampler, intake, cpu_time, start + (request.duration or math.inf))
            self._measured["seconds"] = time.monotonic() - start
        cpu_time.look_at(self._living_pids())
        self._cpu_seconds = cpu_time.seconds()
        self._measured["call_counts"] = calls.calls() if calls else {}
        try:
            sampler.stop()
        finally:
            if workload:
                workload.release(arrived)
        return intake

    def _pids(self) -> list[int] | None:
        """The processes to attach to, or None for the whole system."""
        if self.workload:
            return [self.workload.pid]
        return None if self._request.pid is None else processes.process_tree(self._request.pid)

    def _living_pids(self) -> list[int]:
        """The processes that are being recorded now."""
        if workload := self.workload:
            return [p for p in processes.descendants(os.getpid()) if p not in workload.helpers]
        root = self._request.pid
        return processes.all_processes() if root is None else [root, *processes.descendants(root)]

    def _start_sampler(self, output: BinaryIO) -> Sampler:
        has_too_many = bool(self._recording.only_pids)
        # With too many threads for an event on each thread and CPU, one event on each CPU will do,
        # since the reader drops other processes' records. But only root may open those, and a kept
        # file would hold the other processes' stacks.
        if has_too_many and not self._request.keep_perf_data:
            with suppress(AvxkitError):
                return Sampler(self._plan, output, lambda: None, is_per_thread=False)
        return Sampler(self._plan, output, self._pids, is_per_thread=has_too_many)

    def _watch_bursts(self, cleanup: ExitStack) -> str:
        """Returns why it cannot, as a clause, or else an empty string."""
        request, recording = self._request, self._recording
        if not request.bursts:
            return "--no-bursts was given"
        if not (request.command or request.pid):
            return "-a does not watch for them, though -p does"
        try:
            self._bursts = BurstWatch(request.stack_bytes, self._survey.files, recording.binaries)
        except OSError as error:
            return cause_of(error.errno or 0)
        recording.watcher = self._bursts.watcher
        cleanup.callback(self._bursts.stop)
        return ""

    def _wait(
        self, sampler: Sampler, intake: Intake, cpu_time: CpuTime, deadline: float
    ) -> signal.struct_siginfo | None:
        """Wait for the end of the recording. Returns the signal that ended it, if one did."""
        survey = self._survey
        # perf stops by itself when all that it watched has exited.
        while sampler.perf.poll() is None and not (self.workload and self.workload.is_over()):
            if (now := time.monotonic()) >= deadline or intake.has_failed:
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

    def assemble(self, collected: Collected) -> Profile:
        profile = self._survey.with_switches(assemble(collected, self._recording.binaries))
        host, kept, timer = self._host, self._kept_clock, profile.events.get("time")
        has_slowed = timer and self._plan.later_period in timer.weights
        profile = replace(
            profile,
            rate=1e9 / (self._plan.later_period if has_slowed else self._plan.period),
            cpu_seconds=self._cpu_seconds and self._cpu_seconds[0 if profile.user_only else 1],
            slowdowns={host.name: kept} if kept else {},
            processes=[replace(process, host=host) for process in profile.processes],
            **self._measured,
        )
        if self._bursts:
            profile = with_bursts(profile, self._bursts.stop())
        if self._readings is not None and timer:
            trace = clock.clock_trace(profile, self._readings, self._hold_ns)
            profile = replace(profile, clock=trace)
        if not any(samples.stacks for samples in profile.events.values()):
            raise AvxkitError(notices.no_samples(self._request))
        return profile
