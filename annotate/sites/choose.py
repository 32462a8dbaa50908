"""Groups a profile's wide samples and bursts by call site, and decides which sites to wrap."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from annotate.rewrite import SourceTree
from annotate.sites.stacks import Decision, Site, StackWalker
from annotate.sites.system_code import is_probe_cost, is_string_code
from avxkit.binary.native import demangle, source_name
from avxkit.host.frequencies import RECOVERY_SECONDS, Frequencies
from avxkit.host.sysroot import Sysroot
from avxprof.analysis.amounts import Sums, regroup, total, weighed
from avxprof.analysis.event_meanings import NOTABLE_SHARE, license_of, main_event
from avxprof.analysis.verdict import verdict_on
from avxprof.profile.model import WIDE_CLASSES, Function, Profile, Stack

# A call that is less wide than this would bring the AVX cores little but scalar work.
_LEAST_WIDE_SHARE = 0.05
# Less is chance: the next recording would show other calls. The share is of all the wide time.
_LEAST_SAMPLES, _LEAST_SHARE_OF_WIDE = 5, 0.01
# Bursts take next to no time, so they are judged by the scalar time that would move with them.
_MOST_MOVED_WITH_BURSTS = 0.1
_TIGHT_LOOP = "in a tight loop: if it does little else, mark the whole loop by hand"

# The entry points of one library that encrypt, decrypt or hash.
_FAMILIES = (
    """SSL_read SSL_write SSL_do_handshake SSL_shutdown SSL_accept SSL_connect SSL_peek SSL_read_ex
    SSL_write_ex SSL_peek_ex SSL_read_early_data SSL_write_early_data""",
    "gnutls_record_recv gnutls_record_send gnutls_handshake gnutls_bye",
    "mbedtls_ssl_read mbedtls_ssl_write mbedtls_ssl_handshake mbedtls_ssl_close_notify",
    "EVP_EncryptUpdate EVP_EncryptFinal_ex EVP_DecryptUpdate EVP_DecryptFinal_ex",
    "EVP_CipherUpdate EVP_CipherFinal_ex",
    "EVP_DigestUpdate EVP_DigestFinal_ex EVP_Digest",
)
_OPPOSITES = (
    ("read", "write"),
    ("recv", "send"),
    ("encrypt", "decrypt"),
    ("encode", "decode"),
    ("compress", "decompress"),
    ("compress", "uncompress"),
    ("deflate", "inflate"),
    ("pack", "unpack"),
    ("seal", "open"),
    ("sign", "verify"),
    ("forward", "backward"),
)


class Sites:
    """The calls that a profile shows leading into wide code, and what to do about each."""

    def __init__(
        self,
        profile: Profile,
        subject: SourceTree | Path,
        sysroot: Sysroot,
        ghz: Frequencies | None,
        ruled: Mapping[str | None, Decision],
    ) -> None:
        """`ruled` has the callees that are wrapped or skipped whatever their samples."""
        self.profile = profile = replace(profile, stacks=list(map(_without_lines, profile.stacks)))
        self.verdict = verdict_on(profile, ghz)
        self.event = main_event(profile)
        amounts = regroup(weighed(profile, profile.events[self.event]))
        probes = [stack for stack in amounts if profile.call_counts and is_probe_cost(stack)]
        self.probe_samples = total(map(amounts.pop, probes)).samples
        """Spent on counting calls, and so left out of all the other amounts."""
        weights = {stack: amount.weight for stack, amount in amounts.items() if amount.weight}
        self._wide = Sums((s, amounts[s]) for s in weights if s.code_class in WIDE_CLASSES)
        self._bursts = regroup(weighed(profile, profile.bursts.samples) if profile.bursts else ())
        self.all_samples, self.wide_samples = amounts.whole, self._wide.whole
        # A burst takes no time that could be measured, but shows where the wide code is.
        weights = dict.fromkeys(self._bursts, 1) | weights
        self._walker = StackWalker(profile, weights, subject, sysroot)
        self._ruled = ruled
        self.libc = Counter[str]()
        """The wide weight that was left out, by memory or string routine."""
        self.sites = sorted(self._find(), key=lambda site: (-site.wide, -site.bursts))
        for site in self.sites:
            self._share_count(site)
        marked = {edge for site in self.sites if site.decision == "marked" for edge in site.edges}
        self.marked_weight = self._walker.weight_under(marked).total()
        """Of all samples under a site that is marked already."""
        self.suggestions = tuple(self._suggestions())
        """Functions akin to those chosen, but not seen in wide code."""

    @property
    def chosen(self) -> tuple[Site, ...]:
        return tuple(site for site in self.sites if site.decision == "wrap")

    @property
    def symbols(self) -> dict[str, bool]:
        """The names that the binaries show to be functions, and whether each may be inlined."""
        own = filter(None, map(self._walker.binaries.open_quietly, self._walker.own))
        imported = {name: True for binary in own for name in binary.code.imports}
        called = [(site.callee, site.call) for site in self.sites if site.callee and site.call]
        inlined = {name for name, call in called if call.position and not call.instruction}
        return imported | {name: name in inlined for name, _ in called}

    def _find(self) -> Iterator[Site]:
        walker, groups = self._walker, dict[object, tuple[Site, list[Stack]]]()
        for stack in {**self._wide, **self._bursts}:
            is_string = is_string_code(stack.frames[0].function)
            if not is_string or self._ruled.get(routine := walker.string_routine(stack)) == "wrap":
                site = walker.site_of(stack)
                first, stacks = groups.setdefault(site.identity, (site, []))
                first.edges |= site.edges
                stacks.append(stack)
            elif stack in self._wide:
                self.libc[routine or ""] += self._wide[stack].weight
        for site, stacks in groups.values():
            self._measure(site, stacks)
            site.decision = self._decide(site, stacks)
            if site.call and walker.binaries.is_in_tight_loop(site.call):
                site.notes += (_TIGHT_LOOP,)
            yield site

    def _measure(self, site: Site, stacks: list[Stack]) -> None:
        for stack in filter(self._wide.__contains__, stacks):
            site.wide_by_license[license_of(stack)] += self._wide[stack].weight
        under = self._walker.weight_under(site.edges)
        site.scalar = under["scalar"]
        site.weight = site.wide + site.scalar + under["unscanned"]
        entries = Counter[Function]()
        for stack in filter(self._bursts.__contains__, stacks):
            leaf, weight = stack.frames[0].function, self._bursts[stack].weight
            # A burst may be caught in a light block, on the way into the function's heavy loop.
            site.bursts_by_license[license_of(stack) or leaf.license] += weight
            entries[leaf] += weight
        if entries and self.profile.bursts:
            # A call may enter several wide functions, and is counted by the one entered most.
            busiest, site.bursts = entries.most_common(1)[0]
            rows = (row for row in self.profile.bursts.functions if row.function == busiest)
            # Bursts that came too close together to be counted give no rate.
            if self.profile.seconds and all(row.at_least is None for row in rows):
                site.rate = site.bursts / self.profile.seconds

    def _decide(self, site: Site, stacks: list[Stack]) -> Decision:
        ruling = "marked" if site.decision == "marked" else self._ruled.get(site.callee)
        if ruling and (site.call or ruling != "wrap"):
            return ruling
        has_samples = self._wide.amount(*stacks).samples >= _LEAST_SAMPLES
        has_bursts = self._bursts.amount(*stacks).samples >= _LEAST_SAMPLES
        whole, unit = self.all_samples.weight, self.profile.events[self.event].unit
        busy_seconds = whole / 1e9 if unit == "ns" else self.profile.seconds
        is_bursty = has_bursts and site.bursts * RECOVERY_SECONDS >= NOTABLE_SHARE * busy_seconds
        moves_little = is_bursty and site.scalar <= _MOST_MOVED_WITH_BURSTS * whole
        if site.wide < _LEAST_WIDE_SHARE * (site.wide + site.scalar) and not moves_little:
            return "scalar"
        is_sampled = has_samples and site.wide >= _LEAST_SHARE_OF_WIDE * self.wide_samples.weight
        if not (is_sampled or is_bursty):
            return "rare"
        return "wrap" if site.call and site.call.agrees and site.callee else "unresolved"

    def _share_count(self, site: Site) -> None:
        """Calls are counted by function, so its sites share the count by their time."""
        counts, seconds = self.profile.call_counts, self.profile.seconds

        def key(symbol: str) -> str:
            """One symbol is one overload or template instance. A shorter name counted them all."""
            return symbol if site.counted_as in counts else source_name(demangle(symbol))

        wanted = site.counted_as and key(site.counted_as)
        count = max((n for name, n in counts.items() if key(name) == wanted), default=0)
        if count and seconds and site.weight:
            alike = sum(each.weight for each in self.sites if key(each.counted_as or "") == wanted)
            site.rate, site.is_counted = count / seconds * site.weight / alike, True

    def _suggestions(self) -> Iterator[str]:
        related = related_names(site.callee for site in self.chosen if site.callee)
        settled = {*self._ruled, *(site.callee for site in self.sites)}
        unmatched = (site.call.object for site in self.sites if site.call and not site.calls)
        binaries, matcher = map(self._walker.binaries.open, unmatched), self._walker.matcher
        imports = {name for binary in binaries if binary for name in binary.code.imports}
        for name in (name for name in related if name not in settled):
            calls = matcher.calls_to(name) if matcher else []
            if not all(call.marked for call in calls) or (not calls and name in imports):
                yield name


def _without_lines(stack: Stack) -> Stack:
    """Only wide stacks have source lines. Without those, one call is one frame in every stack."""
    frames = (replace(frame, lines=()) if frame.lines else frame for frame in stack.frames)
    return replace(stack, frames=tuple(frames))


def related_names(names: Iterable[str]) -> list[str]:
    """Functions that tend to run the same wide code, whether or not the program calls them."""
    related: list[str] = []
    for name in names:
        for family in map(str.split, _FAMILIES):
            related += family if name in family else []
        for pair in _OPPOSITES:
            for word, opposite in (pair, pair[::-1]):
                related.append(re.sub(rf"(?<![a-z]){word}", opposite, name))
                related.append(name.replace(word.title(), opposite.title()))
    return list(dict.fromkeys(related))
