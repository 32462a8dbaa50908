"""The scan as JSON or CSV. Keys may be added; those of schema 1 keep their meaning."""

import io
import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from avxkit.console.terminal import printable
from avxscan.model import SCHEMA, Finding, Function, Scan
from avxscan.reports.table import COUNTS

if TYPE_CHECKING:
    from avxscan.baseline import Change, Comparison

_OBJECT_KEYS = (
    *("path", "format", "build_id", "needed_by", "undecoded_bytes", "features"),
    *("needs", "compiled_for", "answer"),
)
_FUNCTION_KEYS = (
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
        "functions": map(_function_fields, functions),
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


def _function_fields(function: Function) -> dict[str, object]:
    return _fields(function, _FUNCTION_KEYS) | {"address": hex(function.address)}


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
        "old": change.old and _function_fields(change.old),
        "new": change.new and _function_fields(change.new),
    }


def render_csv(ranked: Sequence[Function], comparison: "Comparison | None", top: int | None) -> str:
    """Functions, or changes to them, with the columns that JSON has as keys."""
    import csv

    columns = [key for key in _FUNCTION_KEYS if key != "aliases"]
    rows = (_function_fields(function) for function in ranked[:top])
    if comparison:
        # `hint` is the newest column. It goes last, so that the others keep their places.
        columns = ["change", *columns[:-1], *(f"old_{key}" for key in COUNTS), "hint"]
        rows = (
            {"change": change.kind, **_function_fields(change.function)}
            | {key: getattr(change.new, key, 0) for key in COUNTS}
            | {f"old_{key}": getattr(change.old, key, 0) for key in COUNTS}
            for change in comparison.changes[:top]
        )
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_cell(row[column]) for column in columns] for row in rows)
    return text.getvalue().removesuffix("\n")


def _cell(value: object) -> object:
    if isinstance(value, str):
        text = printable(value)
        # A spreadsheet would run such a name as a formula.
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return " ".join(value) if isinstance(value, tuple) else value
