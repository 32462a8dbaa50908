"""Where wide code is in the user's own code: its callers, and its source lines."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from avxprof.analysis.amounts import Amount, regroup, total
from avxprof.profile.model import (
    Frame,
    SourceLine,
    Stack,
    display_name,
    is_made_at_run_time,
    is_nameless,
    is_program,
)

_LONGEST_NAME = 72
# An intrinsic is one instruction, so the line that matters is the one that uses it.
INTRINSICS = re.compile(r"intrin\.h$|/core_arch/|/stdarch/")
# What Rust, Go, C++, Java, .NET and Python build into a program or run on its behalf.
_STANDARD_LIBRARY = re.compile(
    r"<?(std|core|alloc)::|(runtime|internal)[./]|(\S+ )?L?(java|jdk|sun)[./]|(\S+ )?\[?System\."
    r"|py::.*(/(site|dist)-packages/|/lib/python3|<frozen )|Interpreter$|StubRoutines"
)
# These run the user's code, whose own names were not recorded.
_INTERPRETERS = ("_PyEval_EvalFrameDefault", "Interpreter")
# Where no frame is the user's, the outer ones say little.
_CALLERS_OTHERWISE = 6


class Call(NamedTuple):
    name: str
    line: SourceLine | None
    """Of the call, with debug information."""


class CallChain(NamedTuple):
    calls: tuple[Call, ...]
    """The named callers from the nearest outwards, up to the first in the user's program."""
    uncertain: bool


@dataclass(frozen=True)
class Whereabouts:
    """Of the samples of one wide function. Mappings run from the heaviest down."""

    whole: Amount
    callers: Mapping[CallChain, Amount]
    lines: Mapping[tuple[SourceLine, ...], Amount]
    """A line, and then each call by which it was inlined."""


def whereabouts_of(stacks: Sequence[tuple[Stack, Amount]]) -> Whereabouts:
    return Whereabouts(
        whole=total(amount for _, amount in stacks),
        callers=regroup((chain, a) for stack, a in stacks if (chain := _call_chain(stack)).calls),
        lines=regroup((lines, a) for stack, a in stacks if (lines := own_lines(stack.frames[0]))),
    )


def brief(name: str) -> str:
    """For prose and columns: a long C++ name loses its types."""
    if len(name) <= _LONGEST_NAME:
        return name
    from avxkit.binary.native import outline

    return outline(name)


def short(name: str, length: int = _LONGEST_NAME) -> str:
    """A name that is still too long keeps its end, where the functions of one package differ."""
    name = brief(name)
    return name if len(name) <= length else f"...{name[3 - length :]}"


def own_lines(frame: Frame) -> tuple[SourceLine, ...]:
    """The frame's inline chain, innermost first, without the compiler's intrinsics."""
    lines = frame.lines
    while len(lines) > 1 and INTRINSICS.search(lines[0].file):
        lines = lines[1:]
    return lines


def _call_chain(stack: Stack) -> CallChain:
    callers = stack.frames[1:]
    last = _first_of_the_user(callers)
    calls = (
        Call(display_name(frame.function), frame.lines[0] if frame.lines else None)
        for index, frame in enumerate(callers[: last + 1])
        if not is_nameless(frame.function) or (index == last and frame.function.object.scanned)
    )
    # A recursion counts once, or each depth would be a chain of its own.
    return CallChain(
        tuple(next(run) for _, run in groupby(calls, lambda c: c.name)), stack.uncertain
    )


def _first_of_the_user(callers: Sequence[Frame]) -> int:
    """Under an interpreter or a JIT, the user's code is what it runs, and not the executable."""
    named = [
        (index, frame.function.object)
        for index, frame in enumerate(callers)
        if not is_nameless(frame.function) and not _STANDARD_LIBRARY.match(frame.function.name)
    ]
    # In a stripped program, _start may be the only name, and says nothing.
    in_program = [
        index
        for index, frame in enumerate(callers)
        if is_program(frame.function.object) and frame.function.name != "_start"
    ]
    candidates = (
        *(index for index, file in named if is_made_at_run_time(file.path)),
        *(index for index, frame in enumerate(callers) if frame.function.name in _INTERPRETERS),
        *(index for index, _ in named if index in in_program),
        *in_program,
    )
    return candidates[0] if candidates else _CALLERS_OTHERWISE
