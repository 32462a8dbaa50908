"""Groups a profile's wide samples and bursts by call site, and decides which sites to wrap."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from annotate.rewrite import SourceTree
from annotate.sites.binaries import is_in_tight_loop
from annotate.sites.model import Decision, Site, Sites
from annotate.sites.related import related_names
from annotate.sites.stacks import StackWalker
from annotate.sites.system_code import is_probe_cost, is_string_code
from avxkit.binary.native import demangle, source_name
from avxkit.host.frequencies import RECOVERY_SECONDS, Frequencies
from avxkit.host.sysroot import Sysroot
from avxprof.analysis.amounts import Amount, regroup, tally, total
from avxprof.analysis.event_meanings import NOTABLE_SHARE, license_of, main_event
from avxprof.analysis.verdict import verdict_on
from avxprof.profile.model import WIDE_CLASSES, Function, Profile, Samples, Stack

# A call that is less wide than this would bring the AVX cores little but scalar work.
_LEAST_WIDE_SHARE = 0.05
# Less is chance: the next recording would show other calls. The share is of all the wide time.
_LEAST_SAMPLES, _LEAST_SHARE_OF_WIDE = 5, 0.01
# Bursts take next to no time, so they are judged by the scalar time that would move with them.
_MOST_MOVED_WITH_BURSTS = 0.1


class SiteChooser:
    def __init__(self, profile: Profile, subject: SourceTree | Path, sysroot: Sysroot) -> None:
        self._profile = profile = replace(profile, stacks=list(map(_without_lines, profile.stacks)))
        self._samples = profile.events[main_event(profile)]
        amounts = _by_stack(profile, self._samples)
        probes = [stack for stack in amounts if profile.call_counts and is_probe_cost(stack)]
        self._probes = total(map(amounts.pop, probes))
        self._wide = {s: a for s, a in amounts.items() if a.weight and s.code_class in WIDE_CLASSES}
        self._bursts = _by_stack(profile, profile.bursts.samples) if profile.bursts else {}
        self._all, self._all_wide = total(amounts.values()), total(self._wide.values())
        weights = {stack: amount.weight for stack, amount in amounts.items() if amount.weight}
        # A burst takes no time that could be measured, but shows where the wide code is.
        weights = dict.fromkeys(self._bursts, 1) | weights
        self._walker = StackWalker(profile, weights, subject, sysroot)

    def sites(self, ruled: Mapping[str | None, Decision], ghz: Frequencies | None) -> Sites:
        """`ruled` has the callees that are wrapped or skipped whatever their samples."""
        walker = self._walker
        groups: dict[object, dict[Stack, Site]] = defaultdict(dict)
        libc = Counter[str]()
        for stack in {**self._wide, **self._bursts}:
            is_string = is_string_code(stack.frames[0].function)
            if not is_string or ruled.get(routine := walker.string_routine(stack)) == "wrap":
                site = walker.site_of(stack)
                groups[_identity(site)][stack] = site
            elif stack in self._wide:
                libc[routine or ""] += self._wide[stack].weight
        sites = [self._site(group, ruled) for group in groups.values()]
        sites.sort(key=lambda site: (-site.wide, -site.bursts))
        marked = {edge for site in sites if site.decision == "marked" for edge in site.edges}
        imports = (b.code.imports for b in map(walker.binaries.open_quietly, walker.own) if b)
        called = [(site.callee, site.call) for site in sites if site.callee and site.call]
        inlined = {name for name, call in called if call.position and not call.instruction}
        return Sites(
            self._profile,
            sites=tuple(_with_count(site, sites, self._profile) for site in sites),
            libc=dict(libc.most_common()),
            suggestions=tuple(self._suggestions(sites, ruled)),
            all_samples=self._all,
            wide_samples=self._all_wide,
            marked_weight=walker.weight_under(marked).total(),
            probe_samples=self._probes.samples,
            verdict=verdict_on(self._profile, ghz),
            symbols={name: True for names in imports for name in names}
            | {name: name in inlined for name, _ in called},
        )

    def _site(self, group: Mapping[Stack, Site], ruled: Mapping[str | None, Decision]) -> Site:
        """The one site of these stacks, with its amounts and the decision on it."""
        wide, bursts, entries = [0, 0, 0], [0, 0, 0], Counter[Function]()
        for stack in group.keys() & self._wide.keys():
            wide[license_of(stack)] += self._wide[stack].weight
        for stack in filter(self._bursts.__contains__, group):
            leaf, weight = stack.frames[0].function, self._bursts[stack].weight
            # A burst may be caught in a light block, on the way into the function's heavy loop.
            bursts[license_of(stack) or leaf.license] += weight
            entries[leaf] += weight
        # A call may enter several wide functions, and is counted by the one that is entered most.
        busiest = dict(entries.most_common(1))
        rows = self._profile.bursts.functions if self._profile.bursts else ()
        # Bursts that came too close together to be counted give no rate.
        has_rate = not any(row.function in busiest and row.at_least is not None for row in rows)
        edges = frozenset(edge for site in group.values() for edge in site.edges)
        under, seconds = self._walker.weight_under(edges), self._profile.seconds
        site = replace(
            next(iter(group.values())),
            edges=edges,
            wide_by_license=tuple(wide),
            bursts_by_license=tuple(bursts),
            bursts=sum(busiest.values()),
            rate=sum(busiest.values()) / seconds if seconds and has_rate else 0,
            scalar=under["scalar"],
            unscanned=under["unscanned"],
        )
        if (call := site.call) and call.agrees and call.instruction:
            binary = self._walker.binaries.open(call.object)
            if binary and is_in_tight_loop(binary.code, call.instruction):
                advice = "in a tight loop: if it does little else, mark the whole loop by hand"
                site = replace(site, notes=(*site.notes, advice))
        ruling = "marked" if site.decision == "marked" else ruled.get(site.callee)
        if ruling is None or (ruling == "wrap" and not site.call):
            ruling = self._decide(site, group)
        return replace(site, decision=ruling)

    def _decide(self, site: Site, stacks: Collection[Stack]) -> Decision:
        has_samples, has_bursts = (
            sum(amounts[stack].samples for stack in stacks if stack in amounts) >= _LEAST_SAMPLES
            for amounts in (self._wide, self._bursts)
        )
        busy_seconds = (
            self._all.weight / 1e9 if self._samples.unit == "ns" else self._profile.seconds
        )
        is_bursty = has_bursts and site.bursts * RECOVERY_SECONDS >= NOTABLE_SHARE * busy_seconds
        moves_little = is_bursty and site.scalar <= _MOST_MOVED_WITH_BURSTS * self._all.weight
        if site.wide < _LEAST_WIDE_SHARE * (site.wide + site.scalar) and not moves_little:
            return "scalar"
        is_sampled = has_samples and site.wide >= _LEAST_SHARE_OF_WIDE * self._all_wide.weight
        if not (is_sampled or is_bursty):
            return "rare"
        return "wrap" if site.call and site.call.agrees and site.callee else "unresolved"

    def _suggestions(self, sites: list[Site], ruled: Collection[str | None]) -> Iterator[str]:
        chosen = [site.callee for site in sites if site.callee and site.decision == "wrap"]
        settled = {*ruled, *(site.callee for site in sites)}
        unmatched = (site.call.object for site in sites if site.call and not site.calls)
        binaries, matcher = map(self._walker.binaries.open, unmatched), self._walker.matcher
        imports = {name for binary in binaries if binary for name in binary.code.imports}
        for name in (name for name in related_names(chosen) if name not in settled):
            calls = matcher.calls_to(name) if matcher else []
            if not all(call.marked for call in calls) or (not calls and name in imports):
                yield name


def _without_lines(stack: Stack) -> Stack:
    """Only wide stacks have source lines. Without those, one call is one frame in every stack."""
    frames = (replace(frame, lines=()) if frame.lines else frame for frame in stack.frames)
    return replace(stack, frames=tuple(frames))


def _by_stack(profile: Profile, samples: Samples) -> dict[Stack, Amount]:
    amounts = tally(samples.stacks, samples.weights)
    return regroup((profile.stacks[n], amount) for n, amount in amounts.items())


def _identity(site: Site) -> object:
    """Inlining and unrolling make many instructions of one call in the source."""
    if (call := site.call) is None:
        return site
    where = site.calls or (call.object, call.callee, call.caller, call.position)
    return where, call.agrees, site.decision


def _with_count(site: Site, sites: list[Site], profile: Profile) -> Site:
    """Calls are counted by function, so its sites share the count in proportion to their time."""

    def key(symbol: str) -> str:
        """One symbol is one overload or template instance. A shorter name counted them all."""
        return symbol if site.counted_as in profile.call_counts else source_name(demangle(symbol))

    wanted = site.counted_as and key(site.counted_as)
    count = max((n for name, n in profile.call_counts.items() if key(name) == wanted), default=0)
    if not (count and profile.seconds and site.weight):
        return site
    alike = sum(other.weight for other in sites if key(other.counted_as or "") == wanted)
    return replace(site, rate=count / profile.seconds * site.weight / alike, is_counted=True)
