"""Gives each distinct stack its frames and its class, and says whether it can be trusted."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise, takewhile, zip_longest
from typing import NamedTuple

from avxkit.binary.runtimes import runtime_part
from avxprof.importing.collector import RawStack
from avxprof.importing.records import UPROBES
from avxprof.importing.spots import CallSite, CodeAtAddress, ResolvedAddress
from avxprof.profile.model import UNKNOWN, WIDE_CLASSES, Frame, Function, Object, Stack

# The outermost frame of a stack that was cut short, so that it does not pass for a whole one.
MISSING_CALLERS = Frame(Function(Object(UNKNOWN, None, False), UNKNOWN, None, None, "unscanned"), 0)

# Where the threads of a static program, and of Go, start.
_ROOTS = {"_start", "clone", "clone3", "__clone", "__clone3", "runtime.mstart", "runtime.rt0_go"}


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
        self._inlined = {i for i, spot in enumerate(spots) if spot.place.printed.inlined}
        self._in_kernel = [spot.place.in_kernel for spot in spots]
        self._frames = [spot.code.frame for spot in spots]
        paths = {spot.place.file.path for spot in spots}
        self._has_c_library = any(map(_starts_threads, paths))
        # Most stacks differ only near the leaf.
        self._callers = cache(self._new_callers)

    def build(self, raw: RawStack) -> Stack:
        spots = self._spots
        chain = self._without_inlined(raw.chain) if self._inlined else raw.chain
        # When its copy of the stack runs out, perf ends the chain with an address that is nowhere.
        missing: tuple[Frame, ...] = ()
        while len(chain) > 1 and _is_nowhere(spots[chain[-1]]):
            chain, missing = chain[:-1], (MISSING_CALLERS,)
        # The first user frame is an instruction that was interrupted; those after it are calls.
        user = len(list(takewhile(self._in_kernel.__getitem__, chain)))
        callers, leaf = self._callers(chain[user + 1 :]), spots[chain[0]].code
        if callers.stop_early:
            missing = (MISSING_CALLERS,)
        stack = Stack(
            (*map(self._frames.__getitem__, chain[: user + 1]), *callers.frames, *missing),
            leaf.frame.function.code_class if raw.by_function else leaf.block_class,
            uncertain=user < len(chain) and not _is_sure(spots[chain[user]].code, callers),
        )
        if raw.branches and stack.code_class not in WIDE_CLASSES:
            branches = [(spots[source].code, spots[target].code) for source, target in raw.branches]
            return _blame_last_wide_function(stack, branches)
        return stack

    def _without_inlined(self, chain: tuple[int, ...]) -> tuple[int, ...]:
        """Drop the frames that `perf script --inline` puts before the real one at their address."""
        addresses = [self._spots[index].place.printed.address for index in chain]
        return tuple(
            index
            for index, address, after in zip_longest(chain, addresses, addresses[1:])
            if not (index in self._inlined and address == after)
        )

    def _new_callers(self, chain: tuple[int, ...]) -> _Callers:
        sites = [self._spots[index].as_caller for index in chain]
        # The outermost frame of a coroutine or a goroutine is a return address that no call pushed.
        links = pairwise(sites[:-1] if sites and sites[-1].call is None else sites)
        return _Callers(
            tuple(site.code.frame for site in sites),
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
    return spot.place.file.path in (UNKNOWN, "[stack]") and spot.place.printed.symbol is None


def _is_sure(leaf: CodeAtAddress, callers: _Callers) -> bool:
    caller = callers.innermost
    if caller is None and leaf.frame.function.object.path == UPROBES:
        return True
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


def _blame_last_wide_function(
    stack: Stack, branches: Sequence[tuple[CodeAtAddress, CodeAtAddress]]
) -> Stack:
    """Move a throttle sample to the wide burst that ended before the sample could land."""
    for source, target in branches:
        culprit = source.frame.function
        if culprit.code_class in WIDE_CLASSES:
            # If it returned into a function that is still running, that one's callers are its too.
            functions = [frame.function for frame in stack.frames]
            running = target.frame.function in functions and target.frame.function != culprit
            outer = stack.frames[functions.index(target.frame.function) + 1 :] if running else ()
            frames = (source.frame, *([target.frame] if running else []), *outer)
            return Stack(frames, culprit.code_class, uncertain=True)
    return stack


def _starts_threads(path: str) -> bool:
    return runtime_part(path.removesuffix(" (deleted)")) in ("libc", "threads")
