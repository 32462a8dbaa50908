"""The findings as SARIF 2.1.0, which code review tools show beside the source."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from urllib.parse import quote

from avxkit import VERSION
from avxkit.binary.features import is_compiled_in
from avxkit.console.units import counted
from avxscan.baseline.side import library_name
from avxscan.model import Finding, Scan
from avxscan.reports.findings import REMEDIES
from avxscan.reports.notes import gap_notes
from avxscan.reports.table import archive_member

_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
_RULES = {
    "forbidden-feature": "run this code only after a CPU check, or compile it for an older CPU",
    "compiled-for-level": "build the file with a lower -march",
    **REMEDIES,
}
_Json = dict[str, object]


def render_sarif(scan: Scan) -> str:
    rules = [
        {"id": rule, "shortDescription": {"text": f"To fix it: {remedy}."}}
        for rule, remedy in _RULES.items()
    ]
    notifications = [{"level": "warning", "message": {"text": note}} for note in gap_notes(scan)]
    invocation = {
        "executionSuccessful": not (scan.missing or scan.unscanned or scan.undecoded),
        "toolExecutionNotifications": notifications,
    }
    run = {
        "tool": {"driver": {"name": "avxscan", "version": VERSION, "rules": rules}},
        "invocations": [invocation],
        "results": list(_results(scan)),
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]})


def _results(scan: Scan) -> Iterator[_Json]:
    levels = {scanned.path: scanned.compiled_for for scanned in scan.objects}
    whole: dict[str, list[Finding]] = {}
    seen: Counter[tuple[str, ...]] = Counter()

    def fingerprint(*identity: str) -> _Json:
        """It holds no address, folder or version, so that it lasts from build to build."""
        seen[identity] += 1
        digest = hashlib.sha256(json.dumps([identity, seen[identity]]).encode()).hexdigest()
        return {"partialFingerprints": {"avxscan/v1": digest[:32]}}

    for finding in scan.findings:
        function = finding.function
        if finding.reach == "unguarded" and is_compiled_in(
            finding.feature, levels[function.object]
        ):
            whole.setdefault(function.object, []).append(finding)
            continue
        who = function.name if function.symbol else function.fingerprint
        where = (library_name(function.object), archive_member(function) or "")
        yield _result(finding) | fingerprint(*where, who, finding.rule, finding.feature or "")
    for path, findings in whole.items():
        example = min(findings, key=lambda f: (not f.fails, "whole file" in (f.why or "")))
        count = counted(len({finding.function for finding in findings}), "function")
        text = f"The whole of {os.path.basename(path)} was compiled for {levels[path]} ({count})."
        once: _Json = {
            "ruleId": "compiled-for-level",
            "message": {"text": f"{text} {_text(example)}"},
        }
        yield _result(example) | once | fingerprint(library_name(path), levels[path] or "")


def _text(finding: Finding) -> str:
    name = f"{finding.function.name} in {os.path.basename(finding.function.object)}"
    if finding.feature is None:
        return f"In {name}, {REMEDIES[finding.rule]}."
    text = f"{name} needs {finding.feature} ({finding.reach}). {finding.why}"
    if len(finding.path or ()) > 1:
        text += f" Path: {' -> '.join(finding.path or ())}."
    if finding.source and finding.source.producer:
        text += f" Compiled by {finding.source.producer}."
    return text


def _result(finding: Finding) -> _Json:
    function, source = finding.function, finding.source
    place: _Json = {"artifactLocation": {"uri": _uri(source.path if source else function.object)}}
    if source and source.line:
        place["region"] = {"startLine": source.line}
    elif not source:
        place["address"] = {"absoluteAddress": finding.address}
    logical = [{"name": function.name, "kind": "function"}]
    return {
        "ruleId": finding.rule,
        "level": "error" if finding.fails else "note" if finding.reach == "guarded" else "warning",
        "message": {"text": _text(finding)},
        "locations": [{"physicalLocation": place, "logicalLocations": logical}],
        "properties": {
            "object": function.object,
            "address": hex(finding.address),
            "feature": finding.feature,
            "reach": finding.reach,
            "path": finding.path,
        },
    }


def _uri(path: str) -> str:
    """Relative to the current folder if inside it, as tools match such paths to a repository's."""
    relative = os.path.relpath(path)
    if relative.startswith("../"):
        return "file://" + quote(os.fsencode(os.path.abspath(path)))
    return quote(os.fsencode(relative))
