"""--baseline: where the old side comes from, and how the new one differs from it."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from avxkit.host.sysroot import Sysroot
from avxscan import model
from avxscan.model import Finding, Function, Object, Scan, grouped, library_name, loading_chain
from avxscan.saved_json import reading_json
from avxscan.targets.inventory import ScanRequest
from avxscan.targets.listing import is_image

_KINDS = ("added", "widened", "changed", "narrowed", "removed")
# A baseline that was saved with no gate has no verdicts. Its findings count as unknown.
_DANGER = {"guarded": 0, "tested": 0, None: 1, "unknown": 1, "unguarded": 2}
# From the surest sign that two functions are one to the weakest. A None never matches, so the
# made-up name of a function with no symbol does not count.
_KEYS: tuple[Callable[[Function], tuple[Hashable, ...]], ...] = (
    lambda f: (library_name(f.object), f.symbol and f.name, f.fingerprint),
    lambda f: (library_name(f.object), f.symbol and f.name, f.member or ""),
    lambda f: (f.symbol and f.name, f.fingerprint),
    lambda f: (f.symbol and f.name,),
    lambda f: (library_name(f.object), f.fingerprint),
    lambda f: (f.fingerprint,),
)


class Side:
    """The old or the new scan, and the files that it covers."""

    def __init__(self, scan: Scan, *, deps: bool = True, is_saved: bool = False) -> None:
        self.scan, self.deps, self.is_saved = scan, deps, is_saved
        self.needed_by = {scanned.path: scanned.needed_by for scanned in scan.objects}
        self.features = {scanned.path: scanned.features for scanned in scan.objects}
        """What each file uses. Empty for a scan that release 0.1 saved."""
        self.libraries = set(map(library_name, self.needed_by))
        self.omitted = set(map(library_name, (*scan.missing, *scan.unscanned)))

    def unseen_by(self, other: "Side") -> set[str]:
        """Those of its files that `other` may have, but did not scan."""
        return {
            path
            for path, user in self.needed_by.items()
            if library_name(path) not in other.libraries
            if (user and not other.deps)
            or other.omitted.intersection(map(library_name, loading_chain(path, self.needed_by)))
        }


def old_side(new: ScanRequest, baseline: str, scan: Callable[[ScanRequest], Scan]) -> Side:
    """From what `--format json` wrote, which may come through a pipe, or else from a `scan`."""
    is_saved = os.path.exists(baseline) and not os.path.isdir(baseline)
    if os.path.isfile(baseline) and not baseline.lower().endswith((".json", ".csv")):
        with open(baseline, encoding="utf-8-sig", errors="replace") as stream:
            is_saved = stream.read(256).lstrip().startswith("{")
    if not is_saved:
        return Side(scan(_old_request(new, baseline)), deps=new.deps)
    remedy = "Give --baseline the old binary, or the output of avxscan --format json."
    with reading_json(baseline, "a saved scan", model.SCHEMA, remedy) as document:
        side = Side(_saved_scan(document), is_saved=True)
        if not all("features" in entry for entry in document.get("objects", ())):
            side.features.clear()
        return side


def _old_request(new: ScanRequest, baseline: str) -> ScanRequest:
    """An old image is its own root: the new one's libraries would hide what changed."""
    old, root = new._replace(targets=[baseline], pid=None, hinted=0), Sysroot(new.sysroot)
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
    functions, findings, objects = [], [], []
    for entry in document.get("findings", ()):
        function = Function(**_checked(entry, Function, "object name fingerprint"))
        fields = _checked({"reach": None} | entry, Finding, "rule feature reach")
        findings.append(Finding(function=function, address=0, **fields))
    judged = {(old.function.object, old.function.fingerprint, old.feature) for old in findings}
    for entry in document["functions"]:
        fields = _checked(entry, Function, "object name fingerprint member section symbol")
        fields |= _checked(entry, Function, "size instructions ymm zmm heavy license")
        features = tuple(sorted(name.strip().lower() for name in _names(entry["features"])))
        function = Function(**fields, address=int(entry["address"], 16), features=features)
        functions.append(function)
        # A scan that was saved with no gate still shows what its wide functions use.
        for used in (*features, *(width for width in ("ymm", "zmm") if entry[width])):
            if (function.object, function.fingerprint, used) not in judged:
                findings.append(Finding("", function, 0, used))
    for entry in document.get("objects", ()):
        fields = _checked({"needs": None} | entry, Object, "path needed_by needs")
        objects.append(Object(**fields, features=_names(entry.get("features", []))))
    omitted = [*document.get("missing", ()), *(e["path"] for e in document.get("unscanned", ()))]
    missing = dict.fromkeys(_names(omitted), "")
    return Scan(tuple(objects), tuple(functions), tuple(findings), (), missing, {}, {})


def _checked(entry: dict[str, Any], record: type, keys: str) -> dict[str, Any]:
    """These keys of an entry, if each value has the type of the record's field."""
    for key in keys.split():
        if not isinstance(entry[key], record.__annotations__[key]):
            raise TypeError(f"an entry's {key!r} is {entry[key]!r}")
    return {key: entry[key] for key in keys.split()}


def _names(value: Any) -> tuple[str, ...]:
    if not (isinstance(value, list) and all(isinstance(name, str) for name in value)):
        raise TypeError("the name of a file or a feature is not text")
    return tuple(value)


class Change(NamedTuple):
    kind: str
    function: Function
    """The newer of the two below."""
    old: Function | None
    new: Function | None


class Comparison(NamedTuple):
    old: Side
    new: Side
    changes: list[Change]
    uncompared: list[str]
    """The paths of files with wide code that one side left out, or could not scan."""
    new_features: dict[str, list[str]]
    """By file, the CPU features that it uses and its old version did not."""


def compare(old: Side, new: Side) -> Comparison:
    unseen = {old: old.unseen_by(new), new: new.unseen_by(old)}
    paths = (f.object for side in unseen for f in side.scan.functions if f.object in unseen[side])
    uncompared = dict.fromkeys(paths)
    before, after = ([f for f in s.scan.functions if f.object not in uncompared] for s in unseen)
    added = _new_features(old, new, unseen[new]) if old.features else {}
    return Comparison(old, new, _changes(before, after), list(uncompared), added)


def _new_features(old: Side, new: Side, unseen: set[str]) -> dict[str, list[str]]:
    """A file with no old version is held against the old targets, unless it is `unseen`."""
    versions = grouped(old.scan.objects, lambda scanned: library_name(scanned.path))
    targets = [scanned for scanned in old.scan.objects if not scanned.needed_by]
    in_targets, added = tuple({name for scanned in targets for name in scanned.features}), {}
    for path, names in new.features.items():
        had = [scanned.features for scanned in versions[library_name(path)]] or [in_targets]
        if path not in unseen and (more := set(names).difference(*had)):
            added[path] = sorted(more)
    return added


def _changes(old: Sequence[Function], new: Sequence[Function]) -> list[Change]:
    """The functions whose wide code differs."""
    changes = []
    for key in _KEYS:
        waiting = {its_key: deque(alike) for its_key, alike in grouped(old, key).items()}
        unpaired = []
        for function in new:
            if None in (its_key := key(function)) or not waiting.get(its_key):
                unpaired.append(function)
            elif kind := _difference(before := waiting[its_key].popleft(), function):
                changes.append(Change(kind, function, before, function))
        old, new = [function for queue in waiting.values() for function in queue], unpaired
    changes += [Change("added", function, None, function) for function in new]
    changes += [Change("removed", function, function, None) for function in old]
    return sorted(changes, key=lambda c: (_KINDS.index(c.kind), -c.function.ratio))


def _difference(old: Function, new: Function) -> str | None:
    before, after = ((bool(f.zmm), bool(f.ymm) and not f.zmm, f.license) for f in (old, new))
    if before != after:
        return "widened" if after > before else "narrowed"
    before_use, after_use = ((f.ymm, f.zmm, f.heavy, f.features) for f in (old, new))
    return "changed" if before_use != after_use else None


def mark_known(scan: Scan, old: Side) -> Scan:
    """For --new-only: a finding that the old side had passes, unless its verdict has got worse."""
    worst: defaultdict[Hashable, int] = defaultdict(int)
    for known in old.scan.findings:
        for key in _identities(known, library_name(known.function.object), None):
            worst[key] = max(worst[key], _DANGER.get(known.reach, 0))

    def marked(finding: Finding) -> Finding:
        # A file may have been renamed, and then its findings are looked for in every old one.
        library = library_name(finding.function.object)
        keys = _identities(finding, library if library in old.libraries else None)
        is_known = _DANGER[finding.reach] <= next((worst[key] for key in keys if key in worst), -1)
        return finding._replace(fails=False, is_known=True) if is_known else finding

    return scan._replace(findings=tuple(map(marked, scan.findings)))


def _identities(finding: Finding, *libraries: str | None) -> Iterable[Hashable]:
    """What may identify a finding, the surer first. The address in `sub_1a2b0` is no name."""
    function, subject = finding.function, finding.feature or finding.rule
    names = [] if function.name.startswith("sub_") else [function.name]
    return ((each, subject, who) for each in libraries for who in (*names, function.fingerprint))
