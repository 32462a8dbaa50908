"""Reads a scan that `--format json` wrote."""

import os
from typing import Any

from avxscan.baseline.side import OldFinding, Side
from avxscan.model import SCHEMA, Function
from avxscan.saved_json import reading_json


def is_saved_scan(path: str) -> bool:
    """Whether a baseline is to be read as JSON. That may come through a pipe."""
    if not os.path.isfile(path):
        return os.path.exists(path) and not os.path.isdir(path)
    with open(path, encoding="utf-8-sig", errors="replace") as stream:
        return path.lower().endswith((".json", ".csv")) or stream.read(256).lstrip().startswith("{")


def read_saved_scan(path: str) -> Side:
    """The output of `--format json`."""
    remedy = "Give --baseline the old binary, or the output of avxscan --format json."
    with reading_json(path, "a saved scan", SCHEMA, remedy) as document:
        functions, objects = (
            list(map(_function, document["functions"])),
            document.get("objects", ()),
        )
        findings = list(map(_finding, document.get("findings", ())))
        side = Side(
            functions,
            {entry["path"]: str(entry["needed_by"] or "") for entry in objects},
            [*document.get("missing", ()), *(e["path"] for e in document.get("unscanned", ()))],
            {e["path"]: list(map(str, e["features"])) for e in objects if "features" in e},
            findings + _implied_findings(functions, findings),
            any(entry.get("needs") for entry in objects),
        )
        if not all(isinstance(name, str) for name in (*side.needed_by, *side.omitted)):
            raise TypeError("a file's name is not text")
        return side


def _finding(entry: dict[str, Any]) -> OldFinding:
    names = (str(entry[key]) for key in ("object", "name", "fingerprint"))
    path, name, fingerprint = names
    subject = str(entry["feature"] or entry["rule"])
    return OldFinding(path, name, fingerprint, subject, entry.get("reach") and str(entry["reach"]))


def _implied_findings(functions: list[Function], saved: list[OldFinding]) -> list[OldFinding]:
    """A scan that was saved with no gate still shows what its wide functions use."""
    judged = {(old.object, old.fingerprint, old.subject) for old in saved}
    return [
        OldFinding(function.object, function.name, function.fingerprint, subject, None)
        for function in functions
        for subject in (*function.features, *["ymm"][: function.ymm], *["zmm"][: function.zmm])
        if (function.object, function.fingerprint, subject) not in judged
    ]


def _function(entry: dict[str, Any]) -> Function:
    def field(key: str, *types: type) -> Any:
        if not isinstance(entry[key], types):
            raise TypeError(f"a function's {key!r} is {entry[key]!r}")
        return entry[key]

    return Function(
        **{key: field(key, str) for key in ("object", "name", "fingerprint")},
        **{key: field(key, str, type(None)) for key in ("member", "section", "symbol")},
        **{key: field(key, int) for key in ("size", "instructions", "ymm", "zmm", "heavy")},
        license=field("license", int),
        address=int(field("address", str), 16),
        features=tuple(sorted(str(name).strip().lower() for name in field("features", list))),
        aliases=(),
        ifunc=None,
    )
