"""What to record, and the perf options that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from avxkit.console.errors import AvxkitError
from avxprof.recording.events import (
    TIMER_EVENT,
    LicenseCounters,
    license_event,
    probe_license_counters,
    sampled_license_event,
)

# perf's own 8192 cuts nearly a third of the stacks of nginx under TLS load.
DEFAULT_STACK_BYTES = 16384
# Fire on the first cycle of each throttle phase, and keep the latest returns. Unlike all
# branches, those are not pushed out by a loop that runs while the interrupt is on its way.
_THROTTLE_START_TERMS = ("cmask=1", "edge=1", "period=1", "branch_type=any_ret")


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


def perf_options(request: RecordRequest, counters: LicenseCounters) -> list[str]:
    events = [
        license_event(name, umask, *_THROTTLE_START_TERMS)
        if request.lbr and name == "throttle"
        else sampled_license_event(name, umask)
        for name, umask in counters.umasks.items()
    ]
    return [
        *(part for event in (*events, TIMER_EVENT) for part in ("-e", event)),
        # Distributions build without frame pointers.
        *("--call-graph", f"dwarf,{request.stack_bytes}"),
        "--sample-cpu",
        # Watching for BPF programs adds a second to perf's exit.
        "--no-bpf-event",
        # Or perf copies every sampled file into ~/.debug.
        "--no-buildid-cache",
    ]
