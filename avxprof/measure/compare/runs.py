"""One run of the user's command, plain or under a prefix."""

import math
import os
import re
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from avxkit.console.errors import AvxkitError
from avxkit.host.launch import inherited_environment

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+(\.\d*)?")
_LINES_SHOWN, _CHARACTERS_SHOWN = 20, 4000
_GRACE_SECONDS = 5


@dataclass(frozen=True)
class Variant:
    prefix: str
    """As the user typed it. Empty for the plain command."""
    words: Sequence[str]
    settings: Mapping[str, str]

    def __str__(self) -> str:
        return f"`{self.prefix}`" if self.prefix else "the plain command"


class Run(NamedTuple):
    seconds: float
    status: int
    output: str
    """Both streams."""


def variant_of(prefix: str) -> Variant:
    """Leading settings go straight into the environment, or `env` itself would be timed."""
    try:
        words = shlex.split(prefix)
    except ValueError as error:
        raise AvxkitError(f"cannot split the prefix `{prefix}`: {str(error).lower()}.") from None
    if words[:1] == ["env"] and not "".join(words[1:2]).startswith("-"):
        words = words[1:]
    settings = [word.partition("=") for word in takewhile(_ASSIGNMENT.match, words)]
    return Variant(prefix, words[len(settings) :], {name: value for name, _, value in settings})


def run(variant: Variant, command: Sequence[str], wrapper: Sequence[str] = ()) -> Run:
    """`wrapper` is a profiler's command line, which goes before all else."""
    words = [*wrapper, *variant.words, *command]
    # A file, since reading a pipe would compete with the command for a CPU.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        start = time.perf_counter()
        try:
            child = subprocess.Popen(
                words,
                env={**inherited_environment(), **variant.settings},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            raise AvxkitError(
                f"cannot run {words[0]}: {error.strerror}. Check the spelling, or give its path."
            ) from None
        try:
            status = child.wait()
        except BaseException:
            _end(child)
            raise
        seconds = time.perf_counter() - start
        output.seek(0)
        return Run(seconds, status, output.read())


def checked(variant: Variant, done: Run) -> Run:
    if done.status:
        how = f"status {done.status}" if done.status > 0 else f"signal {-done.status}"
        raise _failure(f"{variant} failed with {how}", done)
    return done


def measure(variant: Variant, command: Sequence[str], metric: re.Pattern[str] | None) -> float:
    """The metric of one run, or its wall time in seconds."""
    done = checked(variant, run(variant, command))
    if metric is None:
        return done.seconds
    match = metric.search(done.output)
    if not match or match[1] is None:
        raise _failure(f"{variant} printed nothing that --metric `{metric.pattern}` matches", done)
    text = match[1].strip()
    with suppress(ValueError):
        if (
            0
            < (value := float(text.replace(",", "") if _THOUSANDS.fullmatch(text) else text))
            < math.inf
        ):
            return value
    raise _failure(f"for {variant}, --metric found `{text}`, which is not a positive number", done)


def _failure(what: str, done: Run) -> AvxkitError:
    lines = done.output[-_CHARACTERS_SHOWN:].rstrip().splitlines()[-_LINES_SHOWN:]
    shown = "".join(f"\n  {line}" for line in lines)
    return AvxkitError(
        f"{what}. Its output ends:{shown}" if lines else f"{what}. It printed nothing."
    )


def _end(child: "subprocess.Popen[bytes]") -> None:
    """With all that it has started, such as a script's server."""
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_SECONDS)
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()
