"""What this machine can measure, and how to get what it lacks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from avxkit.console.errors import AvxkitError
from avxkit.host.cpu_models import cpu_advice, cpu_model
from avxkit.host.machine import Host, local_host, paranoid_level, pmu_type
from avxkit.host.perf import perf_failure, run_perf
from avxkit.host.slowdown import kept_slowdown
from avxprof.analysis.caveats import SIMULATED_NOTE
from avxprof.native import BurstWatcher
from avxprof.recording.events import check_timer, probe_license_counters

_CAP_SYS_ADMIN, _CAP_PERFMON = 21, 38
_WITHOUT_COUNTERS = (
    "`avxprof record` samples on a timer, which shows the time in wide code, and "
    "`avxprof clock` measures the frequency."
)


@dataclass(frozen=True)
class Check:
    name: str
    available: bool
    detail: str
    """What is there or, if nothing, the cause and the remedy."""


@dataclass(frozen=True)
class Diagnosis:
    host: Host
    conclusion: str
    checks: Sequence[Check]


def diagnose() -> Diagnosis:
    """Measures no process but its own children."""
    host = local_host()
    try:
        checks = [_perf()]
    except AvxkitError as error:
        return _cannot_record(host, Check("perf", False, str(error)))
    try:
        check_timer()
    except AvxkitError as error:
        return _cannot_record(host, *checks, Check("timer", False, str(error)))
    licenses = _license_counters(host)
    checks += [
        Check("timer", True, "For `avxprof record` on your own processes."),
        _bursts(),
        licenses,
        _privilege("kernel samples", 1, _kernel_use()),
        _privilege("all processes", 0, "For `avxprof record -a`."),
        _call_counts(),
    ]
    ability = "the license that code runs at" if licenses.available else "the time in wide code"
    return Diagnosis(host, f"{_frequency(host)} Here avxprof can record {ability}.", checks)


def _cannot_record(host: Host, *checks: Check) -> Diagnosis:
    conclusion = "Here avxprof cannot record yet, but it can read profiles and run `clock`."
    return Diagnosis(host, f"{_frequency(host)} {conclusion}", checks)


def _perf() -> Check:
    result = run_perf("version")
    if result.returncode:
        raise perf_failure(result.stderr)
    return Check("perf", True, result.stdout.strip())


def _frequency(host: Host) -> str:
    if not (kept := kept_slowdown(host)):
        return cpu_advice(host)
    drop = f"a drop of up to {kept.drop(2):.0%} ({kept.ghz} GHz)" if kept.drops else "no drop"
    return f"`avxprof clock` has measured {drop} under wide code on this host."


def _bursts() -> Check:
    try:
        BurstWatcher(0).stop()
    except OSError as error:
        return Check("bursts", False, f"No hardware breakpoint works here: {error.strerror}.")
    return Check("bursts", True, "`avxprof record` watches for them with hardware breakpoints.")


def _kernel_use() -> str:
    try:
        with open("/proc/kcore", "rb"):
            return "Time in the kernel is sampled too, and classed from /proc/kcore."
    except OSError as error:
        return f"Time in the kernel is sampled too, but unscanned: /proc/kcore: {error.strerror}."


def _license_counters(host: Host) -> Check:
    counters = probe_license_counters()
    if counters.umasks:
        detail = f"{', '.join(counters.umasks)}. {SIMULATED_NOTE if counters.simulated else ''}"
        return Check("license counters", True, detail.strip())
    if cpu_model(host.cpu_id).umasks:
        remedy = "Use a bare-metal machine, or turn on the virtual PMU (in QEMU, -cpu host)."
    else:
        remedy = "Only Skylake-SP, Cascade Lake, Ice Lake, Tiger Lake and Rocket Lake have them."
    detail = f"Missing: {counters.obstacle}. {remedy} {_WITHOUT_COUNTERS}"
    return Check("license counters", False, detail)


def _privilege(name: str, needed_level: int, use: str) -> Check:
    level = paranoid_level()
    if _has_capability(_CAP_PERFMON) or (level is not None and level <= needed_level):
        return Check(name, True, use)
    root = "Add CAP_PERFMON to this container" if os.geteuid() == 0 else "Run as root"
    return Check(
        name, False, f"{root}, or `sudo sysctl kernel.perf_event_paranoid={needed_level}`."
    )


def _call_counts() -> Check:
    if pmu_type("uprobe") is None:
        remedy = "`avxprof record --count` needs a kernel built with CONFIG_UPROBE_EVENTS."
        return Check("call counts", False, remedy)
    if not _has_capability(_CAP_SYS_ADMIN):
        return Check("call counts", False, "`avxprof record --count` needs root (CAP_SYS_ADMIN).")
    return Check("call counts", True, "For `avxprof record --count`.")


def _has_capability(number: int) -> bool:
    """CAP_SYS_ADMIN implies the others that perf asks for."""
    status = Path("/proc/self/status").read_text()
    effective = int(status.partition("CapEff:")[2].split()[0], 16)
    return bool(effective & (1 << number | 1 << _CAP_SYS_ADMIN))
