"""The findings that need action, as SARIF."""

import os
from collections.abc import Hashable

from avxkit.binary.features import is_compiled_in
from avxkit.console.sarif import Result, render_run
from avxkit.console.units import counted
from avxscan.model import Finding, Scan, grouped, library_name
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

    def remedy_key(finding: Finding) -> Hashable:
        """Equal for the findings that one action would mend."""
        path, reach = finding.function.object, finding.reach
        if _is_compiled_in(finding, levels[path]):
            return path, finding.fails
        return path, finding.fails, reach, finding.cause if reach == "unknown" else finding.place

    pending = (f for f in scan.findings if f.fails or f.reach in ("unguarded", "unknown"))
    groups = list(grouped(pending, remedy_key).values())
    groups.sort(key=lambda group: (not group[0].fails, _WORST_FIRST.index(group[0].reach)))
    results = [_result(group, levels[group[0].function.object]) for group in groups]
    crashes = sum(group[0].fails and group[0].reach == "unguarded" for group in groups)
    results[crashes:crashes] = [
        Result("not-scanned", True, text, ("not-scanned", library_name(path)), path)
        for path, text in gaps(scan)
    ]
    return render_run("avxscan", _RULES, results, cpu=scan.cpu, answer=scan.answer)


def _is_compiled_in(finding: Finding, level: str | None) -> bool:
    return finding.reach == "unguarded" and is_compiled_in(finding.feature, level)


def _result(group: list[Finding], level: str | None) -> Result:
    first, function, source = group[0], group[0].function, group[0].source
    library, count = library_name(function.object), len({finding.function for finding in group})
    file, steps, half = os.path.basename(function.object), first.path, _MOST_STEPS // 2
    if steps and len(steps) > _MOST_STEPS:
        steps = (*steps[:half], "...", *steps[-half:])
    identity: tuple[str, ...]
    if _is_compiled_in(first, level):
        rule, identity = "compiled-for-level", (library, level or "")
        text = f"The whole of {file} was compiled for {level} ({counted(count, 'function')}). "
    else:
        rule, who = first.rule, function.name if function.symbol else function.fingerprint
        identity = (library, archive_member(function) or "", who, rule, first.feature or "")
        text = f"One of {count:,} functions that are unknown for one cause. " * (count > 1)
    if first.reach:
        features = ", ".join(f.feature for f in group if f.feature and f.function == function)
        needs = f" needs {features}" if features else ""
        text += f"{function.name} in {file}{needs} ({first.reach}). {first.why}"
        text += f" Path: {' -> '.join(steps)}." if steps and steps[1:] else ""
        text += f" Compiled by {source.producer}." if source and source.producer else ""
    else:
        text += f"In {function.name} in {file}, {REMEDIES[first.rule]}."
    path, line, address = (*source[:2], None) if source else (function.object, None, first.address)
    properties: dict[str, object] = {"object": function.object, "address": hex(first.address)}
    properties |= {"feature": first.feature, "reach": first.reach, "path": steps}
    return Result(rule, first.fails, text, identity, path, line, address, function.name, properties)
