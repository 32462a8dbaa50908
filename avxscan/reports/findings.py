"""What the gate and the linter found: first a verdict on each file, then the other findings."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from avxkit.binary.features import is_compiled_in
from avxkit.binary.native import FEATURES
from avxkit.console.tables import lay_out
from avxkit.console.terminal import Screen, printable
from avxkit.console.units import counted, examples
from avxscan.model import Finding, Object, Scan, grouped, loading_chain
from avxscan.reports.table import archive_member, function_label

REMEDIES = {
    "isa-needed": "ld.so refuses this file on a CPU below that level. Build it without -mneeded "
    "and -z x86-64-vN, against a C library for the lower level",
    "code-from-data": "scan the code that it maps, or excuse the function in an allow file",
    "missing-vzeroupper": "put vzeroupper before this return or call",
    "sse-after-avx": "use the VEX form of this instruction, or put vzeroupper before it",
    "intrinsic-not-inlined": "give this function the intrinsic's #[target_feature(enable = ...)]",
    "spin-without-pause": "put pause (_mm_pause) in this loop",
    "yield-loop": "spin on pause for a while before yielding",
}
# Past this many, the files with no findings share a line for each outcome.
_MOST_QUIET_FILES = 20
_MOST_CAUSES = 10
# Past this many in a file, an unguarded function gets one line. JSON has every path.
_MOST_EXPLAINED = 20

_Group = list[Finding]
"""One function's findings with one verdict, or one of the linter's."""


def render_findings(scan: Scan, screen: Screen) -> Iterator[str]:
    objects = {scanned.path: scanned for scanned in scan.objects}
    needed_by = {scanned.path: scanned.needed_by for scanned in scan.objects}
    findings = grouped(scan.findings, lambda finding: finding.function.object)
    groups = {path: _groups(found) for path, found in findings.items()}
    reaches = {path: {f.reach for f in found} - {None} for path, found in findings.items()}
    judged = [path for path in groups if reaches[path]]
    judged.sort(key=lambda path: ("unguarded" not in reaches[path], "unknown" not in reaches[path]))
    is_sound = scan.is_complete and not any(r & {"unguarded", "unknown"} for r in reaches.values())
    outcomes = {
        o.path: _outcome(o, findings[o.path], scan.cpu, is_sound)
        for o in scan.objects
        if reaches.get(o.path) or (o.needs and not o.is_system_runtime)
    }

    def heading(path: str, outcome: str, *, with_chain: bool = True) -> Iterator[str]:
        yield screen.paint(printable(path + outcome), bold=True)
        if with_chain and needed_by[path]:
            names = map(os.path.basename, loading_chain(path, needed_by))
            yield printable(f"  loaded by {' -> '.join(names)}")

    for path in judged:
        yield from heading(path, f": {outcomes.pop(path)}")
        yield from (*map(printable, _verdict(objects[path], groups[path])), "")
    quiet = [f"{path}: {outcome}" for path, outcome in outcomes.items()]
    if len(quiet) > _MOST_QUIET_FILES:
        counts = Counter(outcomes.values()).most_common()
        quiet = [f"{counted(count, 'other file')}: {outcome}" for outcome, count in counts]
    yield from (*map(printable, quiet), "") if quiet else ()
    # The verdicts above have listed these.
    explained = ("unguarded", "unknown") if scan.cpu else ("unguarded",)
    for path, found in groups.items():
        if rows := [_row(g) for g in found if g[0].fails and g[0].reach not in explained]:
            yield from heading(path, "", with_chain=not reaches[path])
            # Names are not cut, since they are what goes into an allow file.
            yield from (*lay_out(rows, "<<<<<<"), "")
    rules = {finding.rule for finding in scan.findings if finding.fails}
    yield from (f"{rule}: {remedy}." for rule, remedy in REMEDIES.items() if rule in rules)


def _outcome(scanned: Object, findings: Sequence[Finding], cpu: str | None, is_sound: bool) -> str:
    """What follows a file's name. It needs its libraries, so `is_sound` is about all files."""
    unguarded = sorted({f.feature for f in findings if f.feature and f.reach == "unguarded"})
    if scanned.answer == "crashes":
        return f"crashes on {cpu}, which lacks {', '.join(unguarded)}"
    if scanned.answer == "unknown":
        return f"cannot tell whether it runs on {cpu}"
    nothing = f"no {'unguarded ' * bool(findings)}findings"
    if cpu:
        return f"runs on {cpu}" if is_sound else nothing
    # A level does not cover features such as adx and aes.
    needs = [name for name in unguarded if FEATURES.get(name, 1) is None]
    if scanned.needs not in (None, "x86-64-v1"):
        needs.insert(0, str(scanned.needs))
    if any(finding.reach == "unknown" for finding in findings):
        more = f"needs {', '.join(needs)}, or more if its unknown code runs with no check"
        return more if needs else "cannot tell what it needs"
    if needs:
        return f"needs {', '.join(needs)}"
    # Features that the gate let pass have no verdict, so any of them may be unknown.
    is_all_judged = {finding.feature for finding in findings}.issuperset(scanned.features)
    return "needs x86-64-v1" if is_sound and is_all_judged else nothing


def _groups(findings: Sequence[Finding]) -> list[_Group]:
    groups = grouped(findings, lambda finding: (finding.place, finding.reach, finding.fails))
    return [sorted(group, key=lambda finding: finding.address) for group in groups.values()]


def _verdict(scanned: Object, groups: Sequence[_Group]) -> Iterator[str]:
    unguarded = [group for group in groups if group[0].reach == "unguarded" and group[0].fails]
    unguarded.sort(key=lambda group: len(group[0].path or ()))
    level = scanned.compiled_for
    in_level = grouped(unguarded, lambda g: all(is_compiled_in(f.feature, level) for f in g))
    if len(in_level[True]) > 1:
        need = f"{len(in_level[True]):,} functions need it"
        yield f"  unguarded  The whole file was compiled for {level}, and {need}. For example:"
    for number, group in enumerate(in_level[True][:1] + in_level[False]):
        first, source = group[0], group[0].source
        yield f"  unguarded  {first.address:#x}  {_label(first)}  {_features(group)}"
        if number >= _MOST_EXPLAINED:
            continue
        if first.rule != "isa-needed":
            yield f"    path: {' -> '.join(first.path or ())}"
        yield f"    {first.why}"
        if source:
            yield f"    source: {source.path}:{source.line}"
        if source and source.producer:
            yield f"    {source.unit or 'Its unit'} was compiled by {source.producer}"
    unknown = (group for group in groups if group[0].reach == "unknown" and not group[0].is_known)
    yield from _causes(finding for group in unknown for finding in group)
    if counts := _counts(groups):
        yield f"  {counts}"


def _causes(unknown: Iterable[Finding]) -> Iterator[str]:
    """Thousands of findings may hang on one pointer, so each cause is given once."""
    ranked = sorted(grouped(unknown, lambda finding: finding.cause).values(), key=len, reverse=True)
    for findings in ranked[:_MOST_CAUSES]:
        yield f"  unknown    {examples(map(_label, findings))}  {_features(findings)}".rstrip()
        yield f"    {findings[0].cause}"
    if rest := ranked[_MOST_CAUSES:]:
        count = counted(len({f.function for findings in rest for f in findings}), "function")
        yield f"  unknown    {count} with {counted(len(rest), 'other cause')}: see --format json"


def _counts(groups: Sequence[_Group]) -> str:
    """Functions count once, by their worst verdict."""
    functions = defaultdict(set)
    for first, *_ in groups:
        functions["known" if first.is_known else first.reach].add(first.function)
    unsafe = functions["unguarded"] | functions["unknown"]
    parts = (
        (functions["guarded"] - functions["tested"] - unsafe, "guarded by a CPU check"),
        (functions["tested"] - unsafe, "that the tests reached only on a newer CPU"),
        (functions["known"], "as in the baseline"),
    )
    return "; ".join(f"{counted(len(found), 'function')} {what}" for found, what in parts if found)


def _features(findings: Iterable[Finding]) -> str:
    return " ".join(sorted({finding.feature or "" for finding in findings}))


def _label(finding: Finding) -> str:
    function = finding.function
    return " in ".join(filter(None, (function_label(function), archive_member(function))))


def _row(group: _Group) -> tuple[str, ...]:
    first, source = group[0], ""
    if first.source:
        flags = re.findall(r" -m(?!tune=)\S+", first.source.producer or "")[:3]
        source = f"{first.source.path}:{first.source.line}{''.join(flags)}"
    rule, address = f"  {first.rule}", hex(first.address)
    return rule, address, _label(first), _features(group), first.reach or "", source
