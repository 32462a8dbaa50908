"""Walks wide stacks out to the calls that the user makes, and finds the samples under a call."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path

from annotate.rewrite import Call
from annotate.sites.calls import CallDecoder, RecordedCall, call_flag, name_of
from annotate.sites.inlined_code import InlinedCall, inlined_wide_calls
from annotate.sites.recorded import RecordedBinaries
from annotate.sites.source_match import NAMELESS_CALLEE, Match, SourceMatcher
from annotate.sites.system_code import (
    is_in_openmp_region,
    is_platform,
    is_python,
    is_python_code,
    is_system_header,
    string_routine,
)
from annotate.sites.thread_pools import pool_advice, pool_library, pool_stacks
from avxprof.profile.model import (
    JIT,
    WIDE_CLASSES,
    Frame,
    Function,
    Object,
    Profile,
    Stack,
    is_program,
)

_GO_ROOTS = ("runtime.goexit", "runtime.main", "runtime.mstart")
_OPENS_OPENMP_REGION = ("GOMP_parallel", "GOMP_teams", "__kmpc_fork_")
_IN_PYTHON = (
    "Python reaches it by no call that --wrap can mark; `avxprof report` names any known switch"
)
_NO_STACK = (
    "the stacks end before your code; name the library's function that you call with --call NAME"
)
_OPENMP = "in an OpenMP region: a mark covers one thread, so put marks inside the region by hand"

Edge = tuple[Frame, Function | None]
"""A frame and, where that matters, the function of the next one."""


@dataclass(frozen=True)
class Step:
    call: RecordedCall
    edges: frozenset[Edge]
    """A sample ran under this call if its stack has one of these."""
    match: Match | None = None
    """None if the tree does not hold the caller."""


@dataclass(frozen=True)
class Origin:
    """The call from the user's code that a stack ran under, or else what stands in the way."""

    name: str | None
    notes: tuple[str, ...]
    marked: bool = False
    call: RecordedCall | None = None
    calls: tuple[Call, ...] = ()
    edges: frozenset[Edge] = frozenset()

    @property
    def identity(self) -> object:
        """Inlining and unrolling make many instructions of one call in the source."""
        if (call := self.call) is None:
            return self
        where = self.calls or (call.object, call.callee, call.caller, call.position)
        return where, call.agrees, self.marked


class StackIndex:
    def __init__(self, weights: Mapping[Stack, int]) -> None:
        self._stacks = list(weights.items())
        # By the function's address, which is far cheaper to hash than a frame.
        self._places: dict[int | None, list[tuple[int, int]]] = defaultdict(list)
        for number, stack in enumerate(weights):
            for depth, frame in enumerate(stack.frames):
                self._places[frame.function.address].append((number, depth))

    def under(self, edges: Iterable[Edge]) -> Counter[str]:
        """The weight of the stacks that have one of the edges, by their class of code."""
        wanted, numbers = set(edges), set()
        for address in {frame.function.address for frame, _ in wanted}:
            for number, depth in self._places[address]:
                frames = self._stacks[number][0].frames
                reached = frames[depth - 1].function if depth else None
                if (frames[depth], None) in wanted or (frames[depth], reached) in wanted:
                    numbers.add(number)
        weights = Counter[str]()
        for stack, weight in map(self._stacks.__getitem__, numbers):
            weights[stack.code_class] += weight
        return weights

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
        profile: Profile,
        binaries: RecordedBinaries,
        matcher: SourceMatcher | None,
        own: frozenset[Object],
        index: StackIndex,
    ) -> None:
        self._decoder = CallDecoder(binaries)
        self._matcher = matcher
        self._own = own
        self._index = index
        self._inlined: dict[Function, dict[Frame, InlinedCall]] = {}
        self._in_pools = pool_stacks(profile, own)
        roots = (stack.frames[-1].function for stack in profile.stacks)
        self._in_go = {root.object for root in roots if root.name.startswith(_GO_ROOTS)}

    def origin(self, stack: Stack) -> Origin:
        leaf = stack.frames[0].function
        if stack in self._in_pools:
            return Origin(pool_library(stack), (pool_advice(stack),))
        # Go's names have a package, but for some assembly helpers. Those of cgo's C code do not.
        is_go = leaf.object in self._in_go and any("." in f.function.name for f in stack.frames[:2])
        if is_go or leaf.object.path == JIT:
            return Origin(leaf.name, (f"{'Go' if is_go else 'JIT'} code takes no marks",))
        step, marked = self._innermost_own_call(stack), self._is_marked(stack)
        if not step or (step.call.callee or "").startswith(_OPENS_OPENMP_REGION):
            name, obstacle = self._obstacle(stack)
            return Origin(name, (obstacle,), marked)
        call = step.call
        if call.agrees:
            calls = step.match.calls if step.match else ()
            notes = "a tail call" * call.is_tail_call, self._whereabouts(step)
            callee = calls[0].callee if calls else call.callee
            return Origin(callee, tuple(filter(None, notes)), marked, call, calls, step.edges)
        names = filter(None, dict.fromkeys((name_of(leaf), call.callee)))
        flags = " or ".join(map(call_flag, names)) or "--call NAME"
        note = f"the call does not lead to the next frame, so one is missing; use {flags}"
        return Origin(call.callee, (note,), marked, call, (), step.edges)

    def _obstacle(self, stack: Stack) -> tuple[str | None, str]:
        """What to call the wide code of a stack that shows no call to mark, and why it does not."""
        leaf = stack.frames[0].function
        objects = [frame.function.object for frame in stack.frames]
        if leaf.object in self._own:
            name = name_of(leaf)
            flag = f"use {call_flag(name)}, or " if name and name != "main" else ""
            advice = f"the stacks show no call to it; {flag}mark the wide code by hand"
            return name, _OPENMP if is_in_openmp_region(stack) else advice
        if any(map(is_python_code, objects)):
            return Path(leaf.object.path).name, _IN_PYTHON
        if program := next((o for o in objects if is_program(o) and o not in self._own), None):
            return Path(program.path).name, "this program is not built from this tree"
        return Path(leaf.object.path).name, _NO_STACK

    def _whereabouts(self, step: Step) -> str:
        if step.match:
            return step.match.note
        if step.call.callee is None:
            return NAMELESS_CALLEE
        if is_python_code(step.call.object):
            return "Python calls it"
        if position := step.call.position:
            place = f"{position.path}:{position.line}:{position.column}"
            return f"{place} is not in the source tree" if self._matcher else f"at {place}"
        return "not found in the source tree" if self._matcher else ""

    def string_routine(self, stack: Stack) -> str | None:
        """The name by which a stack that ends in libc's string code called it."""
        for inner, frame in pairwise(stack.frames):
            if not is_platform(frame.function.object):
                calls = self._decoder.calls(frame, inner.function, stack.uncertain)
                if names := [name for call in calls if (name := string_routine(call.callee))]:
                    return names[-1]
                break
        return string_routine(stack.frames[0].function.symbol)

    def _innermost_own_call(self, stack: Stack) -> Step | None:
        nameless, in_program = [], []
        for step in chain(self._inlined_step(stack), self._steps(stack)):
            if step.match and (step.match.calls or not step.call.is_to_own_nameless_function):
                return step
            position = step.call.position
            if step.match:
                # To the source, that function is part of its caller: mark the call to that.
                nameless.append(step)
            elif is_program(step.call.object) and not (
                position and is_system_header(position.path)
            ):
                in_program.append(step)
        return next(iter(nameless + in_program), None) or self._call_from_python(stack)

    def _step(self, call: RecordedCall, edges: Iterable[Edge], outer: str | None = None) -> Step:
        match = self._matcher.match(call, outer) if self._matcher else None
        return Step(call, frozenset(edges), match)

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
                yield self._step(call, [edge], outer)

    def _inlined_step(self, stack: Stack) -> Iterator[Step]:
        leaf = stack.frames[0]
        if leaf.function.object not in self._own:
            return
        if leaf.function not in self._inlined:
            wide, other = self._index.own_weights(leaf.function)
            is_entry = all(is_platform(frame.function.object) for frame in stack.frames[1:2])
            self._inlined[leaf.function] = inlined_wide_calls(self._decoder, wide, other, is_entry)
        if inlined := self._inlined[leaf.function].get(leaf):
            yield self._step(inlined.call, ((frame, None) for frame in inlined.leaves))

    def _is_marked(self, stack: Stack) -> bool:
        # The runtime is on a stack only while `avxsched run --wrap` has the thread marked.
        if any("/libavxsched" in frame.function.object.path for frame in stack.frames):
            return True
        if not (self._matcher and self._matcher.has_marks):
            return False
        leaf = stack.frames[0]
        owned = leaf.function.object in self._own
        inlined = self._decoder.inlined_calls(leaf, intrinsics=True) if owned else []
        steps = chain((self._step(call, ()) for call in inlined), self._steps(stack))
        matches = (step.match for step in steps)
        return any(m and m.calls and all(call.marked for call in m.calls) for m in matches)
