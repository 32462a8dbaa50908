"""--new-only: which findings the old build had already."""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable

from avxscan.baseline.side import OldFinding, Side, library_name
from avxscan.model import Finding, Scan


def mark_known(scan: Scan, old: Side) -> Scan:
    """A finding that the old build had fails no longer, unless it has become unguarded."""
    libraries = set(map(library_name, old.needed_by))
    was_unguarded: defaultdict[Hashable, bool] = defaultdict(bool)
    for known in old.findings:
        for library in (library_name(known.object), None):
            for key in _keys(known, library):
                was_unguarded[key] |= known.reach == "unguarded"

    def marked(finding: Finding) -> Finding:
        # A file may have been renamed, and then its findings are looked for in every old one.
        library = library_name(finding.function.object)
        keys = _keys(OldFinding.of(finding), library if library in libraries else None)
        found = next((was_unguarded[key] for key in keys if key in was_unguarded), None)
        is_known = found is not None and (found or finding.reach != "unguarded")
        return dataclasses.replace(finding, fails=False, is_known=True) if is_known else finding

    return dataclasses.replace(scan, findings=tuple(map(marked, scan.findings)))


def _keys(finding: OldFinding, library: str | None) -> list[Hashable]:
    """The surer sign first. The address in `sub_1a2b0` is no name."""
    names = [] if finding.name.startswith("sub_") else [finding.name]
    return [(library, finding.subject, who) for who in (*names, finding.fingerprint)]
