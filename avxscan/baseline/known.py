"""--new-only: which findings the old build had already."""

from collections import defaultdict
from collections.abc import Hashable

from avxscan.baseline.side import OldFinding, Side
from avxscan.model import Finding, Scan, library_name

# A baseline that was saved with no gate has no verdicts. Its findings count as unknown.
_DANGER = {"guarded": 0, "tested": 0, None: 1, "unknown": 1, "unguarded": 2}


def mark_known(scan: Scan, old: Side) -> Scan:
    """A finding that the old build had fails no longer, unless its verdict has got worse."""
    libraries = set(map(library_name, old.needed_by))
    worst: defaultdict[Hashable, int] = defaultdict(int)
    for known in old.findings:
        for library in (library_name(known.object), None):
            for key in _keys(known, library):
                worst[key] = max(worst[key], _DANGER.get(known.reach, 0))

    def marked(finding: Finding) -> Finding:
        # A file may have been renamed, and then its findings are looked for in every old one.
        library = library_name(finding.function.object)
        keys = _keys(OldFinding.of(finding), library if library in libraries else None)
        before = next((worst[key] for key in keys if key in worst), -1)
        is_known = _DANGER[finding.reach] <= before
        return finding._replace(fails=False, is_known=True) if is_known else finding

    return scan._replace(findings=tuple(map(marked, scan.findings)))


def _keys(finding: OldFinding, library: str | None) -> list[Hashable]:
    """The surer sign first. The address in `sub_1a2b0` is no name."""
    names = [] if finding.name.startswith("sub_") else [finding.name]
    return [(library, finding.subject, who) for who in (*names, finding.fingerprint)]
