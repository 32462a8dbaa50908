"""What the gate and the linter found, grouped by object."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence

from avxkit.console.tables import lay_out
from avxkit.console.terminal import Screen, printable
from avxscan.model import Finding, Function, Object, Scan
from avxscan.reports.table import archive_member, function_label

_REMEDIES = {
    "isa-needed": "ld.so refuses this file on a CPU below that level. Build it without -mneeded "
    "and -z x86-64-vN, against a C library for the lower level",
    "missing-vzeroupper": "put vzeroupper before this return or call",
    "sse-after-avx": "use the VEX form of this instruction, or put vzeroupper before it",
    "spin-without-pause": "put pause (_mm_pause) in this loop",
    "yield-loop": "spin on pause for a while before yielding",
}


def render_findings(scan: Scan, screen: Screen) -> list[str]:
    objects = {scanned.path: scanned for scanned in scan.objects}
    by_object = defaultdict(list)
    for finding in scan.findings:
        by_object[finding.function.object].append(finding)
    lines = []
    for path, findings in by_object.items():
        lines.append(screen.paint(printable(path), bold=True))
        if objects[path].needed_by:
            lines.append(printable(f"  loaded by {' -> '.join(_chain(path, objects))}"))
        # Names are not cut, since they are what goes into an allow file.
        lines += lay_out(_rows(findings), "<<<<")
        lines.append("")
    rules = {finding.rule for finding in scan.findings}
    return lines + [f"{rule}: {remedy}." for rule, remedy in _REMEDIES.items() if rule in rules]


def _chain(path: str, objects: Mapping[str, Object]) -> list[str]:
    chain = [path]
    while chain[0] in objects and (parent := objects[chain[0]].needed_by) and parent not in chain:
        chain.insert(0, parent)
    return [os.path.basename(link) for link in chain]


def _rows(findings: Sequence[Finding]) -> list[tuple[str, ...]]:
    """A function's forbidden features share a row."""
    groups: defaultdict[tuple[Function, str, int], list[Finding]] = defaultdict(list)
    for finding in findings:
        address = 0 if finding.feature else finding.address
        groups[finding.function, finding.rule, address].append(finding)
    return [
        (
            f"  {rule}",
            hex(min(finding.address for finding in group)),
            " in ".join(filter(None, (function_label(function), archive_member(function)))),
            " ".join(finding.feature for finding in group if finding.feature),
        )
        for (function, rule, _), group in groups.items()
    ]
