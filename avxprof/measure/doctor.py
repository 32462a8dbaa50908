"""What this machine can measure, and how to get what it lacks."""

import os
from collections.abc import Iterator
from pathlib import Path

from avxkit.console.errors import AvxkitError
from avxkit.host.cpu_models import cpu_advice, cpu_model
from avxkit.host.machine import Host, paranoid_level, pmu_type
from avxkit.host.perf import perf_failure, run_perf
from avxkit.host.slowdown import kept_slowdown
from avxprof.analysis.caveats import SIMULATED_NOTE
from avxprof.native import BurstWatcher
from avxprof.recording.events import check_timer, probe_license_counters

Check = tuple[str, bool, str]
"""A facility, whether it is available, and either what is there or the cause and the remedy."""

_CAP_SYS_ADMIN, _CAP_PERFMON = 21, 38
_LICENSES = "license counters"
_WITHOUT_COUNTERS = (
    "`avxprof record` samples on a timer, which shows the time in wide code, and "
    "`avxprof clock` measures the frequency."
)


def diagnose(host: Host) -> tuple[str, list[Check]]:
    """The conclusion, and the checks behind it. It measures no process but its own children."""
    frequency, checks = cpu_advice(host), []
    if kept := kept_slowdown(host):
        drop = f"a drop of up to {kept.drop(2):.0%} ({kept.ghz} GHz)" if kept.drops else "no drop"
        frequency = f"`avxprof clock` has measured {drop} under wide code on this host."
    try:
        if (result := run_perf("version")).returncode:
            raise perf_failure(result.stderr)
        checks.append(("perf", True, result.stdout.strip()))
        check_timer()
    except AvxkitError as error:
        checks.append(("timer" if checks else "perf", False, str(error)))
        ability = "cannot record yet, but it can read profiles and run `clock`"
    else:
        checks += _facilities(host)
        counts = any(is_there for name, is_there, _ in checks if name == _LICENSES)
        ability = f"can record the {'license that code runs at' if counts else 'time in wide code'}"
    return f"{frequency} Here avxprof {ability}.", checks


def _facilities(host: Host) -> Iterator[Check]:
    yield "timer", True, "For `avxprof record` on your own processes."
    try:
        BurstWatcher(0).stop()
        yield "bursts", True, "`avxprof record` watches for them with hardware breakpoints."
    except OSError as error:
        yield "bursts", False, f"No hardware breakpoint works here: {error.strerror}."

    if (counters := probe_license_counters()).umasks:
        note = f" {SIMULATED_NOTE}" * counters.simulated
        yield _LICENSES, True, f"{', '.join(counters.umasks)}.{note}"
    else:
        remedy = "Only Skylake-SP, Cascade Lake, Ice Lake, Tiger Lake and Rocket Lake have them."
        if cpu_model(host.cpu_id).umasks:
            remedy = "Use a bare-metal machine, or turn on the virtual PMU (in QEMU, -cpu host)."
        yield _LICENSES, False, f"Missing: {counters.obstacle}. {remedy} {_WITHOUT_COUNTERS}"

    try:
        Path("/proc/kcore").open("rb").close()
        in_kernel = "and classed from /proc/kcore"
    except OSError as error:
        in_kernel = f"but unscanned: /proc/kcore: {error.strerror}"
    yield _privilege("kernel samples", 1, f"Time in the kernel is sampled too, {in_kernel}.")
    yield _privilege("all processes", 0, "For `avxprof record -a`.")

    lacks = "" if _has_capability(_CAP_SYS_ADMIN) else "root (CAP_SYS_ADMIN)"
    lacks = "a kernel built with CONFIG_UPROBE_EVENTS" if pmu_type("uprobe") is None else lacks
    count = "`avxprof record --count`"
    yield "call counts", not lacks, f"{count} needs {lacks}." if lacks else f"For {count}."


def _privilege(name: str, needed_level: int, use: str) -> Check:
    level = paranoid_level()
    if _has_capability(_CAP_PERFMON) or (level is not None and level <= needed_level):
        return name, True, use
    root = "Add CAP_PERFMON to this container" if os.geteuid() == 0 else "Run as root"
    return name, False, f"{root}, or `sudo sysctl kernel.perf_event_paranoid={needed_level}`."


def _has_capability(number: int) -> bool:
    """CAP_SYS_ADMIN implies the others that perf asks for."""
    status = Path("/proc/self/status").read_text()
    effective = int(status.partition("CapEff:")[2].split()[0], 16)
    return bool(effective & (1 << number | 1 << _CAP_SYS_ADMIN))
