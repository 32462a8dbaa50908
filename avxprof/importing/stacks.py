"""Gives each distinct stack its frames and its class, and says whether it can be trusted."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise, takewhile
from typing import NamedTuple

from avxkit.binary.runtimes import runtime_part
from avxprof.importing.records import KERNEL_HALF, UPROBES
from avxprof.importing.spots import CallSite, CodeAtAddress, ResolvedAddress
from avxprof.profile.model import UNKNOWN, WIDE_CLASSES, Frame, Function, Object, Stack

# The outermost frame of a stack that was cut short, so that it does not pass for a whole one.
MISSING_CALLERS = Frame(Function(Object(UNKNOWN, None, False), UNKNOWN, None, None, "unscanned"), 0)

# Where the threads of a static program, and of Go, start.
_ROOTS = {"_start", "clone", "clone3", "__clone", "__clone3", "runtime.mstart", "runtime.rt0_go"}


class RawStack(NamedTuple):
    """Indexes into a recording's places."""

    chain: tuple[int, ...]
    """Leaf first."""
    by_function: bool
    """License samples land late, so their basic block says nothing."""
    branches: tuple[tuple[int, int], ...] = ()
    """The source and target of the branches before a throttle sample, newest first."""
    ending: tuple[bool, bool] | None = None
    """Whether it is uncertain and cut short, if our unwinder made it. Others' are checked here."""


class _Callers(NamedTuple):
    """The part of a stack outside the user function that was interrupted."""

    frames: tuple[Frame, ...]
    innermost: CallSite | None
    sure: bool
    """Each of them calls the next."""
    stop_early: bool


class StackBuilder:
    def __init__(self, spots: Sequence[ResolvedAddress]) -> None:
        self._spots = spots
        self._in_kernel = [spot.place.address >= KERNEL_HALF for spot in spots]
        self._distinct: dict[Frame, Frame] = {}
        self._frames = [self._one_of_its_kind(spot.code.frame) for spot in spots]
        paths = {spot.place.file.path for spot in spots}
        self._has_c_library = any(map(_starts_threads, paths))
        # Most stacks differ only near the leaf.
        self._callers = cache(self._new_callers)

    def build_all(self, raws: Sequence[RawStack]) -> tuple[list[Stack], list[int]]:
        """The distinct stacks, and the index of each raw one among them.

        Stacks that differed only in where a library was loaded become one here.
        """
        stacks: list[Stack] = []
        numbers: dict[object, int] = {}
        indexes = []
        frames_differ = len(self._distinct) == len(self._spots)
        for raw in raws:
            stack = self._build(raw)
            # Frames are slow to hash. Equal ones are one object, and often one place too.
            is_as_unwound = frames_differ and raw.ending and not raw.branches
            frames = (raw.chain, len(stack.frames)) if is_as_unwound else (*map(id, stack.frames),)
            key = (frames, stack.code_class, stack.uncertain, stack.block, stack.is_packed)
            indexes.append(numbers.setdefault(key, len(stacks)))
            if len(numbers) > len(stacks):
                stacks.append(stack)
        return stacks, indexes

    def _build(self, raw: RawStack) -> Stack:
        spots, by_place, chain = self._spots, self._frames, raw.chain
        if raw.ending:
            frames, (uncertain, cut_short) = tuple([by_place[place] for place in chain]), raw.ending
        else:
            frames, uncertain, cut_short = self._checked(chain)
        if cut_short and frames[-1].function.name not in _ROOTS:
            frames += (MISSING_CALLERS,)
        leaf = spots[chain[0]].code
        if raw.by_function and leaf.frame.function.object.scanned:
            code_class = leaf.frame.function.code_class
            stack = Stack(
                frames, code_class, uncertain, None, leaf.is_packed and code_class == "scalar"
            )
        else:
            stack = Stack(frames, leaf.block_class, uncertain, leaf.block, leaf.is_packed)
        if uncertain and frames[-1].function.object.path == UPROBES:
            return replace(stack, uncertain=False)
        if raw.branches and stack.code_class not in WIDE_CLASSES:
            branches = [(by_place[source], by_place[to]) for source, to in raw.branches]
            return _blame_last_wide_function(stack, branches)
        return stack

    def _checked(self, chain: tuple[int, ...]) -> tuple[tuple[Frame, ...], bool, bool]:
        """The frames of a chain from perf, and whether it is uncertain and cut short."""
        spots, cut_short = self._spots, False
        # When its copy of the stack runs out, perf ends the chain with an address that is nowhere.
        while len(chain) > 1 and _is_nowhere(spots[chain[-1]]):
            chain, cut_short = chain[:-1], True
        # The first user frame is an instruction that was interrupted; those after it are calls.
        user = len(list(takewhile(self._in_kernel.__getitem__, chain)))
        callers = self._callers(chain[user + 1 :])
        return (
            (*map(self._frames.__getitem__, chain[: user + 1]), *callers.frames),
            user < len(chain) and not _is_sure(spots[chain[user]].code, callers),
            cut_short or callers.stop_early,
        )

    def _one_of_its_kind(self, frame: Frame) -> Frame:
        return self._distinct.setdefault(frame, frame)

    def _new_callers(self, chain: tuple[int, ...]) -> _Callers:
        sites = [self._spots[index].as_caller for index in chain]
        # The outermost frame of a coroutine or a goroutine is a return address that no call pushed.
        links = pairwise(sites[:-1] if sites and sites[-1].call is None else sites)
        return _Callers(
            tuple(self._one_of_its_kind(site.code.frame) for site in sites),
            sites[0] if sites else None,
            all(_leads_to(caller, callee.code, is_leaf=False) for callee, caller in links),
            self._has_c_library and _stops_early(sites),
        )


def _stops_early(sites: Sequence[CallSite]) -> bool:
    """perf built on libdw does not mark where it gave up. But every thread starts in libc."""
    if not sites or not sites[-1].from_unwinder:
        return False
    return sites[-1].code.frame.function.name not in _ROOTS and not any(
        _starts_threads(site.code.frame.function.object.path) for site in sites[-2:]
    )


def _is_nowhere(spot: ResolvedAddress) -> bool:
    return spot.place.file.path in (UNKNOWN, "[stack]") and spot.place.symbol is None


def _is_sure(leaf: CodeAtAddress, callers: _Callers) -> bool:
    caller = callers.innermost
    return caller is not None and callers.sure and _leads_to(caller, leaf, is_leaf=True)


def _leads_to(caller: CallSite, callee: CodeAtAddress, *, is_leaf: bool) -> bool:
    return _calls_directly(caller, callee) or _is_plausible(caller, callee, is_leaf=is_leaf)


def _calls_directly(caller: CallSite, callee: CodeAtAddress) -> bool:
    function, call = callee.frame.function, caller.call
    in_same_file = caller.code.frame.function.object == function.object
    return bool(call and call.enters(function.symbol, function.address if in_same_file else None))


def _is_plausible(caller: CallSite, callee: CodeAtAddress, *, is_leaf: bool) -> bool:
    """For a call through a pointer or to some other function, or one that we cannot see."""
    # With no unwind data the unwinder guesses from the frame pointer, and may skip the caller.
    if not callee.has_unwind_data:
        return False
    if caller.call is None:
        return not caller.code.frame.function.object.scanned
    # With it, a call to some other function went on by a tail call.
    if caller.from_unwinder or not callee.frame.function.object.scanned:
        return True
    # Frame pointers skip the caller of a function that keeps no frame, as leaves seldom do.
    return not (caller.call.is_direct or is_leaf)


def _blame_last_wide_function(stack: Stack, branches: Sequence[tuple[Frame, Frame]]) -> Stack:
    """Move a throttle sample to the wide burst that ended before the sample could land."""
    for source, target in branches:
        culprit = source.function
        if culprit.code_class in WIDE_CLASSES:
            # If it returned into a function that is still running, that one's callers are its too.
            functions = [frame.function for frame in stack.frames]
            running = target.function in functions and target.function != culprit
            outer = stack.frames[functions.index(target.function) + 1 :] if running else ()
            frames = (source, *([target] if running else []), *outer)
            return Stack(frames, culprit.code_class, uncertain=True)
    return stack


def _starts_threads(path: str) -> bool:
    return runtime_part(path.removesuffix(" (deleted)")) in ("libc", "threads")
