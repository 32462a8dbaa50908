"""Options and output that several subcommands share."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import click

from avxkit.console.boundary import ANY_PATH
from avxkit.console.terminal import warn

Callback = TypeVar("Callback", bound=Callable[..., object])


class _Duration(click.FloatRange):
    name = "number of seconds"


class _ProcessId(click.IntRange):
    name = "process id"


def file_option(*names: str, dir_okay: bool = True, **more: Any) -> Callable[[Callback], Callback]:
    kind = click.Path(path_type=Path, readable=False, dir_okay=dir_okay)
    return click.option(*names, type=kind, **{"metavar": "FILE", **more})


def profile_inputs(callback: Callback) -> Callback:
    """Adds the parameters `inputs` and `sysroot`, for avxprof.load."""
    kinds = "A profile, perf.data or `perf script` text. Several merge.  [default: avxprof.profile]"
    inputs = file_option("-i", "--input", "inputs", multiple=True, help=kinds)
    sysroot = click.option(
        "--sysroot",
        metavar="DIR",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        help="Where the binaries of a perf.data or text input are; / for this machine.",
    )
    stray = click.argument("stray", nargs=-1, metavar="", expose_value=False, callback=_needs_flag)
    return inputs(sysroot(stray(callback)))


def selection_options(callback: Callback) -> Callback:
    """Adds the parameters `baseline`, and those of a Selection."""
    changes = "Show what changed since this profile, which may be of another build."
    baseline = file_option("--baseline", metavar="OLD", help=changes)
    matches = "Keep the stacks that pass through a function whose name matches."
    focus = click.option("--focus", metavar="REGEX", type=pattern, help=matches)
    time = partial(click.option, metavar="SECONDS", type=_seconds)
    start = time("--from", "start", help="Keep what ran from this time on the timeline.")
    end = time("--to", "end", help="Keep what ran before this time.")
    return baseline(focus(start(end(callback))))


def target_options(callback: Callback) -> Callback:
    """Adds the parameters `pid`, `duration` and `command`. With -a there is no pid or command."""

    @click.option(
        "-p", "--pid", type=_ProcessId(1), metavar="PID", help="A process and its descendants."
    )
    @click.option("-a", "--all", "whole_system", is_flag=True, help="The whole system.")
    @click.option(
        "--duration",
        type=_Duration(0, min_open=True),
        metavar="SECONDS",
        help="Stop after this long, end COMMAND and its children with SIGTERM, and exit 0.",
    )
    @click.argument("command", nargs=-1, type=ANY_PATH, metavar="(-p PID | -a | -- COMMAND...)")
    @wraps(callback)
    def checked(whole_system: bool, **options: Any) -> object:
        if (options["pid"] is not None) + whole_system + bool(options["command"]) != 1:
            targets = "exactly one of -p PID, -a and -- COMMAND"
            raise click.UsageError(f"give {targets}. --duration SECONDS limits the time.")
        if math.isnan(options["duration"] or 0):
            raise click.BadParameter("not a number", param_hint="--duration")
        return callback(**options)

    return cast(Callback, checked)


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.MULTILINE)
    except (re.error, OverflowError) as error:
        raise ValueError(f"{error}. Put a backslash before a plain ( [ or *.") from None


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (seconds := float(text.lower().removesuffix("s"))) < math.inf:
            return seconds
    raise ValueError(f"{text!r} is not a number of seconds, such as 1.5.")


def _needs_flag(_: click.Context, __: click.Parameter, words: tuple[str, ...]) -> None:
    if words:
        raise click.UsageError(f"Unexpected {words[0]!r}. A profile goes after -i.")


def format_option(*formats: str) -> Callable[[Callback], Callback]:
    """Adds the parameter `output_format`, whose default is the first."""
    return click.option(
        "--format",
        "output_format",
        type=click.Choice(formats, case_sensitive=False),
        default=formats[0],
        show_default=True,
        help="What to print.",
    )


def print_document(document: str | bytes, warnings: Iterable[str] = ()) -> None:
    """Text is UTF-8 whatever the locale. It goes to a file, so its warnings are also said aloud."""
    sys.stdout.buffer.write(document.encode() if isinstance(document, str) else document)
    sys.stdout.buffer.flush()
    for sentence in warnings:
        warn(sentence)


def print_json(document: dict[str, object]) -> None:
    print(json.dumps(document, indent=2))
