"""What the gate and the linter found: first a verdict on each file, then the other findings."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from avxkit.binary.features import is_compiled_in
from avxkit.binary.native import FEATURES
from avxkit.binary.source_lines import Source
from avxkit.console.tables import lay_out
from avxkit.console.terminal import Screen, printable
from avxkit.console.units import counted, examples
from avxscan.model import Finding, Object, Scan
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


def render_findings(scan: Scan, screen: Screen) -> list[str]:
    objects = {scanned.path: scanned for scanned in scan.objects}
    by_object = defaultdict(list)
    for finding in scan.findings:
        by_object[finding.function.object].append(finding)
    groups = {path: _grouped(findings) for path, findings in by_object.items()}
    reaches = {path: {f.reach for f in found} - {None} for path, found in by_object.items()}
    judged = [path for path in groups if reaches[path]]
    judged.sort(key=lambda path: ("unguarded" not in reaches[path], "unknown" not in reaches[path]))
    is_sound = scan.is_complete and not any(r & {"unguarded", "unknown"} for r in reaches.values())
    outcomes = {
        o.path: _outcome(o, by_object.get(o.path, ()), scan.cpu, is_sound)
        for o in scan.objects
        if reaches.get(o.path) or (o.needs and not o.is_system_runtime)
    }
    lines: list[str] = []
    for path in judged:
        lines += _heading(f"{path}: {outcomes.pop(path)}", path, objects, screen)
        lines += [*map(printable, _verdict(objects[path], groups[path])), ""]
    lines += [*_quiet_lines(outcomes), ""] if outcomes else []
    # These have had their say above.
    explained = ("unguarded", "unknown") if scan.cpu else ("unguarded",)
    for path, found in groups.items():
        if rest := [group for group in found if group[0].fails and group[0].reach not in explained]:
            lines += _heading(path, None if reaches[path] else path, objects, screen)
            # Names are not cut, since they are what goes into an allow file.
            lines += [*lay_out(list(map(_row, rest)), "<<<<<<"), ""]
    rules = {finding.rule for finding in scan.findings if finding.fails}
    return lines + [f"{rule}: {remedy}." for rule, remedy in REMEDIES.items() if rule in rules]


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


def _grouped(findings: Sequence[Finding]) -> list[_Group]:
    groups = defaultdict(list)
    for finding in findings:
        address = 0 if finding.feature else finding.address
        key = (finding.function, finding.rule, address, finding.reach, finding.fails)
        groups[key].append(finding)
    return [sorted(group, key=lambda finding: finding.address) for group in groups.values()]


def _heading(
    text: str, path: str | None, objects: Mapping[str, Object], screen: Screen
) -> Iterator[str]:
    yield screen.paint(printable(text), bold=True)
    if path and objects[path].needed_by:
        yield printable(f"  loaded by {' -> '.join(_chain(path, objects))}")


def _chain(path: str, objects: Mapping[str, Object]) -> list[str]:
    chain = [path]
    while chain[0] in objects and (parent := objects[chain[0]].needed_by) and parent not in chain:
        chain.insert(0, parent)
    return [os.path.basename(link) for link in chain]


def _quiet_lines(outcomes: Mapping[str, str]) -> list[str]:
    if len(outcomes) <= _MOST_QUIET_FILES:
        return [printable(f"{path}: {outcome}") for path, outcome in outcomes.items()]
    counts = Counter(outcomes.values()).most_common()
    return [printable(f"{counted(count, 'other file')}: {outcome}") for outcome, count in counts]


def _verdict(scanned: Object, groups: Sequence[_Group]) -> Iterator[str]:
    unguarded = [group for group in groups if group[0].reach == "unguarded" and group[0].fails]
    unguarded.sort(key=lambda group: len(group[0].path or ()))
    level = scanned.compiled_for
    shown: list[_Group] = []
    compiled_in: list[_Group] = []
    for group in unguarded:
        is_all = all(is_compiled_in(finding.feature, level) for finding in group)
        (compiled_in if is_all else shown).append(group)
    if len(compiled_in) > 1:
        yield (
            f"  unguarded  The whole file was compiled for {level}, and "
            f"{counted(len(compiled_in), 'function')} need it. For example:"
        )
    shown[:0] = compiled_in[:1]
    for number, (first, *rest) in enumerate(shown):
        features = " ".join(sorted(finding.feature or "" for finding in (first, *rest)))
        yield f"  unguarded  {first.address:#x}  {_label(first)}  {features}"
        if number >= _MOST_EXPLAINED:
            continue
        if first.rule != "isa-needed":
            yield f"    path: {' -> '.join(first.path or ())}"
        yield f"    {first.why}"
        if first.source:
            yield from (f"    {line}" for line in _source_lines(first.source))
    yield from _causes([g for g in groups if g[0].reach == "unknown" and not g[0].is_known])
    if counts := _counts(groups):
        yield f"  {counts}"


def _causes(unknown: Sequence[_Group]) -> Iterator[str]:
    """Thousands of findings may hang on one pointer, so each cause is given once."""
    by_cause = defaultdict(list)
    for finding in (finding for group in unknown for finding in group):
        by_cause[finding.cause].append(finding)
    ranked = sorted(by_cause.items(), key=lambda item: -len(item[1]))
    for cause, findings in ranked[:_MOST_CAUSES]:
        names = list({finding.function: _label(finding) for finding in findings}.values())
        features = " ".join(sorted({finding.feature or "" for finding in findings}))
        yield f"  unknown    {examples(names)}  {features}".rstrip()
        yield f"    {cause}"
    if rest := ranked[_MOST_CAUSES:]:
        count = counted(len({f.function for _, findings in rest for f in findings}), "function")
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


def _source_lines(source: Source) -> Iterator[str]:
    yield f"source: {source.path}:{source.line}"
    if source.producer:
        yield f"{source.unit or 'Its unit'} was compiled by {source.producer}"


def _label(finding: Finding) -> str:
    function = finding.function
    return " in ".join(filter(None, (function_label(function), archive_member(function))))


def _row(group: _Group) -> tuple[str, ...]:
    first, source = group[0], ""
    if first.source:
        flags = re.findall(r" -m(?!tune=)\S+", first.source.producer or "")[:3]
        source = f"{first.source.path}:{first.source.line}{''.join(flags)}"
    features = " ".join(sorted(finding.feature for finding in group if finding.feature))
    return (
        f"  {first.rule}",
        hex(first.address),
        _label(first),
        features,
        first.reach or "",
        source,
    )
