"""What `record` says on stderr, before and after."""

import re
from collections import Counter

from avxkit.console.terminal import tell, warn
from avxkit.console.units import counted
from avxprof.analysis.caveats import caveats_of
from avxprof.importing.records import UPROBES
from avxprof.profile.model import JIT, Profile, Stack
from avxprof.recording.plan import MOST_STACK_BYTES, Plan, RecordRequest

# A few stacks break in every recording, in start-up code for one. They need no remedy.
_NOTABLE_SHARE, _FEW_SAMPLES, _FEW_SECONDS = 0.05, 10, 0.05
# How to make a runtime name its JIT code, by a pattern for a file that the runtime loads.
_FLAGS_FOR_NAMES = {
    r"/libjvm\.so": "java -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit (or, while it "
    "runs, jcmd PID Compiler.perfmap)",
    r"/(lib)?node(js)?(\.so.*)?$": "node --perf-basic-prof",
    r"/libcoreclr\.so": "DOTNET_PerfMapEnabled=1",
    r"/libllvmlite\.so": "NUMBA_ENABLE_PROFILING=1, in a build of LLVM with perf support",
    r"/libdnnl|/libtorch_cpu": "ONEDNN_JIT_PROFILE=2",
}
_PYTHON_WITH_PERF = re.compile(r"/(lib)?python3\.(1[2-9]|[2-9]\d)[^/]*$", re.M)
EVERY_CPU = "With this many threads, perf samples every CPU. Other processes' samples are dropped."
ONLY_EXISTING_THREADS = (
    "with this many threads and CPUs, perf samples only the threads that exist now. To sample "
    "later ones too, record as root and without --keep-perf-data."
)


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
    if cut_short > max(total * _NOTABLE_SHARE, _FEW_SAMPLES):
        advice = f" Raise --stack-bytes from {request.stack_bytes}."
        warn(
            f"{cut_short / total:.0%} of the stacks are cut short, and lack their outer callers."
            + advice * (too_deep > cut_short / 2 and request.stack_bytes < MOST_STACK_BYTES)
        )
    if uncertain > max(total * _NOTABLE_SHARE, _FEW_SAMPLES):
        warn(
            f"{uncertain / total:.0%} of the stacks are marked uncertain. The sampled function is "
            "right, but its callers may be missing."
        )
    counts = Counter(index for samples in profile.events.values() for index in samples.stacks)
    stacks = [(profile.stacks[index], count / total) for index, count in counts.items()]
    probing = sum(share for s, share in stacks if s.frames[-1].function.object.path == UPROBES)
    if profile.call_counts and probing > _NOTABLE_SHARE:
        warn(
            f"at least {probing:.0%} of the samples are the cost of --count itself. "
            "For true shares, record again without it."
        )
    # Lost samples have a warning of their own.
    unseen = 0 if profile.lost else caveats.unseen or 0
    if unseen > _NOTABLE_SHARE and unseen * (profile.cpu_seconds or 0) > _FEW_SECONDS:
        short = counted(profile.short_threads or 0, "short-lived thread")
        warn(
            f"{unseen:.0%} of the workload's CPU time went unseen, since a thread that runs for "
            f"less than the timer's period is never sampled."
            + f" {short} ended within 2 ms." * bool(profile.short_threads)
            + " To sample such threads, record with --rate 10000, or as root with -a."
        )
    _say_how_to_get_names(profile, stacks)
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


def _say_how_to_get_names(profile: Profile, stacks: list[tuple[Stack, float]]) -> None:
    """Each stack comes with its share of the samples."""
    functions = profile.functions
    paths = "\n".join({function.object.path for function in (*functions, *profile.wide_functions)})
    nameless = sum(share for stack, share in stacks if stack.function.name == JIT)
    if nameless > _NOTABLE_SHARE and any(f.object.path == JIT != f.name for f in functions):
        tell(
            f"{nameless:.0%} of the samples are in JIT code that the runtime's list of names "
            "leaves out. It may have dropped that code before it wrote the list."
        )
    elif nameless > _NOTABLE_SHARE:
        flags = [flag for file, flag in _FLAGS_FOR_NAMES.items() if re.search(file, paths, re.M)]
        tell(
            f"{nameless:.0%} of the samples are in nameless JIT code. For names, use "
            f"{' or '.join(flags) or 'the option with which its runtime writes /tmp/perf-PID.map'}."
        )
    lone = sum(share for stack, share in stacks if len(stack.frames) == 1)
    if lone > _NOTABLE_SHARE and "/libjvm.so" in paths:
        tell("For the callers of compiled Java code, use java -XX:+PreserveFramePointer.")
    if _PYTHON_WITH_PERF.search(paths) and not any(f.name[:4] == "py::" for f in functions):
        tell("To see Python functions in stacks, run python -X perf, or set PYTHONPERFSUPPORT=1.")
