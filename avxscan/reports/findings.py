"""What the gate and the linter found: first a verdict on each file, then the other findings."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from avxkit.binary.features import is_compiled_in
from avxkit.console.tables import lay_out
from avxkit.console.terminal import Screen, printable
from avxkit.console.units import counted
from avxscan.model import Finding, Object, Scan, Source
from avxscan.reports.table import archive_member, function_label

REMEDIES = {
    "isa-needed": "ld.so refuses this file on a CPU below that level. Build it without -mneeded "
    "and -z x86-64-vN, against a C library for the lower level",
    "missing-vzeroupper": "put vzeroupper before this return or call",
    "sse-after-avx": "use the VEX form of this instruction, or put vzeroupper before it",
    "spin-without-pause": "put pause (_mm_pause) in this loop",
    "yield-loop": "spin on pause for a while before yielding",
}
# Past this many, the files with no findings share a line for each level.
_MOST_QUIET_FILES = 20
_MOST_UNKNOWN_NAMES = 5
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
    lines: list[str] = []
    for path in sorted(
        groups, key=lambda path: all(g[0].reach != "unguarded" for g in groups[path])
    ):
        if objects[path].needs:
            verdict = f"{path}: needs {objects[path].needs}"
            if objects[path].needs != "x86-64-v4" and _unknown(groups[path]):
                verdict += ", or more if its unknown code runs with no check"
            lines += _heading(verdict, path, objects, screen)
            lines += [*map(printable, _verdict(objects[path], groups[path])), ""]
    quiet = [
        o for o in scan.objects if o.needs and o.path not in groups and not o.is_system_runtime
    ]
    lines += [*_quiet_lines(quiet), ""] if quiet else []
    for path, found in groups.items():
        if rest := [group for group in found if group[0].fails and group[0].reach != "unguarded"]:
            lines += _heading(path, None if objects[path].needs else path, objects, screen)
            # Names are not cut, since they are what goes into an allow file.
            lines += [*lay_out(list(map(_row, rest)), "<<<<<<"), ""]
    rules = {finding.rule for finding in scan.findings if finding.fails}
    return lines + [f"{rule}: {remedy}." for rule, remedy in REMEDIES.items() if rule in rules]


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


def _quiet_lines(objects: Sequence[Object]) -> list[str]:
    if len(objects) <= _MOST_QUIET_FILES:
        return [printable(f"{scanned.path}: needs {scanned.needs}") for scanned in objects]
    levels = sorted(Counter(scanned.needs or "" for scanned in objects).items(), reverse=True)
    return [f"{counted(count, 'file')} with no findings: needs {level}" for level, count in levels]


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
    if compiled_in:
        # One with a path from an entry says the most.
        shown.insert(0, min(compiled_in, key=lambda group: "whole file" in (group[0].why or "")))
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
    if counts := _counts(groups):
        yield f"  {counts}"
    # Those that fail have rows of their own.
    if names := [*dict.fromkeys(_label(first) for first in _unknown(groups) if not first.fails)]:
        more = ", and more that --format json lists" * (len(names) > _MOST_UNKNOWN_NAMES)
        yield f"  unknown: {', '.join(names[:_MOST_UNKNOWN_NAMES])}{more}"


def _unknown(groups: Sequence[_Group]) -> list[Finding]:
    return [group[0] for group in groups if group[0].reach == "unknown"]


def _counts(groups: Sequence[_Group]) -> str:
    """Functions count once, by their worst verdict."""
    functions = defaultdict(set)
    for first, *_ in groups:
        functions["known" if first.is_known else first.reach].add(first.function)
    unknown = functions["unknown"] - functions["unguarded"]
    guarded = functions["guarded"] - functions["unguarded"] - unknown
    parts = (
        (guarded, "guarded by a CPU check"),
        (unknown, "unknown, which may or may not be guarded"),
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
