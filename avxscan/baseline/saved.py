"""Reads a scan that `--format json` wrote."""

import json
import os
import tempfile
from typing import Any

from avxkit.console.errors import AvxkitError
from avxscan.baseline.side import OldFinding, Side
from avxscan.model import SCHEMA, Function

MAX_JSON_BYTES = 256 << 20


def is_saved_scan(path: str) -> bool:
    """Whether a baseline is to be read as JSON. That may come through a pipe."""
    if not os.path.isfile(path):
        return os.path.exists(path) and not os.path.isdir(path)
    with open(path, encoding="utf-8-sig", errors="replace") as stream:
        return path.lower().endswith((".json", ".csv")) or stream.read(256).lstrip().startswith("{")


def read_saved_scan(path: str) -> Side:
    """The output of `--format json`."""
    remedy = "Give --baseline the old binary, or the output of avxscan --format json."
    try:
        document = json.loads(_read(path, remedy))
        if not isinstance(document["schema"], int):
            raise TypeError(f"its schema is {document['schema']!r}, not a number")
        if document["schema"] != SCHEMA:
            raise AvxkitError(
                f"{path} has schema {document['schema']!r}, and this avxscan reads {SCHEMA}. "
                "Upgrade avxkit, or scan the old binary again."
            )
        functions, objects = (
            list(map(_function, document["functions"])),
            document.get("objects", ()),
        )
        side = Side(
            functions,
            {entry["path"]: str(entry["needed_by"] or "") for entry in objects},
            [*document.get("missing", ()), *(e["path"] for e in document.get("unscanned", ()))],
            {e["path"]: list(map(str, e["features"])) for e in objects if "features" in e},
            [*map(_finding, document.get("findings", ())), *_implied_findings(functions)],
            any("needs" in entry and entry["needs"] for entry in objects),
        )
        if not all(isinstance(name, str) for name in (*side.needed_by, *side.omitted)):
            raise TypeError("a file's name is not text")
        return side
    except KeyError as error:
        raise AvxkitError(f"{path} is not a saved scan: it lacks {error}. {remedy}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise AvxkitError(f"{path} is not a saved scan: {error}. {remedy}") from None
    except MemoryError:
        raise AvxkitError(f"{path} does not fit in memory. {remedy}") from None


def _read(path: str, remedy: str) -> bytes:
    """A pipe goes through a nameless file, so that its size is known before it takes memory."""
    too_large = AvxkitError(f"{path} is over the {MAX_JSON_BYTES >> 20} MiB limit. {remedy}")
    if os.path.getsize(path) > MAX_JSON_BYTES:
        raise too_large
    with open(path, "rb") as stream:
        if os.path.isfile(path):
            return stream.read()
        with tempfile.TemporaryFile() as copy:
            while chunk := stream.read(1 << 20):
                if copy.tell() + len(chunk) > MAX_JSON_BYTES:
                    raise too_large
                copy.write(chunk)
            copy.seek(0)
            return copy.read()


def _finding(entry: dict[str, Any]) -> OldFinding:
    names = (str(entry[key]) for key in ("object", "name", "fingerprint"))
    path, name, fingerprint = names
    subject = str(entry["feature"] or entry["rule"])
    return OldFinding(path, name, fingerprint, subject, entry.get("reach"))


def _implied_findings(functions: list[Function]) -> list[OldFinding]:
    """A scan that was saved with no gate still shows what its wide functions use."""
    return [
        OldFinding(function.object, function.name, function.fingerprint, subject, None)
        for function in functions
        for subject in (*function.features, *["ymm"][: function.ymm], *["zmm"][: function.zmm])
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
