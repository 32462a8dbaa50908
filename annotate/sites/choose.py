"""Groups a profile's wide samples and bursts by call site, and decides which sites to wrap."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from annotate.rewrite import SourceTree
from annotate.sites.calls import CallDecoder, RecordedCall, call_flag, name_of
from annotate.sites.model import Decision, Site, Sites
from annotate.sites.ownership import own_objects, recorded_copies
from annotate.sites.recorded import RecordedBinaries
from annotate.sites.related import related_names
from annotate.sites.source_match import NAMELESS_CALLEE, SourceMatcher
from annotate.sites.stacks import Edge, Origin, StackIndex, StackWalker
from annotate.sites.system_code import (
    go_programs,
    is_in_openmp_region,
    is_probe_cost,
    is_python_code,
    is_string_code,
    opens_openmp_region,
)
from annotate.sites.thread_pools import pool_advice, pool_library, pool_stacks
from annotate.sites.tight_loops import is_in_tight_loop
from avxkit.host.frequencies import RECOVERY_SECONDS, Frequencies
from avxkit.host.sysroot import Sysroot
from avxprof.analysis.amounts import Amount, regroup, tally, total
from avxprof.analysis.caveats import caveats_of
from avxprof.analysis.event_meanings import NOTABLE_SHARE, license_of, main_event
from avxprof.analysis.verdict import verdict_on
from avxprof.profile.model import (
    JIT,
    WIDE_CLASSES,
    CodeClass,
    Function,
    Object,
    Profile,
    Samples,
    Stack,
    is_program,
)

# A call that is less wide than this would bring the AVX cores little but scalar work.
_LEAST_WIDE_SHARE = 0.05
# Less is chance: the next recording would show other calls. The share is of all the wide time.
_LEAST_SAMPLES, _LEAST_SHARE_OF_WIDE = 5, 0.01
# Bursts take next to no time, so they are judged by the scalar time that would move with them.
_MOST_MOVED_WITH_BURSTS = 0.1
_IN_PYTHON = (
    "Python reaches it by no call that --wrap can mark; `avxprof report` names any known switch"
)
_OTHER_PROGRAM = "this program is not built from this tree"
_NO_STACK = (
    "the stacks end before your code; name the library's function that you call with --call NAME"
)
_OPENMP = "in an OpenMP region: a mark covers one thread, so put marks inside the region by hand"


@dataclass
class _Group:
    """The wide stacks of one site."""

    origin: Origin
    leaf_name: str | None
    obstacle: str | None
    """Why --call would not help, if the stacks show no call to wrap."""
    wide_by_license: list[int] = field(default_factory=lambda: [0, 0, 0])
    samples: int = 0
    bursts_by_license: list[int] = field(default_factory=lambda: [0, 0, 0])
    bursts_by_function: Counter[Function] = field(default_factory=Counter)
    burst_samples: int = 0
    edges: set[Edge] = field(default_factory=set)


def choose_sites(
    profile: Profile,
    subject: SourceTree | Path,
    *,
    forced: Collection[str],
    skipped: Collection[str],
    sysroot: Sysroot,
    ghz: Frequencies | None,
) -> Sites:
    """The sites in a source tree, or else in one program.

    `forced` and `skipped` name the callees that are wrapped, or not, whatever their samples.
    """
    profile = replace(profile, stacks=list(map(_without_lines, profile.stacks)))
    event = main_event(profile)
    samples = profile.events[event]
    by_stack = _by_stack(profile, samples)
    bursts = _by_stack(profile, profile.bursts.samples) if profile.bursts else {}
    probes = [stack for stack in by_stack if profile.call_counts and is_probe_cost(stack)]
    probe_samples = sum(by_stack.pop(stack).samples for stack in probes)
    weights = {stack: amount.weight for stack, amount in by_stack.items() if amount.weight}
    wide = {stack: by_stack[stack] for stack in weights if stack.code_class in WIDE_CLASSES}
    binaries = RecordedBinaries(profile, sysroot)
    if isinstance(subject, SourceTree):
        matcher = SourceMatcher(subject, binaries)
        own = own_objects(profile, matcher, binaries)
    else:
        matcher, own = SourceMatcher(None, binaries), recorded_copies(binaries.objects, subject)
    rows = profile.bursts.functions if profile.bursts else ()
    uncounted = {row.function for row in rows if row.at_least is not None}
    # A burst takes no time that could be measured, but shows where the wide code is.
    index = StackIndex(dict.fromkeys(bursts, 1) | weights)
    walker = StackWalker(CallDecoder(binaries), matcher, own, index)
    groups, libc = _group(walker, wide, bursts, forced, pool_stacks(profile, own), own)
    all_samples, wide_samples = total(by_stack.values()), total(wide.values())
    busy_seconds = all_samples.weight / 1e9 if samples.unit == "ns" else profile.seconds
    sites = []
    for group in groups:
        site = _site(group, index, binaries, matcher.has_source)
        site = replace(site, is_forced=site.callee in forced and group.origin.step is not None)
        is_sampled = (
            group.samples >= _LEAST_SAMPLES
            and site.wide >= _LEAST_SHARE_OF_WIDE * wide_samples.weight
        )
        busiest = dict(group.bursts_by_function.most_common(1))
        site = replace(site, has_more_bursts=not uncounted.isdisjoint(busiest))
        is_bursty = (
            group.burst_samples >= _LEAST_SAMPLES
            and site.bursts * RECOVERY_SECONDS >= NOTABLE_SHARE * busy_seconds
        )
        is_scalar = site.scalar > site.wide / _LEAST_WIDE_SHARE - site.wide and (
            not is_bursty or site.scalar > _MOST_MOVED_WITH_BURSTS * all_samples.weight
        )
        decision = _decide(site, group.origin, skipped, is_scalar, is_sampled or is_bursty)
        sites.append(replace(site, decision=decision))
    marked_edges = (edge for group in groups if group.origin.marked for edge in group.edges)
    by_thread = sorted(Counter(samples.processes).values())
    imports = (b.code.imports for b in map(binaries.open_quietly, own) if b)
    return Sites(
        sites=tuple(sorted(sites, key=lambda site: (-site.wide, -site.bursts))),
        libc=dict(libc.most_common()),
        suggestions=_suggestions(sites, matcher, binaries, {*forced, *skipped}),
        event=event,
        unit=samples.unit,
        all_samples=all_samples,
        wide_samples=wide_samples,
        marked_weight=sum(weight for _, weight in index.under(marked_edges)),
        probe_samples=probe_samples,
        seconds=profile.seconds,
        cpus_seen=len(set(samples.cpus)),
        busy_threads=sum(count * 10 >= by_thread[-1] for count in by_thread),
        call_counts=profile.call_counts,
        hosts=tuple(dict.fromkeys(process.host for process in profile.processes)),
        verdict=verdict_on(profile, ghz),
        caveats=tuple(caveats_of(profile).sentences),
        functions=frozenset(s.callee for s in sites if s.callee and s.object).union(*imports),
    )


def _without_lines(stack: Stack) -> Stack:
    """Only wide stacks have source lines. Without those, one call is one frame in every stack."""
    frames = (replace(frame, lines=()) if frame.lines else frame for frame in stack.frames)
    return replace(stack, frames=tuple(frames))


def _by_stack(profile: Profile, samples: Samples) -> dict[Stack, Amount]:
    amounts = tally(samples.stacks, samples.weights)
    return regroup((profile.stacks[n], amount) for n, amount in amounts.items())


def _group(
    walker: StackWalker,
    wide: Mapping[Stack, Amount],
    bursts: Mapping[Stack, Amount],
    forced: Collection[str],
    in_pools: Collection[Stack],
    own: Collection[Object],
) -> tuple[list[_Group], Counter[str]]:
    groups: dict[object, _Group] = {}
    libc, in_go = Counter[str](), go_programs([*wide, *bursts])
    for stack in {**wide, **bursts}:
        leaf = stack.frames[0].function
        if is_string_code(leaf) and (routine := walker.string_routine(stack)) not in forced:
            if stack in wide:
                libc[routine or ""] += wide[stack].weight
            continue
        if stack in in_pools:
            alone = _Group(Origin(None), pool_library(stack), pool_advice(stack))
        else:
            alone = _group_of_one(stack, walker, in_go, own)
        group, step = groups.setdefault(_identity(alone), alone), alone.origin.step
        if stack in wide:
            group.wide_by_license[license_of(stack)] += wide[stack].weight
            group.samples += wide[stack].samples
        if stack in bursts:
            # A burst may be caught in a light block, on the way into the function's heavy loop.
            group.bursts_by_license[license_of(stack) or leaf.license] += bursts[stack].weight
            group.bursts_by_function[leaf] += bursts[stack].weight
            group.burst_samples += bursts[stack].samples
        group.edges |= step.edges if step else set()
    return list(groups.values()), libc


def _group_of_one(
    stack: Stack, walker: StackWalker, in_go: Collection[Object], own: Collection[Object]
) -> _Group:
    leaf = stack.frames[0].function
    # Go's names have a package, but for some assembly helpers. Those of cgo's C code do not.
    is_go = leaf.object in in_go and any("." in frame.function.name for frame in stack.frames[:2])
    if is_go or leaf.object.path == JIT:
        return _Group(Origin(None), leaf.name, f"{'Go' if is_go else 'JIT'} code takes no marks")
    origin = walker.origin(stack)
    if origin.step and not opens_openmp_region(origin.step.call.callee):
        return _Group(origin, name_of(leaf), None)
    unreached = Origin(None, marked=origin.marked)
    objects = [frame.function.object for frame in stack.frames]
    if leaf.object in own:
        obstacle = _OPENMP if is_in_openmp_region(stack) else _no_caller(name_of(leaf))
        return _Group(unreached, name_of(leaf), obstacle)
    library = Path(leaf.object.path).name
    if any(map(is_python_code, objects)):
        return _Group(unreached, library, _IN_PYTHON)
    if program := next((o for o in objects if is_program(o) and o not in own), None):
        return _Group(unreached, Path(program.path).name, _OTHER_PROGRAM)
    return _Group(unreached, library, _NO_STACK)


def _identity(group: _Group) -> object:
    """Inlining and unrolling make many instructions of one call in the source."""
    origin = group.origin
    if origin.step is None:
        return group.leaf_name, group.obstacle, origin.marked
    call = origin.step.call
    where = (origin.match and origin.match.calls) or (
        call.object,
        call.callee,
        call.caller,
        call.position,
    )
    return where, call.agrees, origin.marked


def _site(group: _Group, index: StackIndex, binaries: RecordedBinaries, has_source: bool) -> Site:
    """It is yet to be decided on."""
    origin, wide = group.origin, tuple(group.wide_by_license)
    # A call may enter several wide functions, and is counted by the one that is entered most.
    bursts = tuple(group.bursts_by_license), max(group.bursts_by_function.values(), default=0)
    if origin.step is None:
        return Site(group.leaf_name, "unresolved", (group.obstacle or "",), wide, *bursts)
    call, match = origin.step.call, origin.match
    calls = match.calls if match and call.agrees else ()
    under = Counter[CodeClass]()
    for stack, weight in index.under(group.edges):
        under[stack.code_class] += weight
    callee = calls[0].callee if calls else call.callee
    notes = (
        _whereabouts(origin, has_source) if call.agrees else [_disagreement(call, group.leaf_name)]
    )
    if call.agrees and _is_in_tight_loop(call, binaries):
        notes.append("in a tight loop: if it does little else, mark the whole loop by hand")
    caller = call.caller or (calls[0].caller if len(calls) == 1 else None)
    return Site(
        callee=callee,
        decision="unresolved",
        notes=tuple(notes),
        wide_by_license=wide,
        bursts_by_license=bursts[0],
        bursts=bursts[1],
        scalar=under["scalar"],
        unscanned=under["unscanned"],
        object=call.object,
        caller=caller,
        calls=calls,
        symbol=call.symbol,
        counted_as=call.target_symbol,
        is_inlined=bool(call.position and not call.instruction),
    )


def _decide(
    site: Site, origin: Origin, skipped: Collection[str], is_scalar: bool, has_evidence: bool
) -> Decision:
    if origin.marked:
        return "marked"
    if site.callee in skipped:
        return "skipped"
    if site.is_forced:
        return "wrap"
    if is_scalar:
        return "scalar"
    if not has_evidence:
        return "rare"
    return "wrap" if origin.step and origin.step.call.agrees and site.callee else "unresolved"


def _whereabouts(origin: Origin, has_source: bool) -> list[str]:
    assert origin.step is not None
    call, position = origin.step.call, origin.step.call.position
    notes = ["a tail call"] if call.is_tail_call else []
    if origin.match:
        notes.append(origin.match.note)
    elif call.callee is None:
        notes.append(NAMELESS_CALLEE)
    elif is_python_code(call.object):
        notes.append("Python calls it")
    elif position:
        place = f"{position.path}:{position.line}:{position.column}"
        notes.append(f"{place} is not in the source tree" if has_source else f"at {place}")
    elif has_source:
        notes.append("not found in the source tree")
    return list(filter(None, notes))


def _disagreement(call: RecordedCall, leaf_name: str | None) -> str:
    flags = " or ".join(call_flag(n) for n in dict.fromkeys((leaf_name, call.callee)) if n)
    return (
        f"the call does not lead to the next frame, so one is missing; use {flags or '--call NAME'}"
    )


def _no_caller(leaf_name: str | None) -> str:
    flag = f"use {call_flag(leaf_name)}, or " if leaf_name and leaf_name != "main" else ""
    return f"the stacks show no call to it; {flag}mark the wide code by hand"


def _is_in_tight_loop(call: RecordedCall, binaries: RecordedBinaries) -> bool:
    binary = binaries.open(call.object)
    return bool(binary and call.instruction and is_in_tight_loop(binary.code, call.instruction))


def _suggestions(
    sites: list[Site], matcher: SourceMatcher, binaries: RecordedBinaries, settled: set[str]
) -> tuple[str, ...]:
    chosen = [site.callee for site in sites if site.callee and site.decision == "wrap"]
    seen = settled | {site.callee for site in sites}
    unmatched = (site.object for site in sites if site.object and not site.calls)
    imports = {name for b in map(binaries.open, unmatched) if b for name in b.code.imports}

    def is_left_to_mark(name: str) -> bool:
        calls = matcher.calls(callee=name)
        return not all(call.marked for call in calls) if calls else name in imports

    return tuple(
        name for name in related_names(chosen) if name not in seen and is_left_to_mark(name)
    )
