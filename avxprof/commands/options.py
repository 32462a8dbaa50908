"""Options and output that several subcommands share."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import click

from avxkit.console.terminal import warn

Callback = TypeVar("Callback", bound=Callable[..., object])


def profile_inputs(callback: Callback) -> Callback:
    """Adds the parameters `inputs` and `sysroot`, for avxprof.load."""
    inputs = click.option(
        "-i",
        "--input",
        "inputs",
        multiple=True,
        metavar="FILE",
        type=click.Path(path_type=Path, readable=False),
        help="A profile, perf.data or `perf script` text. Several merge.  "
        "[default: avxprof.profile]",
    )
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
    baseline = click.option(
        "--baseline",
        metavar="OLD",
        type=click.Path(path_type=Path, readable=False),
        help="Show what changed since this profile, which may be of another build.",
    )
    focus = click.option(
        "--focus",
        metavar="REGEX",
        type=pattern,
        help="Keep the stacks that pass through a function whose name matches.",
    )
    start, end = (
        click.option(flag, name, metavar="SECONDS", type=_seconds, help=f"Keep what ran {words}.")
        for flag, name, words in (
            ("--from", "start", "from this time on the timeline"),
            ("--to", "end", "before this time"),
        )
    )
    return baseline(focus(start(end(callback))))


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
