"""Runs the small program, built from runtime/marked_loop.c, that times marks."""

import signal
import subprocess

from avxkit.console.errors import AvxkitError
from avxsched.runtime.settings import Settings, marked_loop


def pair_ns(settings: Settings | None) -> float:
    """The median time of a lone thread's pair of marks. With None, no runtime is loaded."""
    return _run(settings, "pair")


def rounds_per_second(
    settings: Settings | None, *, threads: int, steps: int, seconds: float, marked: bool
) -> float:
    """The throughput of all threads together, in rounds of `steps` multiplications."""
    milliseconds = max(1, round(seconds * 1000))
    variant = "marked" if marked else "plain"
    return _run(settings, "throughput", str(threads), str(steps), str(milliseconds), variant)


def _run(settings: Settings | None, *arguments: str) -> float:
    program = marked_loop()
    environment = settings.environment({}) if settings else {}
    result = subprocess.run([program, *arguments], env=environment, capture_output=True, text=True)
    if result.returncode == -signal.SIGSYS:
        raise AvxkitError(
            "a seccomp filter kills programs that mark. In a systemd unit, add the line "
            "SystemCallFilter=sched_getaffinity sched_setaffinity sched_yield"
        )
    if result.returncode:
        raise AvxkitError(f"{program} failed with status {result.returncode}: {result.stderr}")
    return float(result.stdout)
