"""The avxprof command line."""

import atexit
import gc
import sys

import click

from avxkit.console.boundary import CONTEXT_SETTINGS, LazyGroup, run, version_option

_SUMMARIES = {
    "record": "Sample a workload, and save a profile.",
    "flame": "Draw the call paths into wide code.",
    "report": "Say what ran, what it cost and what to try.",
    "timeline": "Draw which CPU ran wide code, and when.",
    "export": "Write a profile as pprof.",
    "run": "Run a command as an older CPU.",
    "stat": "Count cycles per license, with no sampling.",
    "compare": "Time a command with and without a remedy.",
    "clock": "Measure whether wide code slows this CPU.",
    "doctor": "Say what this machine can measure.",
}


@click.group(
    "avxprof",
    cls=LazyGroup,
    package="avxprof.commands",
    summaries=_SUMMARIES,
    context_settings=CONTEXT_SETTINGS,
)
@version_option
def command() -> None:
    """Find which wide vector code runs, and what it costs.

    \b
    Examples:
      avxprof record -- ./server --requests 1000
      avxprof report
      avxprof flame > out.svg
    """


def main() -> None:
    if sys.argv[1:2] == ["flame"]:
        # All that it imports and builds lives to the end, so looking for garbage only costs.
        gc.disable()
        atexit.register(gc.freeze)
    run(command, wrappers=("record", "run", "stat"))
