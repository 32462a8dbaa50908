"""Where wide code is in the user's own code: its callers, and its source lines."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from avxprof.profile import model
from avxprof.profile.model import Frame, SourceLine, Stack, display_name, is_nameless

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


class CallChain(NamedTuple):
    calls: tuple[tuple[str, SourceLine | None], ...]
    """The named callers up to the first in the user's program, each with the line of its call."""
    uncertain: bool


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


def call_chain(stack: Stack) -> CallChain:
    callers = stack.frames[1:]
    last = _first_of_the_user(callers)
    calls = (
        (display_name(frame.function), frame.lines[0] if frame.lines else None)
        for index, frame in enumerate(callers[: last + 1])
        if not is_nameless(frame.function) or (index == last and frame.function.object.scanned)
    )
    # A recursion counts once, or each depth would be a chain of its own.
    distinct = (next(run) for _, run in groupby(calls, lambda call: call[0]))
    return CallChain(tuple(distinct), stack.uncertain)


def _first_of_the_user(callers: Sequence[Frame]) -> int:
    """Under an interpreter or a JIT, the user's code is what it runs, and not the executable."""
    functions = [(index, frame.function) for index, frame in enumerate(callers)]
    named = [
        (i, f) for i, f in functions if not (is_nameless(f) or _STANDARD_LIBRARY.match(f.name))
    ]
    # In a stripped program, _start may be the only name, and says nothing.
    in_program = [i for i, f in functions if model.is_program(f.object) and f.name != "_start"]
    return (
        *(i for i, f in named if model.is_made_at_run_time(f.object.path)),
        *(i for i, f in functions if f.name in _INTERPRETERS),
        *(i for i, _ in named if i in in_program),
        *in_program,
        _CALLERS_OTHERWISE,
    )[0]
