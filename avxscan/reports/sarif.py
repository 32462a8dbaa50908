"""The findings as SARIF 2.1.0, which code review tools show beside the source."""

import hashlib
import json
import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from urllib.parse import quote

from avxkit import VERSION
from avxkit.binary.features import is_compiled_in
from avxkit.console.units import counted
from avxscan.baseline.side import library_name
from avxscan.model import Finding, Scan
from avxscan.reports.findings import REMEDIES
from avxscan.reports.notes import gaps
from avxscan.reports.table import archive_member

_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
_RULES = {
    "forbidden-feature": "run this code only after a CPU check, or compile it for an older CPU",
    "compiled-for-level": "build the file with a lower -march",
    "not-scanned": "make the file readable, or accept it in an allow file",
    **REMEDIES,
}
# GitHub shows no more than this, and refuses a file with 25,000, or of over 10 MB when gzipped.
MOST_RESULTS = 5000
_MOST_MESSAGE_CHARACTERS = 1500
_MOST_STEPS = 8
_WORST_FIRST = ("unguarded", None, "unknown", "guarded")
_Json = dict[str, object]


def render_sarif(scan: Scan) -> str:
    rules = [
        {"id": rule, "shortDescription": {"text": f"To fix it: {remedy}."}}
        for rule, remedy in _RULES.items()
    ]
    results = list(_results(scan))
    notifications = []
    if (left_out := len(results) - MOST_RESULTS) > 0:
        text = f"Left out the {counted(left_out, 'mildest result')}. --format json has them all."
        notifications.append({"level": "warning", "message": {"text": text}})
    # GitHub drops every result of a run that did not succeed, so a gap in the scan is a result.
    invocation = {"executionSuccessful": True, "toolExecutionNotifications": notifications}
    run = {
        "tool": {"driver": {"name": "avxscan", "version": VERSION, "rules": rules}},
        "invocations": [invocation],
        "results": results[:MOST_RESULTS],
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]})


def _results(scan: Scan) -> Iterator[_Json]:
    """Worst first: what crashes, what was not scanned, the rest that fails, and then warnings."""
    levels = {scanned.path: scanned.compiled_for for scanned in scan.objects}
    groups = _grouped(scan, levels)
    seen: Counter[tuple[str, ...]] = Counter()

    def fingerprint(*identity: str) -> _Json:
        """It holds no address, folder or version, so that it lasts from build to build."""
        seen[identity] += 1
        digest = hashlib.sha256(json.dumps([identity, seen[identity]]).encode()).hexdigest()
        return {"partialFingerprints": {"avxscan/v1": digest[:32]}}

    def result(group: list[Finding]) -> _Json:
        first, function = group[0], group[0].function
        library, level = library_name(function.object), levels[function.object]
        count = len({finding.function for finding in group})
        if _is_compiled_in(first, level):
            whole = f"The whole of {os.path.basename(function.object)} was compiled for {level}"
            text = f"{whole} ({counted(count, 'function')}). {_text(group)}"
            return _result(first, "compiled-for-level", text) | fingerprint(library, level or "")
        text = f"One of {count:,} functions that are unknown for one cause. " * (count > 1)
        who = function.name if function.symbol else function.fingerprint
        identity = (library, archive_member(function) or "", who, first.rule, first.feature or "")
        return _result(first, first.rule, text + _text(group)) | fingerprint(*identity)

    crashes = sum(group[0].fails and group[0].reach == "unguarded" for group in groups)
    yield from map(result, groups[:crashes])
    for path, text in gaps(scan):
        yield {
            "ruleId": "not-scanned",
            "level": "error",
            "message": {"text": text},
            "locations": [{"physicalLocation": {"artifactLocation": {"uri": _uri(path)}}}],
        } | fingerprint("not-scanned", library_name(path))
    yield from map(result, groups[crashes:])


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
            together = finding.cause or finding.why
        else:
            together = (function, finding.rule, 0 if finding.feature else finding.address)
        groups[function.object, finding.reach, finding.fails, together].append(finding)
    for group in groups.values():
        # One with a path from an entry says the most.
        group.sort(key=lambda finding: "whole file" in (finding.why or ""))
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
    text = f"{name} needs {features} ({first.reach}). {first.why}"
    if len(steps := _steps(first)) > 1:
        text += f" Path: {' -> '.join(steps)}."
    if first.source and first.source.producer:
        text += f" Compiled by {first.source.producer}."
    return text


def _steps(finding: Finding) -> tuple[str, ...]:
    path, half = finding.path or (), _MOST_STEPS // 2
    return path if len(path) <= _MOST_STEPS else (*path[:half], "...", *path[-half:])


def _result(finding: Finding, rule: str, text: str) -> _Json:
    function, source = finding.function, finding.source
    place: _Json = {"artifactLocation": {"uri": _uri(source.path if source else function.object)}}
    if source and source.line:
        place["region"] = {"startLine": source.line}
    elif not source:
        place["address"] = {"absoluteAddress": finding.address}
    logical = [{"name": function.name, "kind": "function"}]
    return {
        "ruleId": rule,
        "level": "error" if finding.fails else "warning",
        "message": {"text": text[:_MOST_MESSAGE_CHARACTERS]},
        "locations": [{"physicalLocation": place, "logicalLocations": logical}],
        "properties": {
            "object": function.object,
            "address": hex(finding.address),
            "feature": finding.feature,
            "reach": finding.reach,
            "path": finding.path and _steps(finding),
        },
    }


def _uri(path: str) -> str:
    """Relative to the current folder if inside it, as tools match such paths to a repository's."""
    relative = os.path.relpath(path)
    if relative.startswith("../"):
        return "file://" + quote(os.fsencode(os.path.abspath(path)))
    return quote(os.fsencode(relative))
