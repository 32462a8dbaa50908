"""One side of a comparison: its scan, the files that it covers, and the findings that it had."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable

from avxscan.model import Finding, Scan, library_name

# A baseline that was saved with no gate has no verdicts. Its findings count as unknown.
_DANGER = {"guarded": 0, "tested": 0, None: 1, "unknown": 1, "unguarded": 2}


class Side:
    def __init__(self, scan: Scan, *, deps: bool = True, is_saved: bool = False) -> None:
        self.scan, self._deps, self._is_saved = scan, deps, is_saved
        self.needed_by = {scanned.path: scanned.needed_by for scanned in scan.objects}
        self.features = {scanned.path: scanned.features for scanned in scan.objects}
        """What each file uses. Empty for a scan that release 0.1 saved."""
        self._libraries = set(map(library_name, self.needed_by))
        self._omitted = set(map(library_name, (*scan.missing, *scan.unscanned)))

    @property
    def was_gated(self) -> bool:
        """The gate has judged it, so that its findings are all there and have verdicts."""
        return any(o.needs for o in self.scan.objects) or any(f.reach for f in self.scan.findings)

    def lacks_the_libraries_of(self, other: "Side") -> bool:
        """Whether this looks like a scan that was saved with --no-deps."""
        if not self._is_saved or self._omitted or any(self.needed_by.values()):
            return False
        libraries = {library_name(path) for path, user in other.needed_by.items() if user}
        return bool(libraries) and libraries.isdisjoint(self._libraries)

    def unjudged(self, findings: Iterable[Finding]) -> list[str]:
        """The features of these findings that a saved scan has, but gave no verdict on."""
        had = {feature for features in self.features.values() for feature in features}
        judged = {old.feature for old in self.scan.findings if old.reach}
        wanted = {finding.feature for finding in findings if finding.fails}
        return sorted(had & (wanted - judged)) if self._is_saved else []

    def shared_with(self, other: "Side") -> list[str]:
        """The files that both sides have just scanned, in which no change can show."""
        files = () if other._is_saved else set(map(os.path.realpath, other.needed_by))
        return [path for path in self.needed_by if os.path.realpath(path) in files]

    def unseen_by(self, other: "Side", paths: Iterable[str]) -> list[str]:
        """Those of its files that `other` may have, but did not scan."""
        return [
            path
            for path in dict.fromkeys(paths)
            if library_name(path) not in other._libraries
            and (
                other._omitted & self._chain(path) or (self.needed_by.get(path) and not other._deps)
            )
        ]

    def _chain(self, path: str) -> set[str]:
        """A library, and those that bring it in."""
        paths = [path]
        while (user := self.needed_by.get(paths[-1])) and user not in paths:
            paths.append(user)
        return set(map(library_name, paths))

    def mark_known(self, new: Scan) -> Scan:
        """For --new-only: a finding that this side had passes, unless its verdict has got worse."""
        worst: defaultdict[Hashable, int] = defaultdict(int)
        for known in self.scan.findings:
            for library in (library_name(known.function.object), None):
                for key in _keys(known, library):
                    worst[key] = max(worst[key], _DANGER.get(known.reach, 0))

        def marked(finding: Finding) -> Finding:
            # A file may have been renamed, and then its findings are looked for in every old one.
            library = library_name(finding.function.object)
            keys = _keys(finding, library if library in self._libraries else None)
            before = next((worst[key] for key in keys if key in worst), -1)
            is_known = _DANGER[finding.reach] <= before
            return finding._replace(fails=False, is_known=True) if is_known else finding

        return new._replace(findings=tuple(map(marked, new.findings)))


def _keys(finding: Finding, library: str | None) -> list[Hashable]:
    """What may identify a finding, the surer first. The address in `sub_1a2b0` is no name."""
    function, subject = finding.function, finding.feature or finding.rule
    names = [] if function.name.startswith("sub_") else [function.name]
    return [(library, subject, who) for who in (*names, function.fingerprint)]
