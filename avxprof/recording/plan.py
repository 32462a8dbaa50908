"""What to record, and the perf options that follow from it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from avxkit.console.errors import AvxkitError
from avxprof.importing.header import FAST_TIMER, SLOW_TIMER
from avxprof.recording.events import (
    TIMER_PERIOD_NS,
    LicenseCounters,
    license_event,
    prime_from,
    probe_license_counters,
    sampled_license_event,
    timer_event,
)

# perf's own 8192 cuts nearly a third of the stacks of nginx under TLS load.
DEFAULT_STACK_BYTES = 16384
MOST_STACK_BYTES = 65528
# Fire on the first cycle of each throttle phase, and keep the latest returns. Unlike all
# branches, those are not pushed out by a loop that runs while the interrupt is on its way.
# x86 takes no period below 2, so each sample stands for two phases.
_THROTTLE_START_TERMS = ("cmask=1", "edge=1", "period=2", "branch_type=any_ret")
# What one slow core can unwind, with the scan and the report included. See docs/benchmarks.md.
_MOST_SAMPLES_A_SECOND = 32_000
# A sample costs its thread some 20 us, whatever the size of the stack copy. At 199 Hz that is half
# a percent, and eight seconds give a share within 2.5 points.
_LONGEST_PERIOD_NS, _SAMPLES_WANTED = 5_025_000, 500
# A command may end at any moment, so it starts at the full rate. That lasts until its living
# processes have used this much, since a slow timer would miss processes that are all short-lived.
CPU_SECONDS_AT_FULL_RATE = 2


@dataclass(frozen=True)
class RecordRequest:
    output: Path
    command: Sequence[str] = ()
    pid: int | None = None
    """With no command and no pid, the whole system is recorded."""
    source: str = "auto"
    duration: float | None = None
    count: Sequence[str] = ()
    lbr: bool = False
    bursts: bool = True
    clock: bool | None = None
    """None leaves it to what is known of the host."""
    rate: float | None = None
    stack_bytes: int = DEFAULT_STACK_BYTES
    max_megabytes: int | None = None
    keep_perf_data: Path | None = None


def choose_counters(request: RecordRequest) -> LicenseCounters:
    if request.source == "timer":
        counters = LicenseCounters({}, obstacle="--source timer was given")
    else:
        counters = probe_license_counters()
    if request.source == "license" and not counters.umasks:
        raise AvxkitError(
            f"cannot sample license events: {counters.obstacle}. They take bare metal with a "
            "Skylake-SP to Rocket Lake CPU. --source timer measures time in wide code anywhere."
        )
    if request.lbr and (obstacle := _obstacle_to_lbr(counters)):
        raise AvxkitError(
            f"cannot use --lbr: {obstacle}. It takes the THROTTLE event and the branch records of "
            "Skylake-SP or Cascade Lake. Record without it."
        )
    return counters


def _obstacle_to_lbr(counters: LicenseCounters) -> str:
    if counters.umasks and "throttle" not in counters.umasks:
        return "this CPU counts license levels, but not throttling"
    return "a simulated PMU has no branch records" if counters.simulated else counters.obstacle


class Plan:
    """The events to sample, and the timer's periods in nanoseconds."""

    def __init__(self, request: RecordRequest, counters: LicenseCounters) -> None:
        self.request, self.counters = request, counters
        every_cpu = range(os.cpu_count() or 1)
        self.cpus = sorted(os.sched_getaffinity(0)) if request.command else list(every_cpu)
        """Those that the workload could keep busy."""
        # The license levels together fire about as often as the timer.
        self._samples_per_period = 2 if counters.umasks else 1
        timers = len(self.cpus) * self._samples_per_period
        affordable = timers * TIMER_PERIOD_NS * 1000 // _MOST_SAMPLES_A_SECOND
        wanted = _wanted_period(request)
        self.is_limited_by_reader = not request.rate and affordable > 1.01 * wanted
        self.period = self.later_period = prime_from(
            wanted if request.rate else max(wanted, affordable)
        )
        # perf can switch from one timer to another, but cannot change the period of an event. So
        # the license events keep theirs, and the timer keeps in step with them.
        if not (request.rate or request.duration or counters.umasks):
            self.later_period = max(self.period, prime_from(_LONGEST_PERIOD_NS))

    @property
    def has_two_timers(self) -> bool:
        return self.period != self.later_period

    @property
    def flow(self) -> float:
        """About how many bytes a second perf gets from one busy CPU."""
        return self._samples_per_period * self.request.stack_bytes * 1e9 / self.period

    @property
    def events(self) -> list[str]:
        if self.has_two_timers:
            return [
                # perf's first event also reports mappings and forks, so it must never be disabled.
                "dummy",
                timer_event(self.period, f"name={FAST_TIMER}"),
                timer_event(self.later_period, f"name={SLOW_TIMER}"),
            ]
        licenses = (
            license_event(name, umask, *_THROTTLE_START_TERMS)
            if self.request.lbr and name == "throttle"
            else sampled_license_event(name, umask, self.period)
            for name, umask in self.counters.umasks.items()
        )
        return [*licenses, timer_event(self.period)]


def _wanted_period(request: RecordRequest) -> int:
    if request.rate:
        return round(1e9 / request.rate)
    if not request.duration:
        return TIMER_PERIOD_NS if request.command else _LONGEST_PERIOD_NS
    period = min(request.duration * 1e9 / _SAMPLES_WANTED, _LONGEST_PERIOD_NS)
    return max(round(period), TIMER_PERIOD_NS)


def perf_options(request: RecordRequest, counters: LicenseCounters) -> list[str]:
    return [
        *(part for event in Plan(request, counters).events for part in ("-e", event)),
        # Distributions build without frame pointers.
        *("--call-graph", f"dwarf,{request.stack_bytes}"),
        "--sample-cpu",
        # JIT compilers, the burst watcher and the clock probe all tell the time by it.
        *("--clockid", "monotonic"),
        # A thread that ends then says for how long each counter ran.
        *(["--stat"] if counters.umasks else []),
        # Watching for BPF programs adds a second to perf's exit.
        "--no-bpf-event",
        # Or perf copies every sampled file into ~/.debug.
        "--no-buildid-cache",
    ]
