"""What `record` says on stderr, before and after."""

import re
from collections import Counter

from avxkit.console.terminal import tell, warn
from avxkit.console.units import counted
from avxprof.analysis.caveats import caveats_of
from avxprof.importing.records import UPROBES
from avxprof.profile.model import JIT, Profile
from avxprof.recording.plan import MOST_STACK_BYTES, Plan, RecordRequest
from avxprof.recording.storage import MEGABYTE

# A few stacks break in every recording, in start-up code for one. They need no remedy.
_SHARE_WORTH_A_WARNING, _FEW_SAMPLES, _FEW_SECONDS = 0.05, 10, 0.05
# How to make a runtime name its JIT code, by a pattern for a file that the runtime loads.
_FLAGS_FOR_NAMES = {
    r"/libjvm\.so": "java -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit (or, while it "
    "runs, jcmd PID Compiler.perfmap)",
    r"/(lib)?node(js)?(\.so.*)?$": "node --perf-basic-prof",
    r"/libcoreclr\.so": "DOTNET_PerfMapEnabled=1",
    r"/libllvmlite\.so": "NUMBA_ENABLE_PROFILING=1, in a build of LLVM with perf support",
    r"/libdnnl|/libtorch_cpu": "ONEDNN_JIT_PROFILE=2",
}
_PYTHON_WITH_PERF = re.compile(r"/(lib)?python3\.(1[2-9]|[2-9]\d)[^/]*$")


def announce(plan: Plan) -> None:
    request, counters = plan.request, plan.counters
    if counters.umasks:
        simulated = " on a SIMULATED PMU" if counters.simulated else ""
        tell(f"Sampling {', '.join(counters.umasks)} and time{simulated}.")
    else:
        tell(f"Sampling time in wide code on a timer: {counters.obstacle}.")
    if plan.is_limited_by_reader:
        tell(
            f"The timer runs at only {1e9 / plan.period:.0f} Hz, so that one core can unwind the "
            f"samples of {len(plan.cpus)} busy CPUs. --rate sets it."
        )
    if not request.command and request.duration is None:
        tell("Press Ctrl-C to stop.")


def explain_many_threads(*, misses_new_ones: bool) -> None:
    if misses_new_ones:
        warn(
            "with this many threads and CPUs, perf samples only the threads that exist now. To "
            "sample later ones too, record as root and without --keep-perf-data."
        )
    else:
        tell(
            "With this many threads, perf samples every CPU. Other processes' samples are dropped."
        )


def warn_of_full_file(request: RecordRequest, limit: int) -> None:
    warn(
        f"{request.keep_perf_data} ends early, at its size limit of {limit // MEGABYTE} MB: "
        "--max-size, or half of the free disk space. The profile covers the whole recording."
    )


def no_samples(request: RecordRequest) -> str:
    causes = "was idle or waiting, or ran for less than a millisecond"
    if request.command:
        causes += ", or went into the background, or is setuid"
    return (
        f"no samples were recorded, so {request.output} was not written. Most likely the workload "
        f"{causes}. Put it under load while recording, or record for longer."
    )


def summarize(request: RecordRequest, profile: Profile, too_deep: int) -> None:
    caveats = caveats_of(profile)
    total, uncertain, cut_short = caveats.samples, caveats.uncertain, caveats.cut_short
    if profile.lost:
        warn(
            f"perf lost {counted(profile.lost, 'sample')}, so shares may be off. "
            "Lower --rate or --stack-bytes."
        )
    if cut_short > max(total * _SHARE_WORTH_A_WARNING, _FEW_SAMPLES):
        advice = f" Raise --stack-bytes from {request.stack_bytes}."
        warn(
            f"{cut_short / total:.0%} of the stacks are cut short, and lack their outer callers."
            + advice * (too_deep > cut_short / 2 and request.stack_bytes < MOST_STACK_BYTES)
        )
    if uncertain > max(total * _SHARE_WORTH_A_WARNING, _FEW_SAMPLES):
        warn(
            f"{uncertain / total:.0%} of the stacks are marked uncertain. The sampled function is "
            "right, but its callers may be missing."
        )
    if (probing := _samples_in_probes(profile)) > total * _SHARE_WORTH_A_WARNING:
        warn(
            f"at least {probing / total:.0%} of the samples are the cost of --count itself. "
            "For true shares, record again without it."
        )
    _warn_of_unseen_time(profile, caveats.unseen or 0)
    _say_how_to_get_names(profile, total)
    if profile.user_only:
        tell(
            "Time in the kernel was not sampled, so shares are of user-mode time. To include it, "
            "run as root or set kernel.perf_event_paranoid=1."
        )
    if bursts := profile.bursts:
        if bursts.functions:
            tell(f"Found bursts of wide code in {counted(len(bursts.functions), 'function')}.")
        if bursts.undercount:
            tell(f"Bursts may have been missed, because {bursts.undercount}.")
    elif request.bursts:
        tell(f"Bursts of wide code were not watched, because {profile.bursts_obstacle}.")
    for name, calls in profile.call_counts.items():
        tell(f"{name}: {counted(calls, 'call')}, {calls / profile.seconds:,.0f} a second")
    tell(
        f"Wrote {request.output}: {counted(total, 'simulated ' * profile.simulated + 'sample')} "
        f"in {profile.seconds:.1f} s "
        f"({profile.lost:,} lost, {uncertain:,} with uncertain callers)."
    )


def _warn_of_unseen_time(profile: Profile, unseen: float) -> None:
    # Lost samples have a warning of their own.
    seconds = unseen * (profile.cpu_seconds or 0)
    if not profile.lost and unseen > _SHARE_WORTH_A_WARNING and seconds > _FEW_SECONDS:
        short = counted(profile.short_threads or 0, "short-lived thread")
        warn(
            f"{unseen:.0%} of the workload's CPU time went unseen, since a thread that runs for "
            f"less than the timer's period is never sampled."
            + f" {short} ended within 2 ms." * bool(profile.short_threads)
            + " To sample such threads, record with --rate 10000, or as root with -a."
        )


def _say_how_to_get_names(profile: Profile, total: int) -> None:
    counts = Counter(index for samples in profile.events.values() for index in samples.stacks)
    leaves = [(profile.stacks[index].frames[0].function, count) for index, count in counts.items()]
    nameless = sum(count for function, count in leaves if function.name == JIT)
    functions = {frame.function for frame in {f for stack in profile.stacks for f in stack.frames}}
    paths = {function.object.path for function in (*functions, *profile.wide_functions)}
    has_names = any(function.object.path == JIT != function.name for function in functions)
    if nameless > total * _SHARE_WORTH_A_WARNING and has_names:
        tell(
            f"{nameless / total:.0%} of the samples are in JIT code that the runtime's list of "
            "names leaves out. It may have dropped that code before it wrote the list."
        )
    elif nameless > total * _SHARE_WORTH_A_WARNING:
        flags = [
            f for file, f in _FLAGS_FOR_NAMES.items() if any(re.search(file, p) for p in paths)
        ]
        tell(
            f"{nameless / total:.0%} of the samples are in nameless JIT code. For names, use "
            f"{' or '.join(flags) or 'the option with which its runtime writes /tmp/perf-PID.map'}."
        )
    lone = sum(n for index, n in counts.items() if len(profile.stacks[index].frames) == 1)
    if lone > total * _SHARE_WORTH_A_WARNING and any("/libjvm.so" in path for path in paths):
        tell("For the callers of compiled Java code, use java -XX:+PreserveFramePointer.")
    if any(map(_PYTHON_WITH_PERF.search, paths)) and not any(
        f.name[:4] == "py::" for f in functions
    ):
        tell(
            "To see Python functions in the stacks, run python -X perf, or set PYTHONPERFSUPPORT=1."
        )


def _samples_in_probes(profile: Profile) -> int:
    if not profile.call_counts:
        return 0
    probing = [stack.frames[-1].function.object.path == UPROBES for stack in profile.stacks]
    return sum(probing[index] for samples in profile.events.values() for index in samples.stacks)
