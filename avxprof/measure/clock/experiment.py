"""Runs the trials: bursts of each load between scalar work, and wake-ups from idle."""

import os
import time
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from avxkit.console.errors import AvxkitError
from avxprof import native
from avxprof.measure.clock.trace import Trace

CONTROL = "scalar"

# Microseconds into a trial. Published throttle phases last up to 0.5 ms, and recovery 2 ms.
BURST_START, BURST_END, TRIAL_END = 1_000, 4_000, 10_000
# Gouicem et al. saw a core take 98 ms to slow down when idle, and 29 ms to speed up again.
_IDLE_SECONDS = 0.12
WAKE_END = 60_000

_WARM_UP, _SETTLING = 100_000, 3_000
_BURST_SECONDS, _WAKE_SECONDS = 2.0, 2.2


@dataclass(frozen=True)
class Trials:
    bursts: Mapping[str, Sequence[Trace]]
    """By load, for the loads that this CPU has."""
    wakes: Sequence[Trace]


def run_trials(cpu: int) -> Trials:
    """Pins the calling thread to `cpu`, for good."""
    if not hasattr(native, "ClockProbe"):
        raise AvxkitError("the clock probe runs on x86-64 only. Run it on the server in question.")
    if cpu not in (allowed := sorted(os.sched_getaffinity(0))):
        raise AvxkitError(
            f"this process may not run on CPU {cpu}. Choose one of {', '.join(map(str, allowed))}."
        )
    os.sched_setaffinity(0, {cpu})
    probe = native.ClockProbe()
    wakes = [_wake(probe) for _ in _rounds_for(_WAKE_SECONDS)]
    probe.follow([(CONTROL, _WARM_UP)])
    bursts: dict[str, list[Trace]] = {load: [] for load in probe.loads()}
    # The loads take turns, so that drift in temperature or in the neighbors hits all alike.
    for _ in _rounds_for(_BURST_SECONDS):
        for load, traces in bursts.items():
            traces.append(trace := _burst(probe, load))
            # A trial that was preempted in its burst ends with it, and leaves the core slow.
            if trace.level(TRIAL_END - _SETTLING, TRIAL_END - _SETTLING / 2) is None:
                probe.follow([(CONTROL, _SETTLING)])
    return Trials(bursts, wakes)


def _rounds_for(seconds: float) -> Iterator[None]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield


def _wake(probe: "native.ClockProbe") -> Trace:
    time.sleep(_IDLE_SECONDS)
    return _follow(probe, (CONTROL, WAKE_END))


def _burst(probe: "native.ClockProbe", load: str) -> Trace:
    after = TRIAL_END - BURST_END
    return _follow(probe, (CONTROL, BURST_START), (load, BURST_END - BURST_START), (CONTROL, after))


def _follow(probe: "native.ClockProbe", *phases: tuple[str, int]) -> Trace:
    times, ghz = probe.follow(list(phases))
    return Trace(array("d", times), array("d", ghz))
