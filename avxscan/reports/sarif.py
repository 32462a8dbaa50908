"""The findings that need action, as SARIF."""

import os
from collections import defaultdict
from collections.abc import Hashable

from avxkit.binary.features import is_compiled_in
from avxkit.console.sarif import Result, render_run
from avxkit.console.units import counted
from avxscan.model import Finding, Scan, library_name
from avxscan.reports.findings import REMEDIES
from avxscan.reports.notes import gaps
from avxscan.reports.table import archive_member

_RULES = {
    "forbidden-feature": "run this code only after a CPU check, or compile it for an older CPU",
    "compiled-for-level": "build the file with a lower -march",
    "not-scanned": "make the file readable, or accept it in an allow file",
    **REMEDIES,
}
_MOST_STEPS = 8
_WORST_FIRST = ("unguarded", None, "unknown", "guarded")


def render_sarif(scan: Scan) -> str:
    """Worst first: what crashes, what was not scanned, the rest that fails, and then warnings."""
    levels = {scanned.path: scanned.compiled_for for scanned in scan.objects}
    groups = _grouped(scan, levels)
    results = [_result(group, levels[group[0].function.object]) for group in groups]
    crashes = sum(group[0].fails and group[0].reach == "unguarded" for group in groups)
    unread = [
        Result("not-scanned", True, text, ("not-scanned", library_name(path)), path)
        for path, text in gaps(scan)
    ]
    results[crashes:crashes] = unread
    return render_run("avxscan", _RULES, results, cpu=scan.cpu, answer=scan.answer)


def _grouped(scan: Scan, levels: dict[str, str | None]) -> list[list[Finding]]:
    """The findings that need action, with those together that one action would mend."""
    groups: defaultdict[Hashable, list[Finding]] = defaultdict(list)
    for finding in scan.findings:
        function = finding.function
        together: Hashable
        if not finding.fails and finding.reach not in ("unguarded", "unknown"):
            continue
        if _is_compiled_in(finding, levels[function.object]):
            together = None
        elif finding.reach == "unknown":
            together = finding.cause
        else:
            together = (function, finding.rule, 0 if finding.feature else finding.address)
        groups[function.object, finding.reach, finding.fails, together].append(finding)
    return sorted(groups.values(), key=lambda g: (not g[0].fails, _WORST_FIRST.index(g[0].reach)))


def _is_compiled_in(finding: Finding, level: str | None) -> bool:
    return finding.reach == "unguarded" and is_compiled_in(finding.feature, level)


def _text(group: list[Finding]) -> str:
    """About the function of the first."""
    first = group[0]
    name = f"{first.function.name} in {os.path.basename(first.function.object)}"
    if first.reach is None:
        return f"In {name}, {REMEDIES[first.rule]}."
    features = ", ".join(f.feature for f in group if f.feature and f.function == first.function)
    text = f"{name}{f' needs {features}' if features else ''} ({first.reach}). {first.why}"
    if len(steps := _steps(first)) > 1:
        text += f" Path: {' -> '.join(steps)}."
    if first.source and first.source.producer:
        text += f" Compiled by {first.source.producer}."
    return text


def _steps(finding: Finding) -> tuple[str, ...]:
    path, half = finding.path or (), _MOST_STEPS // 2
    return path if len(path) <= _MOST_STEPS else (*path[:half], "...", *path[-half:])


def _result(group: list[Finding], level: str | None) -> Result:
    first, function, source = group[0], group[0].function, group[0].source
    library, count = library_name(function.object), len({finding.function for finding in group})
    identity: tuple[str, ...]
    if _is_compiled_in(first, level):
        rule, identity = "compiled-for-level", (library, level or "")
        name = os.path.basename(function.object)
        lead = f"The whole of {name} was compiled for {level} ({counted(count, 'function')}). "
    else:
        rule, who = first.rule, function.name if function.symbol else function.fingerprint
        identity = (library, archive_member(function) or "", who, rule, first.feature or "")
        lead = f"One of {count:,} functions that are unknown for one cause. " * (count > 1)
    return Result(
        rule,
        first.fails,
        lead + _text(group),
        identity,
        source.path if source else function.object,
        line=source.line if source else None,
        address=None if source else first.address,
        function=function.name,
        properties={
            "object": function.object,
            "address": hex(first.address),
            "feature": first.feature,
            "reach": first.reach,
            "path": first.path and _steps(first),
        },
    )
