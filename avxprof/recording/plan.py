"""What to record, and the perf options that follow from it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from math import inf, isqrt
from pathlib import Path

from avxkit.console.errors import AvxkitError
from avxprof.importing.header import FAST_TIMER, SLOW_TIMER
from avxprof.recording.events import LicenseCounters, license_event, probe_license_counters

# Every period is prime, so that it keeps step with no loop in the workload.
# 997 Hz. At 1000 Hz a load with a 1 ms rhythm is always caught in the same phase.
_SHORTEST_PERIOD_NS = 1_003_001
# A throttle phase of 10 us lasts 19,000 cycles even at 1.9 GHz, so each one gets a sample.
_THROTTLE_PERIOD = 18_013
# A busy core is always at one of the levels, so together they fire about as often as the timer.
_LEVEL_PERIOD = 2_500_009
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
    obstacle = "a simulated PMU has no branch records" if counters.simulated else counters.obstacle
    if counters.umasks and "throttle" not in counters.umasks:
        obstacle = "this CPU counts license levels, but not throttling"
    if request.lbr and obstacle:
        raise AvxkitError(
            f"cannot use --lbr: {obstacle}. It takes the THROTTLE event and the branch records of "
            "Skylake-SP or Cascade Lake. Record without it."
        )
    return counters


class Plan:
    """The events to sample, and the timer's periods in nanoseconds."""

    def __init__(self, request: RecordRequest, counters: LicenseCounters) -> None:
        self.request, self.counters = request, counters
        every_cpu = range(os.cpu_count() or 1)
        self.cpus = sorted(os.sched_getaffinity(0)) if request.command else list(every_cpu)
        """Those that the workload could keep busy."""
        # The license levels together fire about as often as the timer.
        samples_per_period = 2 if counters.umasks else 1
        timers = len(self.cpus) * samples_per_period
        affordable = timers * _SHORTEST_PERIOD_NS * 1000 // _MOST_SAMPLES_A_SECOND
        wanted = _wanted_period(request)
        self.is_limited_by_reader = not request.rate and affordable > 1.01 * wanted
        self.period = _prime_from(wanted if request.rate else max(wanted, affordable))
        self.later_period = self.period
        # perf can switch from one timer to another, but cannot change the period of an event. So
        # the license events keep theirs, and the timer keeps in step with them.
        if not (request.rate or request.duration or counters.umasks):
            self.later_period = max(self.period, _prime_from(_LONGEST_PERIOD_NS))
        self.has_two_timers = self.period != self.later_period
        self.flow = samples_per_period * request.stack_bytes * 1e9 / self.period
        """About how many bytes a second perf gets from one busy CPU."""

    def perf_options(self) -> list[str]:
        return [
            *(part for event in self._events() for part in ("-e", event)),
            # Distributions build without frame pointers.
            *("--call-graph", f"dwarf,{self.request.stack_bytes}"),
            "--sample-cpu",
            # JIT compilers, the burst watcher and the clock probe all tell the time by it.
            *("--clockid", "monotonic"),
            # A thread that ends then says for how long each counter ran.
            *(["--stat"] if self.counters.umasks else []),
            # Watching for BPF programs adds a second to perf's exit.
            "--no-bpf-event",
            # Or perf copies every sampled file into ~/.debug.
            "--no-buildid-cache",
        ]

    def _events(self) -> Iterator[str]:
        level = [f"period={_prime_from(_LEVEL_PERIOD * self.period // _SHORTEST_PERIOD_NS)}"]
        throttle = _THROTTLE_START_TERMS if self.request.lbr else [f"period={_THROTTLE_PERIOD}"]
        for name, umask in self.counters.umasks.items():
            yield license_event(name, umask, *(throttle if name == "throttle" else level))
        # The modifier I leaves out idle CPUs.
        if not self.has_two_timers:
            yield f"cpu-clock/period={self.period}/I"
        else:
            # perf's first event also reports mappings and forks, so it must never be disabled.
            yield "dummy"
            yield f"cpu-clock/period={self.period},name={FAST_TIMER}/I"
            yield f"cpu-clock/period={self.later_period},name={SLOW_TIMER}/I"


def _wanted_period(request: RecordRequest) -> int:
    if request.rate:
        return round(1e9 / request.rate)
    if request.command and not request.duration:
        return _SHORTEST_PERIOD_NS
    period = min((request.duration or inf) * 1e9 / _SAMPLES_WANTED, _LONGEST_PERIOD_NS)
    return max(round(period), _SHORTEST_PERIOD_NS)


def _prime_from(number: int) -> int:
    return next(n for n in count(number) if all(n % d for d in range(2, isqrt(n) + 1)))
