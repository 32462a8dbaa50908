"""Walks wide stacks out to the calls that the user makes, and finds the samples under a call."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, pairwise

from annotate.sites.calls import CallDecoder, RecordedCall, name_of
from annotate.sites.inlined_code import InlinedCall, inlined_wide_calls
from annotate.sites.source_match import Match, SourceMatcher
from annotate.sites.system_code import (
    is_mark_runtime,
    is_platform,
    is_python,
    is_python_code,
    is_system_header,
    string_routine,
)
from avxprof.profile.model import WIDE_CLASSES, Frame, Function, Object, Stack, is_program

Edge = tuple[Frame, Function | None]
"""A frame and, where that matters, the function of the next one."""


@dataclass(frozen=True)
class Step:
    call: RecordedCall
    edges: frozenset[Edge]
    """A sample ran under this call if its stack has one of these."""
    outer: str | None = None
    """The nearest named function above the caller."""


@dataclass(frozen=True)
class Origin:
    step: Step | None
    """None if the stack shows no call from the user's code."""
    match: Match | None = None
    """None if the tree does not hold the caller."""
    marked: bool = False


class StackIndex:
    def __init__(self, weights: Mapping[Stack, int]) -> None:
        self._stacks = list(weights.items())
        # By the function's address, which is far cheaper to hash than a frame.
        self._places: dict[int | None, list[tuple[int, int]]] = defaultdict(list)
        for number, stack in enumerate(weights):
            for depth, frame in enumerate(stack.frames):
                self._places[frame.function.address].append((number, depth))

    def under(self, edges: Iterable[Edge]) -> list[tuple[Stack, int]]:
        """Each stack that has one of the edges, with its weight."""
        wanted, numbers = set(edges), set()
        for address in {frame.function.address for frame, _ in wanted}:
            for number, depth in self._places[address]:
                frames = self._stacks[number][0].frames
                reached = frames[depth - 1].function if depth else None
                if (frames[depth], None) in wanted or (frames[depth], reached) in wanted:
                    numbers.add(number)
        return [self._stacks[number] for number in numbers]

    def own_weights(self, function: Function) -> tuple[Counter[Frame], Counter[Frame]]:
        """The weight of a function's wide instructions, and of all else that it ran or called."""
        wide, other = Counter[Frame](), Counter[Frame]()
        for number, depth in self._places[function.address]:
            stack, weight = self._stacks[number]
            if (frame := stack.frames[depth]).function == function:
                is_wide = depth == 0 and stack.code_class in WIDE_CLASSES
                (wide if is_wide else other)[frame] += weight
        return wide, other


class StackWalker:
    def __init__(
        self,
        decoder: CallDecoder,
        matcher: SourceMatcher,
        own: frozenset[Object],
        index: StackIndex,
    ) -> None:
        self._decoder = decoder
        self._matcher = matcher
        self._own = own
        self._index = index
        self._inlined: dict[Function, dict[Frame, InlinedCall]] = {}

    def origin(self, stack: Stack) -> Origin:
        step, match = self._innermost_own_call(stack)
        return Origin(step, match, self._is_marked(stack))

    def string_routine(self, stack: Stack) -> str | None:
        """The name by which a stack that ends in libc's string code called it."""
        for inner, frame in pairwise(stack.frames):
            if not is_platform(frame.function.object):
                calls = self._decoder.calls(frame, inner.function, stack.uncertain)
                if names := [name for call in calls if (name := string_routine(call.callee))]:
                    return names[-1]
                break
        return string_routine(stack.frames[0].function.symbol)

    def _innermost_own_call(self, stack: Stack) -> tuple[Step | None, Match | None]:
        nameless: tuple[Step, Match] | None = None
        in_program: list[Step] = []
        for step in chain(self._inlined_step(stack), self._steps(stack)):
            match = self._matcher.match(step.call, step.outer)
            if match and (match.calls or not step.call.is_to_own_nameless_function):
                return step, match
            if match:  # To the source, that function is part of its caller: mark the call to that.
                nameless = nameless or (step, match)
            position = step.call.position
            if is_program(step.call.object) and not (position and is_system_header(position.path)):
                in_program.append(step)
        return nameless or (in_program[0] if in_program else self._call_from_python(stack), None)

    def _call_from_python(self, stack: Stack) -> Step | None:
        """The call by which Python or a module enters a library, if --wrap can mark it."""
        for inner, frame in pairwise(stack.frames):
            caller, callee = frame.function.object, inner.function.object
            if is_python_code(caller) and callee != caller:
                calls = self._decoder.calls(frame, inner.function, stack.uncertain)
                imported = (call for call in reversed(calls) if call.symbol and call.agrees)
                call = None if is_python(callee) else next(imported, None)
                return Step(call, frozenset([(frame, None)])) if call else None
        return None

    def _steps(self, stack: Stack) -> Iterator[Step]:
        leaf = stack.frames[0].function
        for depth, (inner, frame) in enumerate(pairwise(stack.frames), start=1):
            if frame.function == leaf or frame.function.object not in self._own:
                continue
            outer = next(filter(None, (name_of(f.function) for f in stack.frames[depth:])), None)
            for call in self._decoder.calls(frame, inner.function, stack.uncertain):
                if call.callee == "__libc_start_main":
                    return
                edge = (frame, inner.function if call.is_tail_call else None)
                yield Step(call, frozenset([edge]), outer)

    def _inlined_step(self, stack: Stack) -> Iterator[Step]:
        leaf = stack.frames[0]
        if leaf.function.object not in self._own:
            return
        if leaf.function not in self._inlined:
            wide, other = self._index.own_weights(leaf.function)
            is_entry = all(is_platform(frame.function.object) for frame in stack.frames[1:2])
            self._inlined[leaf.function] = inlined_wide_calls(self._decoder, wide, other, is_entry)
        if inlined := self._inlined[leaf.function].get(leaf):
            yield Step(inlined.call, frozenset((frame, None) for frame in inlined.leaves))

    def _is_marked(self, stack: Stack) -> bool:
        if any(is_mark_runtime(frame.function.object) for frame in stack.frames):
            return True
        if not self._matcher.has_marks:
            return False
        leaf = stack.frames[0]
        owned = leaf.function.object in self._own
        inlined = self._decoder.inlined_calls(leaf, intrinsics=True) if owned else []
        steps = chain((Step(call, frozenset()) for call in inlined), self._steps(stack))
        matches = (self._matcher.match(step.call, step.outer) for step in steps)
        return any(m and m.calls and all(call.marked for call in m.calls) for m in matches)
