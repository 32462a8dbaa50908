"""Walks wide stacks out to the calls that the user makes, and finds the samples under a call."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path
from typing import Literal, NamedTuple

from annotate.rewrite import Call, SourceTree
from annotate.sites import system_code
from annotate.sites.binaries import RecordedBinaries, RecordedCall, call_flag, name_of
from annotate.sites.source_match import NAMELESS_CALLEE, SourceMatcher
from annotate.sites.system_code import is_platform, is_python, is_python_code, string_routine
from avxkit.host.sysroot import Sysroot
from avxprof.profile.columns import grouped
from avxprof.profile.model import JIT, WIDE_CLASSES, Frame, Function, Profile, Stack, is_program

_GO_ROOTS = ("runtime.goexit", "runtime.main", "runtime.mstart")
_OPENS_OPENMP_REGION = ("GOMP_parallel", "GOMP_teams", "__kmpc_fork_")
_IN_PYTHON = (
    "Python reaches it by no call that --wrap can mark; `avxprof report` names any known switch"
)
_NO_STACK = (
    "the stacks end before your code; name the library's function that you call with --call NAME"
)
_OPENMP = "in an OpenMP region: a mark covers one thread, so put marks inside the region by hand"
# A function that is this wide may as well be marked whole.
_MOSTLY_WIDE = 0.8
# With this share of the wide samples on its own lines, a function holds the wide loop.
_HOLDS_THE_LOOP = 0.02

Decision = Literal[
    "wrap", "marked", "scalar", "rare", "light", "gainless", "frequent", "skipped", "unresolved"
]
Edge = tuple[Frame, Function | None]
"""A frame and, where that matters, the function of the next one."""


@dataclass
class Site:
    callee: str | None
    notes: tuple[str, ...]
    """How it was matched to the source, or why it was not, and other advice."""
    call: RecordedCall | None = None
    """None if the stacks show no caller."""
    calls: tuple[Call, ...] = ()
    """Where it is in the source tree."""
    edges: set[Edge] = field(default_factory=set)
    """A sample ran under the call if its stack has one of these."""
    decision: Decision = "unresolved"
    wide_by_license: Counter[int] = field(default_factory=Counter)
    """The weight of its wide samples, by the highest license that their code can ask for."""
    bursts_by_license: Counter[int] = field(default_factory=Counter)
    bursts: int = 0
    """Its entries into one wide function. A call makes at least one, so it has no more calls."""
    rate: float = 0.0
    """Calls a second, or 0 if that is not known."""
    is_counted: bool = False
    """The rate is from `avxprof record --count`, and not from bursts."""
    scalar: int = 0
    weight: int = 0
    """That of all the samples that a mark would move."""

    @property
    def identity(self) -> object:
        """Inlining and unrolling make many instructions of one call in the source."""
        if (call := self.call) is None:
            return self.callee, self.notes, self.decision
        where = self.calls or (call.object, call.callee, call.caller, call.position)
        return where, call.agrees, self.decision

    @property
    def caller(self) -> str | None:
        in_source = self.calls[0].caller if len(self.calls) == 1 else None
        return (self.call and self.call.caller) or in_source

    @property
    def is_missing_from_source(self) -> bool:
        return bool(self.call and not (self.calls or is_python_code(self.call.object)))

    @property
    def symbol(self) -> str | None:
        """The callee's dynamic symbol, if `avxsched run --wrap` can mark the call."""
        return self.call.symbol if self.call else None

    @property
    def counted_as(self) -> str | None:
        """The symbol to give `avxprof record --count`. An inlined call has none."""
        return self.call.target_symbol if self.call else None

    @property
    def wide(self) -> int:
        return self.wide_by_license.total()


class _Step(NamedTuple):
    """A call on a stack, and its match in the source."""

    call: RecordedCall
    edges: frozenset[Edge]
    calls: Sequence[Call] = ()
    note: str | None = None
    """None if the tree does not hold the caller."""


class StackWalker:
    """Seeks the calls from a source tree, or else from one program."""

    def __init__(
        self,
        profile: Profile,
        weights: Mapping[Stack, int],
        subject: SourceTree | Path,
        sysroot: Sysroot,
    ) -> None:
        self.binaries = binaries = RecordedBinaries(profile, sysroot)
        self.matcher = None
        if isinstance(subject, Path):
            self.own = binaries.copies_of(subject)
        elif subject.paths:
            self.matcher = SourceMatcher(subject, binaries)
            self.own = self.matcher.own_objects(profile)
        else:
            programs = filter(is_program, binaries.objects)
            self.own = {each for each in programs if not (is_platform(each) or is_python(each))}
        self._stacks = list(weights.items())
        # By the function's address, which is far cheaper to hash than a frame.
        self._places = grouped(
            (frame.function.address, (number, depth))
            for number, stack in enumerate(weights)
            for depth, frame in enumerate(stack.frames)
        )
        self._inlined: dict[Function, dict[Frame, _Step]] = {}
        self._in_pools = system_code.pool_stacks(profile, self.own)
        roots = (stack.frames[-1].function for stack in profile.stacks)
        self._in_go = {root.object for root in roots if root.name.startswith(_GO_ROOTS)}

    def weight_under(self, edges: Set[Edge]) -> Counter[str]:
        """The weight of the stacks that have one of the edges, by their class of code."""
        numbers = set()
        for address in {frame.function.address for frame, _ in edges}:
            for number, depth in self._places[address]:
                frames = self._stacks[number][0].frames
                reached = frames[depth - 1].function if depth else None
                if (frames[depth], None) in edges or (frames[depth], reached) in edges:
                    numbers.add(number)
        weights = Counter[str]()
        for stack, weight in map(self._stacks.__getitem__, numbers):
            weights[stack.code_class] += weight
        return weights

    def site_of(self, stack: Stack) -> Site:
        """The call from the user's code that it ran under, or else what stands in the way."""
        leaf = stack.frames[0].function
        if stack in self._in_pools:
            library, advice = system_code.describe_pool(stack)
            return Site(library, (advice,))
        # Go's names have a package, but for some assembly helpers. Those of cgo's C code do not.
        is_go = leaf.object in self._in_go and any("." in f.function.name for f in stack.frames[:2])
        if is_go or leaf.object.path == JIT:
            return Site(leaf.name, (f"{'Go' if is_go else 'JIT'} code takes no marks",))
        step = self._innermost_own_call(stack) or self._call_from_python(stack)
        if step and not (step.call.callee or "").startswith(_OPENS_OPENMP_REGION):
            site = self._site_at(step, leaf)
        else:
            site = self._without_call(stack)
        site.decision = "marked" if self._is_marked(stack) else "unresolved"
        return site

    def _site_at(self, step: _Step, leaf: Function) -> Site:
        call, edges, calls, note = step
        if call.agrees:
            note = self._whereabouts(call) if note is None else note
            notes = tuple(filter(None, ("a tail call" * call.is_tail_call, note)))
            return Site(calls[0].callee if calls else call.callee, notes, call, (*calls,), {*edges})
        names = filter(None, dict.fromkeys((name_of(leaf), call.callee)))
        flags = " or ".join(map(call_flag, names)) or "--call NAME"
        note = f"the call does not lead to the next frame, so one is missing; use {flags}"
        return Site(call.callee, (note,), call, (), {*edges})

    def _without_call(self, stack: Stack) -> Site:
        leaf = stack.frames[0].function
        objects = [frame.function.object for frame in stack.frames]
        if leaf.object in self.own:
            name = name_of(leaf)
            flag = f"use {call_flag(name)}, or " if name and name != "main" else ""
            advice = f"the stacks show no call to it; {flag}mark the wide code by hand"
            return Site(name, (_OPENMP if system_code.is_in_openmp_region(stack) else advice,))
        if any(map(is_python_code, objects)):
            return Site(Path(leaf.object.path).name, (_IN_PYTHON,))
        if program := next((o for o in objects if is_program(o) and o not in self.own), None):
            return Site(Path(program.path).name, ("this program is not built from this tree",))
        return Site(Path(leaf.object.path).name, (_NO_STACK,))

    def _whereabouts(self, call: RecordedCall) -> str:
        if call.callee is None:
            return NAMELESS_CALLEE
        if is_python_code(call.object):
            return "Python calls it"
        if position := call.position:
            place = f"{position.path}:{position.line}:{position.column}"
            return f"{place} is not in the source tree" if self.matcher else f"at {place}"
        return "not found in the source tree" if self.matcher else ""

    def string_routine(self, stack: Stack) -> str | None:
        """The name by which a stack that ends in libc's string code called it."""
        for inner, frame in pairwise(stack.frames):
            if not is_platform(frame.function.object):
                calls = self.binaries.calls(frame, inner.function, stack.uncertain)
                if names := [name for call in calls if (name := string_routine(call.callee))]:
                    return names[-1]
                break
        return string_routine(stack.frames[0].function.symbol)

    def _innermost_own_call(self, stack: Stack) -> _Step | None:
        nameless, in_program = [], []
        leaf = stack.frames[0]
        if leaf.function.object in self.own and leaf.function not in self._inlined:
            is_entry = all(is_platform(frame.function.object) for frame in stack.frames[1:2])
            self._inlined[leaf.function] = dict(self._inlined_steps(leaf.function, is_entry))
        inlined = self._inlined.get(leaf.function, {}).get(leaf)
        for step in chain([inlined] if inlined else [], self._steps(stack)):
            call, is_in_tree = step.call, step.note is not None
            if is_in_tree and (step.calls or not call.is_to_own_nameless_function):
                return step
            is_in_header = call.position and system_code.is_system_header(call.position.path)
            if is_in_tree:
                # To the source, that function is part of its caller: mark the call to that.
                nameless.append(step)
            elif is_program(call.object) and not is_in_header:
                in_program.append(step)
        return next(iter(nameless + in_program), None)

    def _call_from_python(self, stack: Stack) -> _Step | None:
        """The call by which Python or a module enters a library, if --wrap can mark it."""
        for inner, frame in pairwise(stack.frames):
            caller, callee = frame.function.object, inner.function.object
            if is_python_code(caller) and callee != caller:
                calls = self.binaries.calls(frame, inner.function, stack.uncertain)
                imported = (call for call in reversed(calls) if call.symbol and call.agrees)
                call = None if is_python(callee) else next(imported, None)
                return _Step(call, frozenset([(frame, None)])) if call else None
        return None

    def _step(self, call: RecordedCall, edges: Iterable[Edge], outer: str | None = None) -> _Step:
        match = self.matcher.match(call, outer) if self.matcher else None
        return _Step(call, frozenset(edges), *(match or ()))

    def _steps(self, stack: Stack) -> Iterator[_Step]:
        leaf = stack.frames[0].function
        for depth, (inner, frame) in enumerate(pairwise(stack.frames), start=1):
            if frame.function == leaf or frame.function.object not in self.own:
                continue
            outer = next(filter(None, (name_of(f.function) for f in stack.frames[depth:])), None)
            for call in self.binaries.calls(frame, inner.function, stack.uncertain):
                if call.callee == "__libc_start_main":
                    return
                edge = (frame, inner.function if call.is_tail_call else None)
                yield self._step(call, [edge], outer)

    def _inlined_steps(self, function: Function, is_entry: bool) -> Iterator[tuple[Frame, _Step]]:
        """For the wide leaves of a function that does much else, the inlined call to mark.

        An entry point, such as main, has no call that could be marked in place of that.
        """
        wide, other = Counter[Frame](), Counter[Frame]()
        for number, depth in self._places[function.address]:
            stack, weight = self._stacks[number]
            if (frame := stack.frames[depth]).function == function:
                is_wide_leaf = depth == 0 and stack.code_class in WIDE_CLASSES
                (wide if is_wide_leaf else other)[frame] += weight
        is_wide = not is_entry and _is_mostly_wide(wide.total(), other.total())
        if is_wide or not (binary := self.binaries.open(function.object)):
            return
        chains = {leaf: (*binary.inlined_calls(leaf.address),)[::-1] for leaf in (*wide, *other)}
        own, wide_under, other_under = (Counter[tuple[RecordedCall, ...]]() for _ in range(3))
        for leaf, calls in chains.items():
            own[calls] += wide[leaf]
            for depth in range(len(calls) + 1):
                wide_under[calls[:depth]] += wide[leaf]
                other_under[calls[:depth]] += other[leaf]

        def is_the_wide_function(body: tuple[RecordedCall, ...]) -> bool:
            is_wide = bool(body) and _is_mostly_wide(wide_under[body], other_under[body])
            return is_wide or own[body] >= _HOLDS_THE_LOOP * wide_under[body]

        if is_the_wide_function(()):
            return
        # A few of the caller's instructions may be scheduled among the inlined ones.
        widest = max((body for body in wide_under if len(body) == 1), key=wide_under.__getitem__)
        for leaf in wide:
            calls = chains[leaf] or widest
            bodies = (calls[:depth] for depth in range(1, len(calls)))
            body = next(filter(is_the_wide_function, bodies), calls)
            edges = ((frame, None) for frame in chains if chains[frame][: len(body)] == body)
            yield leaf, self._step(body[-1], edges)

    def _is_marked(self, stack: Stack) -> bool:
        # The runtime is on a stack only while `avxsched run --wrap` has the thread marked.
        if any("/libavxsched" in frame.function.object.path for frame in stack.frames):
            return True
        if not (self.matcher and self.matcher.has_marks):
            return False
        leaf = stack.frames[0]
        binary = leaf.function.object in self.own and self.binaries.open(leaf.function.object)
        inlined = binary.inlined_calls(leaf.address, intrinsics=True) if binary else ()
        steps = chain((self._step(call, ()) for call in inlined), self._steps(stack))
        return any(step.calls and all(call.marked for call in step.calls) for step in steps)


def _is_mostly_wide(wide: int, other: int) -> bool:
    return wide >= _MOSTLY_WIDE * (wide + other)
