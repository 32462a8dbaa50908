"""Where the old side comes from: a scan that `--format json` wrote, or one that is made now."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from avxkit.host.sysroot import Sysroot
from avxscan.baseline.side import Side
from avxscan.model import SCHEMA, Finding, Function, Object, Scan
from avxscan.saved_json import reading_json
from avxscan.targets.inventory import ScanRequest
from avxscan.targets.listing import is_image

_COUNTS = ("size", "instructions", "ymm", "zmm", "heavy", "license")


def old_side(new: ScanRequest, baseline: str, scan: Callable[[ScanRequest], Scan]) -> Side:
    if not _is_saved_scan(baseline):
        return Side(scan(_old_request(new, baseline)), deps=new.deps)
    remedy = "Give --baseline the old binary, or the output of avxscan --format json."
    with reading_json(baseline, "a saved scan", SCHEMA, remedy) as document:
        side = Side(_saved_scan(document), is_saved=True)
        if not all("features" in entry for entry in document.get("objects", ())):
            side.features.clear()
        return side


def _is_saved_scan(path: str) -> bool:
    """Whether a baseline is to be read as JSON. That may come through a pipe."""
    if not os.path.isfile(path):
        return os.path.exists(path) and not os.path.isdir(path)
    with open(path, encoding="utf-8-sig", errors="replace") as stream:
        return path.lower().endswith((".json", ".csv")) or stream.read(256).lstrip().startswith("{")


def _old_request(new: ScanRequest, baseline: str) -> ScanRequest:
    """An old image is its own root: the new one's libraries would hide what changed."""
    old, root = new._replace(targets=[baseline], pid=None), Sysroot(new.sysroot)
    is_inside = root.inner_path(baseline) or (os.path.isabs(baseline) and root.real_path(baseline))
    if is_inside or not os.path.exists(baseline):
        return old
    targets = [root.inner_path(target) or target for target in new.targets]
    if os.path.isdir(baseline) and (set(targets) == {"/"} or is_image(baseline)):
        return old._replace(targets=targets, sysroot=baseline)
    folders = map(str, Path(os.path.abspath(baseline)).parents)
    return old._replace(sysroot=next(filter(is_image, folders), new.sysroot))


def _saved_scan(document: Any) -> Scan:
    """As much of it as a comparison needs, which every release has written."""
    functions = tuple(map(_function, document["functions"]))
    findings = [
        Finding(
            function=Function(**_checked(entry, Function, "object", "name", "fingerprint")),
            address=0,
            **_checked({"reach": None} | entry, Finding, "rule", "feature", "reach"),
        )
        for entry in document.get("findings", ())
    ]
    # A scan that was saved with no gate still shows what its wide functions use.
    judged = {(old.function.object, old.function.fingerprint, old.feature) for old in findings}
    findings += (
        Finding("", function, 0, used)
        for function in functions
        for used in (*function.features, *["ymm"][: function.ymm], *["zmm"][: function.zmm])
        if (function.object, function.fingerprint, used) not in judged
    )
    objects = tuple(
        Object(**_checked({"needs": None} | entry, Object, "path", "needed_by", "needs"))._replace(
            features=_names(entry.get("features", []))
        )
        for entry in document.get("objects", ())
    )
    omitted = [*document.get("missing", ()), *(e["path"] for e in document.get("unscanned", ()))]
    return Scan(objects, functions, tuple(findings), (), dict.fromkeys(_names(omitted), ""), {}, {})


def _function(entry: dict[str, Any]) -> Function:
    names = ("object", "name", "fingerprint", "member", "section", "symbol")
    features = sorted(name.strip().lower() for name in _names(entry["features"]))
    fields = _checked(entry, Function, *names, *_COUNTS)
    return Function(**fields, address=int(entry["address"], 16), features=tuple(features))


def _checked(entry: dict[str, Any], record: type, *keys: str) -> dict[str, Any]:
    """These keys of an entry, if each value has the type of the record's field."""
    for key in keys:
        if not isinstance(entry[key], record.__annotations__[key]):
            raise TypeError(f"an entry's {key!r} is {entry[key]!r}")
    return {key: entry[key] for key in keys}


def _names(value: Any) -> tuple[str, ...]:
    if not (isinstance(value, list) and all(isinstance(name, str) for name in value)):
        raise TypeError("the name of a file or a feature is not text")
    return tuple(value)
