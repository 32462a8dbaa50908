"""The scan as JSON. Keys may be added; those of schema 1 keep their meaning."""

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from avxscan.model import SCHEMA, Finding, Function, Object, Scan

if TYPE_CHECKING:
    from avxscan.baseline.changes import Change, Comparison


def render_json(
    scan: Scan, functions: Sequence[Function], comparison: "Comparison | None"
) -> Iterator[str]:
    """Its lines, so that a large scan is never in memory as text."""
    document: dict[str, object] = {
        "schema": SCHEMA,
        "cpu": scan.cpu,
        "answer": scan.answer,
        "objects": map(_object, scan.objects),
        "functions": map(function_fields, functions),
        "missing": iter(scan.missing),
        "findings": map(_finding, scan.findings),
        "unscanned": ({"path": path, "cause": cause} for path, cause in scan.unscanned.items()),
        "passed_over": sum(scan.passed_over.values()),
    }
    if comparison is not None:
        document["changes"] = map(_change, comparison.changes)
        added = comparison.new_features.items()
        document["new_features"] = ({"object": path, "features": names} for path, names in added)
    yield "{"
    for number, (key, value) in enumerate(document.items(), 1):
        yield from _member(key, value, "," * (number < len(document)))
    yield "}"


def _member(key: str, value: object, comma: str) -> Iterator[str]:
    """One record a line: that suits grep and diff, and json's indenting encoder is slow."""
    if not isinstance(value, Iterator):
        yield f'  "{key}": {json.dumps(value)}{comma}'
    elif (record := next(value, None)) is None:
        yield f'  "{key}": []{comma}'
    else:
        yield f'  "{key}": ['
        for following in value:
            yield f"    {json.dumps(record)},"
            record = following
        yield from (f"    {json.dumps(record)}", f"  ]{comma}")


def _object(scanned: Object) -> dict[str, object]:
    return {
        "path": scanned.path,
        "format": scanned.format,
        "build_id": scanned.build_id,
        "needed_by": scanned.needed_by,
        "undecoded_bytes": scanned.undecoded_bytes,
        "features": scanned.features,
        "needs": scanned.needs,
        "compiled_for": scanned.compiled_for,
        "answer": scanned.answer,
    }


def function_fields(function: Function) -> dict[str, object]:
    return {
        "object": function.object,
        "member": function.member,
        "section": function.section,
        "name": function.name,
        "symbol": function.symbol,
        "address": hex(function.address),
        "size": function.size,
        "fingerprint": function.fingerprint,
        "instructions": function.instructions,
        "ymm": function.ymm,
        "zmm": function.zmm,
        "heavy": function.heavy,
        "ratio": function.ratio,
        "license": function.license,
        "features": function.features,
        "aliases": function.aliases,
        "ifunc": function.ifunc,
        "hint": function.hint,
    }


def _finding(finding: Finding) -> dict[str, object]:
    return {
        "rule": finding.rule,
        "object": finding.function.object,
        "member": finding.function.member,
        "name": finding.function.name,
        "address": hex(finding.address),
        "feature": finding.feature,
        "fingerprint": finding.function.fingerprint,
        "hint": finding.function.hint,
        "reach": finding.reach,
        "path": finding.path,
        "why": finding.why,
        "cause": finding.cause,
        "source": finding.source and finding.source._asdict(),
        "fails": finding.fails,
    }


def _change(change: "Change") -> dict[str, object]:
    return {
        "change": change.kind,
        "object": change.function.object,
        "name": change.function.name,
        "old": change.old and function_fields(change.old),
        "new": change.new and function_fields(change.new),
    }
