"""Runs the user's command plain and under each prefix in turn, and judges each variant."""

import json
import math
import os
import random
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import IO, Literal, NamedTuple

from avxkit.console.errors import AvxkitError
from avxkit.console.files import path_of_descriptor
from avxkit.host.launch import inherited_environment
from avxkit.host.tether import run_tethered
from avxkit.start import command_line
from avxprof.measure.compare.intervals import Change, change_of

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+(\.\d*)?")
_LINES_SHOWN, _BYTES_SHOWN = 20, 4000
_MUCH_OUTPUT = 1 << 20
_WINDOW, _LONGEST_MATCH = 4 << 20, 1 << 20
Judgement = Literal["base", "better", "worse", "unclear"]

FEWEST_ROUNDS, MOST_ROUNDS = 10, 60
# Rounds go on until the intervals are narrow enough to show a change of 10%. They never stop for
# a verdict: looking again and again until one appears would make false ones.
_WIDEST_MARGIN = 0.04
_PATIENCE_SECONDS = 120


class Variant(NamedTuple):
    prefix: str
    """As the user typed it. Empty for the plain command."""
    words: Sequence[str]
    settings: Mapping[str, str]
    removed: bool | None = None
    """For a remedy: whether the wide code that it is for has gone."""

    @property
    def is_traced(self) -> bool:
        return [os.path.basename(word) for word in self.words[:2]] == ["avxprof", "run"]

    def __str__(self) -> str:
        return f"`{self.prefix}`" if self.prefix else "the plain command"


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


class Runner:
    """Runs one command again and again. A run that fails raises AvxkitError."""

    def __init__(self, command: Sequence[str], metric: re.Pattern[str] | None = None) -> None:
        self._command, self._metric = command, metric
        self._prints_much = False

    def measure(self, variant: Variant, wrapper: Sequence[str] = ()) -> float:
        """The metric of one run, or its wall time in seconds.

        `wrapper` is a profiler's command line, which goes before all else.
        """
        if not variant.is_traced:
            return self._measure(variant, [*wrapper, *variant.words])
        # `avxprof run` saves the command's own time, which leaves out its start-up and its scans.
        with tempfile.TemporaryFile() as saved:
            options = ("run", "-o", str(path_of_descriptor(saved.fileno())), *variant.words[2:])
            value = self._measure(variant, [*wrapper, *command_line("avxprof"), *options])
            runs = json.loads(saved.read() or "{}").get("runs", ())
        if self._metric or wrapper:
            return value
        if not runs or "seconds" not in runs[0]:
            raise AvxkitError(f"{variant} cannot be timed. Leave out its -o and --format.")
        return float(sum(run["seconds"] for run in runs))

    def _measure(self, variant: Variant, prefix: Sequence[str]) -> float:
        words = [*prefix, *self._command]
        environment = {**inherited_environment(), **variant.settings}
        # A file, since reading a pipe would compete with the command for a CPU.
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            # Storing a lot of output takes time, which would count as the command's.
            is_kept = self._metric is not None or not self._prints_much
            sink = output if is_kept else subprocess.DEVNULL
            try:
                status, seconds = run_tethered(words, environment, sink, sink)
            except OSError as error:
                advice = "Check the spelling, or give its path."
                raise AvxkitError(f"cannot run {words[0]}: {error.strerror}. {advice}") from None
            self._prints_much |= os.fstat(output.fileno()).st_size > _MUCH_OUTPUT
            if status:
                how = f"status {status}" if status > 0 else f"signal {-status}"
                raise _failure(f"{variant} failed with {how}", output if is_kept else None)
            return seconds if self._metric is None else _metric_in(output, self._metric, variant)


def _metric_in(output: IO[str], metric: re.Pattern[str], variant: Variant) -> float:
    match = _first_match(output, metric)
    if not match or match[1] is None:
        raise _failure(f"--metric `{metric.pattern}` matches no output of {variant}", output)
    text = match[1].strip()
    with suppress(ValueError):
        value = float(text.replace(",", "") if _THOUSANDS.fullmatch(text) else text)
        if 0 < value < math.inf:
            return value
    raise _failure(f"--metric found `{text}` for {variant}, and not a positive number", output)


def _first_match(output: IO[str], pattern: re.Pattern[str]) -> re.Match[str] | None:
    """Searches a window that slides over the output, which may not fit in memory."""
    output.seek(0)
    window, start = output.read(_WINDOW), 0
    while more := output.read(_WINDOW):
        # A match near the window's end may be cut short, so it is left to the next window.
        settled = len(window) - _LONGEST_MATCH
        if (match := pattern.search(window, start)) and match.start() < settled:
            return match
        # One earlier character stays, so that ^ and \b see what came before.
        window, start = window[settled - 1 :] + more, 1
    return pattern.search(window, start)


def _failure(what: str, output: IO[str] | None) -> AvxkitError:
    if output is None:
        return AvxkitError(f"{what}. It prints so much that its output was not kept.")
    size = os.fstat(output.fileno()).st_size
    end = os.pread(output.fileno(), _BYTES_SHOWN, max(size - _BYTES_SHOWN, 0))
    lines = end.decode(errors="replace").rstrip().splitlines()[-_LINES_SHOWN:]
    shown = "".join(f"\n  {line}" for line in lines)
    ending = f"Its output ends:{shown}" if lines else "It printed nothing."
    return AvxkitError(f"{what}. {ending}")


class Outcome(NamedTuple):
    variant: Variant
    values: Sequence[float]
    change: Change
    verdict: Judgement


def run_rounds(
    variants: Sequence[Variant],
    measure: Callable[[Variant], float],
    rounds: int | None,
    progress: Callable[[int, Sequence[float]], None],
) -> list[list[float]]:
    """Each variant's values. Round 0 is the warm-up, and does not count."""
    progress(0, [measure(variant) for variant in variants])
    values: list[list[float]] = [[] for _ in variants]
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for number in range(1, (rounds or MOST_ROUNDS) + 1):
        # A fixed order would always give one variant the caches, or the heat, of another.
        for index in random.sample(range(len(variants)), len(variants)):
            values[index].append(measure(variants[index]))
        progress(number, [column[-1] for column in values])
        if not rounds and number >= FEWEST_ROUNDS:
            margin = max(((1 + c.high) / (1 + c.change) - 1 for c in _changes(values)), default=0)
            if time.monotonic() > deadline or margin <= _WIDEST_MARGIN:
                break
    return values


def judge(
    variants: Sequence[Variant], values: Sequence[Sequence[float]], *, higher_is_better: bool
) -> list[Outcome]:
    outcomes = [Outcome(variants[0], values[0], Change(0.0, 0.0, 0.0), "base")]
    for variant, column, change in zip(variants[1:], values[1:], _changes(values), strict=True):
        verdict: Judgement = "better" if (change.change > 0) == higher_is_better else "worse"
        is_clear = change.low > 0 or change.high < 0
        outcomes.append(Outcome(variant, column, change, verdict if is_clear else "unclear"))
    return outcomes


def best_of(outcomes: Sequence[Outcome]) -> Outcome | None:
    """A remedy that left its wide code running is not one, whatever its time."""
    better = (o for o in outcomes if o.verdict == "better" and o.variant.removed is not False)
    return max(better, key=lambda outcome: abs(outcome.change.change), default=None)


def _changes(values: Sequence[Sequence[float]]) -> list[Change]:
    plain, *others = values
    return [change_of(column, plain, len(others)) for column in others]
