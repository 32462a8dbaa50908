"""The scan as JSON. Keys may be added; those of schema 1 keep their meaning."""

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from avxscan.model import SCHEMA, Finding, Function, Scan

if TYPE_CHECKING:
    from avxscan.baseline import Change, Comparison

_OBJECT_KEYS = (
    *("path", "format", "build_id", "needed_by", "undecoded_bytes", "features"),
    *("needs", "compiled_for", "answer"),
)
FUNCTION_KEYS = (
    *("object", "member", "section", "name", "symbol", "address", "size", "fingerprint"),
    *("instructions", "ymm", "zmm", "heavy", "ratio", "license", "features", "aliases"),
    *("ifunc", "hint"),
)


def render_json(
    scan: Scan, functions: Sequence[Function], comparison: "Comparison | None"
) -> Iterator[str]:
    """Its lines, so that a large scan is never in memory as text."""
    document: dict[str, object] = {
        "schema": SCHEMA,
        "cpu": scan.cpu,
        "answer": scan.answer,
        "objects": (_fields(scanned, _OBJECT_KEYS) for scanned in scan.objects),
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
        comma = "," * (number < len(document))
        if not isinstance(value, Iterator):
            yield f'  "{key}": {json.dumps(value)}{comma}'
        elif (record := next(value, None)) is None:
            yield f'  "{key}": []{comma}'
        else:
            # One record a line: that suits grep and diff, and json's indenting encoder is slow.
            yield f'  "{key}": ['
            for following in value:
                yield f"    {json.dumps(record)},"
                record = following
            yield f"    {json.dumps(record)}\n  ]{comma}"
    yield "}"


def function_fields(function: Function) -> dict[str, object]:
    return _fields(function, FUNCTION_KEYS) | {"address": hex(function.address)}


def _finding(finding: Finding) -> dict[str, object]:
    return (
        _fields(finding, ("rule", "feature", "reach", "path", "why", "cause", "fails"))
        | _fields(finding.function, ("object", "member", "name", "fingerprint", "hint"))
        | {"address": hex(finding.address), "source": finding.source and finding.source._asdict()}
    )


def _fields(record: object, keys: Sequence[str]) -> dict[str, object]:
    return {key: getattr(record, key) for key in keys}


def _change(change: "Change") -> dict[str, object]:
    return {
        "change": change.kind,
        "object": change.function.object,
        "name": change.function.name,
        "old": change.old and function_fields(change.old),
        "new": change.new and function_fields(change.new),
    }
