"""One side of a comparison: what to scan for it, its functions, and which files it covers."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from avxkit.host.sysroot import Sysroot
from avxscan.model import Finding, Function, Scan, library_name
from avxscan.targets.inventory import ScanRequest
from avxscan.targets.listing import is_image


class OldFinding(NamedTuple):
    """As much of a finding as every saved scan holds."""

    object: str
    name: str
    fingerprint: str
    subject: str
    """The feature, or else the rule."""
    reach: str | None

    @staticmethod
    def of(finding: Finding) -> "OldFinding":
        function, subject = finding.function, finding.feature or finding.rule
        return OldFinding(
            function.object, function.name, function.fingerprint, subject, finding.reach
        )


class Side(NamedTuple):
    functions: Sequence[Function]
    needed_by: Mapping[str, str]
    """For each scanned file, the one that asked for it. Empty for a target."""
    omitted: Sequence[str]
    """The files that were missing or unreadable."""
    features: Mapping[str, Sequence[str]]
    """What each file uses. Scans that were saved by release 0.1 lack this."""
    findings: Sequence[OldFinding]
    has_levels: bool
    """It says what level some file needs."""
    deps: bool = True
    files: frozenset[str] = frozenset()
    """The real paths that were scanned just now. None are, for a saved scan."""

    @property
    def was_gated(self) -> bool:
        """The gate has judged it, so that its findings are all there and have verdicts."""
        return self.has_levels or any(finding.reach for finding in self.findings)

    def lacks_the_libraries_of(self, other: "Side") -> bool:
        """Whether this looks like a scan that was saved with --no-deps."""
        if self.files or self.omitted or any(self.needed_by.values()):
            return False
        libraries = {library_name(path) for path, user in other.needed_by.items() if user}
        return bool(libraries) and libraries.isdisjoint(map(library_name, self.needed_by))

    def unjudged(self, findings: Iterable[Finding]) -> list[str]:
        """The features of these findings that a saved scan has, but gave no verdict on."""
        had = {feature for features in self.features.values() for feature in features}
        judged = {old.subject for old in self.findings if old.reach}
        wanted = {finding.feature for finding in findings if finding.fails}
        return [] if self.files else sorted(had.intersection(wanted) - judged)

    def shared_with(self, other: "Side") -> list[str]:
        """The files on both sides, in which no change can show."""
        return [path for path in self.needed_by if os.path.realpath(path) in other.files]

    def unseen_by(self, other: "Side", paths: Iterable[str]) -> list[str]:
        """Those of its files that `other` may have, but did not scan."""
        scanned = set(map(library_name, other.needed_by))
        omitted = set(map(library_name, other.omitted))
        return [
            path
            for path in dict.fromkeys(paths)
            if library_name(path) not in scanned
            and (omitted & self._chain(path) or (self.needed_by.get(path) and not other.deps))
        ]

    def _chain(self, path: str) -> set[str]:
        """A library, and those that bring it in."""
        paths = []
        while path and path not in paths:
            paths.append(path)
            path = self.needed_by.get(path, "")
        return set(map(library_name, paths))


def side_of(scan: Scan, *, deps: bool) -> Side:
    return Side(
        scan.functions,
        {scanned.path: scanned.needed_by or "" for scanned in scan.objects},
        [*scan.missing, *scan.unscanned],
        {scanned.path: scanned.features for scanned in scan.objects},
        list(map(OldFinding.of, scan.findings)),
        any(scanned.needs for scanned in scan.objects),
        deps,
        frozenset(os.path.realpath(scanned.path) for scanned in scan.objects),
    )


def old_request(new: ScanRequest, baseline: str) -> ScanRequest:
    """An old image is its own root: the new one's libraries would hide what changed."""
    old, root = new._replace(targets=[baseline], pid=None), Sysroot(new.sysroot)
    if root.is_host or not _lies_outside(baseline, root):
        return old
    whole_image = all(_inner(target, root) == "/" for target in new.targets)
    if os.path.isdir(baseline) and (whole_image or is_image(baseline)):
        return old._replace(targets=[_inner(t, root) for t in new.targets], sysroot=baseline)
    folders = map(str, Path(os.path.abspath(baseline)).parents)
    return old._replace(sysroot=next(filter(is_image, folders), new.sysroot))


def _lies_outside(path: str, root: Sysroot) -> bool:
    inside = root.inner_path(path) or (os.path.isabs(path) and root.real_path(path))
    return os.path.exists(path) and not inside


def _inner(target: str, root: Sysroot) -> str:
    return root.inner_path(target) or target
