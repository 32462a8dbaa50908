"""Puts a Profile together from collected samples and the scan."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise, takewhile
from typing import NamedTuple

from avxkit.binary.runtimes import runtime_part
from avxkit.host.machine import local_features
from avxprof.importing.binaries import Binaries
from avxprof.importing.header import Event, Header
from avxprof.importing.join import CallSite, Join, Spot
from avxprof.importing.records import KERNEL_HALF, UPROBES, MappedFile, Place, readable
from avxprof.profile.columns import joined, renumbered
from avxprof.profile.model import (
    UNKNOWN,
    WIDE_CLASSES,
    Frame,
    Function,
    Inspection,
    Object,
    Process,
    Profile,
    Samples,
    Stack,
)

RawStack = tuple[int, tuple[int, ...], Sequence[Sequence[int]], tuple[bool, bool] | None]
"""The fields of `Stack` in native/perf/src/collector.rs: its event, chain, branches and ending."""

# The outermost frame of a stack that was cut short, so that it does not pass for a whole one.
MISSING_CALLERS = Frame(Function(Object(UNKNOWN, None, False), UNKNOWN, None, None, "unscanned"), 0)

# Where the threads of a static program, and of Go, start.
_ROOTS = {"_start", "clone", "clone3", "__clone", "__clone3", "runtime.mstart", "runtime.rt0_go"}


class _StackBuilder:
    """Gives each distinct stack its frames and its class, and says whether it can be trusted."""

    def __init__(self, join: Join, events: Sequence[Event]) -> None:
        self._join, self._events = join, events
        # Frames are slow to hash, so equal ones are made one object, and compared by identity.
        self._distinct: dict[Frame, Frame] = {}
        self._frames = [self._one_of_its_kind(join.spots[i]) for i in range(len(join.places))]
        self._has_c_library = any(map(_starts_threads, {place.file.path for place in join.places}))
        # Most stacks differ only near the leaf.
        self._callers, self._call_site = cache(self._new_callers), cache(join.call_site)

    def build_all(self, raws: Sequence[RawStack]) -> tuple[list[Stack], list[int]]:
        """The distinct stacks, and the index of each raw one among them."""
        stacks: list[Stack] = []
        numbers: dict[object, int] = {}
        indexes = []
        places_differ = len(self._distinct) == len(self._frames)
        for raw in raws:
            stack, (_, chain, branches, ending) = self._build(raw), raw
            # Usually the chain tells stacks apart as well as their frames do, and it costs nothing.
            is_as_unwound = places_differ and ending and not branches
            frames = (chain, len(stack.frames)) if is_as_unwound else (*map(id, stack.frames),)
            key = (frames, stack.code_class, stack.uncertain, stack.block, stack.is_packed)
            indexes.append(numbers.setdefault(key, len(stacks)))
            if len(numbers) > len(stacks):
                stacks.append(stack)
        return self._with_lines(stacks), indexes

    def _with_lines(self, stacks: list[Stack]) -> list[Stack]:
        """The frames of wide stacks get lines, in other stacks too, so that they stay equal."""
        if not (files := {key: file for key, file in self._join.files.items() if file.debug_info}):
            return stacks
        wide = {id(f): f for s in stacks if s.code_class in WIDE_CLASSES for f in s.frames}
        found = ((key, frame, files.get(frame.function.object)) for key, frame in wide.items())
        lined = {key: file.with_lines(frame) for key, frame, file in found if file}
        return [replace(s, frames=(*map(lined.get, map(id, s.frames), s.frames),)) for s in stacks]

    def _build(self, raw: RawStack) -> Stack:
        event, chain, branches, ending = raw
        # Our own unwinder says how a stack ended. Others' stacks are checked here.
        if ending:
            frames, (uncertain, cut_short) = tuple(map(self._frames.__getitem__, chain)), ending
        else:
            frames, uncertain, cut_short = self._checked(chain)
        if cut_short and frames[-1].function.name not in _ROOTS:
            frames += (MISSING_CALLERS,)
        leaf, _, code_class, block, is_packed = self._join.spots[chain[0]]
        # License samples land late, so their basic block says nothing.
        if self._events[event].is_license and leaf.function.object.scanned:
            code_class, block = leaf.function.code_class, None
            is_packed &= code_class == "scalar"
        if uncertain and frames[-1].function.object.path == UPROBES:
            uncertain = False
        elif code_class not in WIDE_CLASSES:
            for source, target in branches:
                if self._frames[source].function.code_class in WIDE_CLASSES:
                    return _blamed_on(self._frames[source], self._frames[target], frames)
        return Stack(frames, code_class, uncertain, block, is_packed)

    def _checked(self, chain: tuple[int, ...]) -> tuple[tuple[Frame, ...], bool, bool]:
        """The frames of a chain from perf, and whether it is uncertain and cut short."""
        places, cut_short = self._join.places, False
        # When its copy of the stack runs out, perf ends the chain with an address that is nowhere.
        while chain[1:] and (last := places[chain[-1]]).file.path in (UNKNOWN, "[stack]"):
            if last.symbol is not None:
                break
            chain, cut_short = chain[:-1], True
        # The first user frame is an instruction that was interrupted; those after it are calls.
        user = len(list(takewhile(lambda index: places[index].address >= KERNEL_HALF, chain)))
        callers, are_linked, stop_early = self._callers(chain[user + 1 :])
        is_sure = user == len(chain)
        if callers and are_linked:
            caller, leaf = self._call_site(chain[user + 1]), self._join.spots[chain[user]]
            is_sure = _leads_to(caller, leaf, is_leaf=True)
        frames = (*map(self._frames.__getitem__, chain[: user + 1]), *callers)
        return frames, not is_sure, cut_short or stop_early

    def _one_of_its_kind(self, spot: Spot) -> Frame:
        return self._distinct.setdefault(spot.frame, spot.frame)

    def _new_callers(self, chain: tuple[int, ...]) -> tuple[list[Frame], bool, bool]:
        """Their frames, whether each of them calls the next, and whether they stop early."""
        sites = list(map(self._call_site, chain))
        frames = [self._one_of_its_kind(site.spot) for site in sites]
        # The outermost frame of a coroutine or a goroutine is a return address that no call pushed.
        links = pairwise(sites[:-1] if sites and sites[-1].call is None else sites)
        # perf built on libdw does not mark where it gave up. But every thread starts in libc.
        stop_early = (
            self._has_c_library
            and any(site.from_unwinder for site in sites[-1:])
            and frames[-1].function.name not in _ROOTS
            and not any(_starts_threads(frame.function.object.path) for frame in frames[-2:])
        )
        are_linked = all(_leads_to(outer, inner.spot, is_leaf=False) for inner, outer in links)
        return frames, are_linked, stop_early


def _leads_to(caller: CallSite, callee: Spot, *, is_leaf: bool) -> bool:
    call, file, function = caller.call, caller.spot.frame.function.object, callee.frame.function
    target, symbol = call or (None, None)
    is_direct, is_named = target is not None, symbol and symbol == function.symbol
    if is_named or (is_direct and (file, target) == (function.object, function.address)):
        return True
    # With no unwind data the unwinder guesses from the frame pointer, and may skip the caller.
    if not callee.has_unwind_data:
        return False
    if call is None:
        return not file.scanned
    # With it, a call to some other function went on by a tail call.
    if caller.from_unwinder or not function.object.scanned:
        return True
    # Frame pointers skip the caller of a function that keeps no frame, as leaves seldom do.
    return not (is_direct or is_leaf)


def _blamed_on(source: Frame, target: Frame, frames: Sequence[Frame]) -> Stack:
    """Moves a throttle sample to the branch that left wide code before the sample could land."""
    # If it returned into a function that is still running, that one's callers are its too.
    functions = [frame.function for frame in frames]
    is_running = target.function in functions and target.function != source.function
    callers = (target, *frames[functions.index(target.function) + 1 :]) if is_running else ()
    return Stack((source, *callers), source.function.code_class, uncertain=True)


def _starts_threads(path: str) -> bool:
    return runtime_part(path.removesuffix(" (deleted)")) in ("libc", "threads")


class Collected(NamedTuple):
    """A recording before the join."""

    header: Header
    loaded: Sequence[MappedFile]
    """All code that the sampled processes had loaded, whether or not it ran."""
    places: Sequence[Place]
    samples: Sequence[Samples]
    """For each event of the header, with weights as they were sampled. Their unit is not set."""
    stacks: Sequence[RawStack]
    threads: Sequence[tuple[int, int, str]]
    """Each pid, tid and name."""
    lost: int
    short_threads: int | None = None
    too_deep: int = 0
    """Samples whose stacks a larger copy would have taken further."""


def assemble(collected: Collected, binaries: Binaries) -> Profile:
    header, host = collected.header, collected.header.host
    join = Join(collected.places, collected.loaded if binaries.wanted == "all" else (), binaries)
    stacks, numbers = _StackBuilder(join, header.events).build_all(collected.stacks)
    declared = zip(header.events, collected.samples, strict=True)
    # For a license event, having no samples is an answer too.
    sampled = [(event, raw) for event, raw in declared if raw.stacks or event.is_license]
    parts: dict[str, list[Samples]] = {}
    for event, raw in sampled:
        samples = replace(renumbered(raw, stacks=numbers), unit=event.unit)
        if raw.running < 1 or event.counts_phases:
            # x86 raises a period of 1 to 2, so a sample of phases stands for at least two.
            weights = (max(round(w / raw.running), 2 * event.counts_phases) for w in raw.weights)
            samples = replace(samples, weights=array("Q", (min(w, 1 << 63) for w in weights)))
        # A second timer beside the first would count the same time twice.
        name = event.perf_name if event.name in parts and not event.is_part else event.name
        parts.setdefault(name, []).append(samples)
    events = {name: joined(name, some) if some[1:] else some[0] for name, some in parts.items()}
    main = events.get("time") or next((s for s in events.values() if s.stacks), None)
    inspection = Inspection([], [], local_features() if binaries.is_local else None)
    if main and binaries.wanted == "all":
        # Imported late, because a flame graph has no use for it.
        from avxprof.importing.inspection import inspect

        inspection = inspect(main, stacks, join, inspection.cpu_features)
    has_licenses = any(event.is_license for event, _ in sampled)
    ends = [end(s.times) for s in events.values() if s.times for end in (min, max)] or [0]
    return Profile(
        source="license" if has_licenses else "timer" if "time" in events else "other",
        simulated=any(event.simulated for event, _ in sampled),
        lost=collected.lost,
        seconds=(max(ends) - min(ends)) / 1e9,
        events=events,
        stacks=stacks,
        processes=[
            Process(host, pid, tid, readable(name) or (f":{tid}" if tid else "swapper"))
            for pid, tid, name in collected.threads
        ],
        wide_functions=list(join.wide_functions),
        user_only=any(event.user_only for event, raw in sampled if raw.stacks),
        short_threads=collected.short_threads,
        inspection=inspection,
    )
