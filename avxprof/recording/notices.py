"""What `record` says on stderr, before and after."""

from avxkit.console.terminal import tell, warn
from avxkit.console.units import counted
from avxprof.analysis.caveats import caveats_of
from avxprof.importing.records import UPROBES
from avxprof.profile.model import Profile
from avxprof.recording.events import LicenseCounters
from avxprof.recording.plan import RecordRequest
from avxprof.recording.storage import MEGABYTE

# A few stacks break in every recording, in start-up code for one. They need no remedy.
_SHARE_WORTH_A_WARNING = 0.05
# perf takes about a second for this much.
_BYTES_WORTH_A_NOTICE = 300 * MEGABYTE


def announce(request: RecordRequest, counters: LicenseCounters) -> None:
    if counters.umasks:
        simulated = " on a SIMULATED PMU" if counters.simulated else ""
        tell(f"Sampling {', '.join(counters.umasks)} and time{simulated}.")
    else:
        tell(f"Sampling time in wide code on a timer: {counters.obstacle}.")
    if not request.command and request.duration is None:
        tell("Press Ctrl-C to stop.")


def announce_unwinding(raw_bytes: int) -> None:
    if raw_bytes > _BYTES_WORTH_A_NOTICE:
        tell(f"Unwinding {raw_bytes // MEGABYTE:,} MB of samples.")


def warn_of_full_file(limit: int) -> None:
    warn(
        f"the recording stopped early, at its size limit of {limit // MEGABYTE} MB: --max-size, "
        "or half of the free disk space. The profile covers the time until then."
    )


def no_samples(request: RecordRequest) -> str:
    causes = "was idle or waiting, or ran for less than a millisecond"
    if request.command:
        causes += ", or went into the background, or is setuid"
    return (
        f"no samples were recorded, so {request.output} was not written. Most likely the workload "
        f"{causes}. Put it under load while recording, or record for longer."
    )


def summarize(request: RecordRequest, profile: Profile) -> None:
    caveats = caveats_of(profile)
    total, uncertain, cut_short = caveats.samples, caveats.uncertain, caveats.cut_short
    if profile.lost:
        warn(
            f"perf lost {counted(profile.lost, 'sample')}, so shares may be off. "
            "Write to a faster disk, or lower --stack-bytes."
        )
    if cut_short > total * _SHARE_WORTH_A_WARNING:
        warn(
            f"{cut_short / total:.0%} of the stacks are cut short, and lack their outer callers. "
            f"If they are deep, raise --stack-bytes from {request.stack_bytes}."
        )
    if uncertain > total * _SHARE_WORTH_A_WARNING:
        warn(
            f"{uncertain / total:.0%} of the stacks are marked uncertain, as happens in code with "
            "no unwind data. The sampled function is right, but its callers may be missing."
        )
    if (probing := _samples_in_probes(profile)) > total * _SHARE_WORTH_A_WARNING:
        warn(
            f"at least {probing / total:.0%} of the samples are the cost of --count itself. "
            "For true shares, record again without it."
        )
    if profile.user_only:
        tell(
            "Time in the kernel was not sampled, so shares are of user-mode time. To include it, "
            "run as root or set kernel.perf_event_paranoid=1."
        )
    for name, calls in profile.call_counts.items():
        tell(f"{name}: {counted(calls, 'call')}, {calls / profile.seconds:,.0f} a second")
    tell(
        f"Wrote {request.output}: {counted(total, 'simulated ' * profile.simulated + 'sample')} "
        f"in {profile.seconds:.1f} s "
        f"({profile.lost:,} lost, {uncertain:,} with uncertain callers)."
    )


def _samples_in_probes(profile: Profile) -> int:
    if not profile.call_counts:
        return 0
    probing = [stack.frames[-1].function.object.path == UPROBES for stack in profile.stacks]
    return sum(probing[index] for samples in profile.events.values() for index in samples.stacks)
