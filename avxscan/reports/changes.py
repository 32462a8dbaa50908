"""The differences from a baseline as a table, and the notes on what it could not show."""

import os
from collections import Counter
from collections.abc import Iterator

from avxkit.console.terminal import Screen, printable
from avxscan.baseline import Change, Comparison, Side
from avxscan.model import Scan, library_name
from avxscan.reports.notes import file_names
from avxscan.reports.table import COUNTS, function_label, library_label, with_header


def render_changes(comparison: Comparison, top: int | None, screen: Screen) -> Iterator[str]:
    for path, names in comparison.new_features.items():
        features = " ".join(names)
        yield printable(f"{path} now uses CPU features that the baseline did not: {features}")
    if comparison.new_features:
        yield ""
    limit = " that could be compared" if comparison.uncompared else ""
    if rows := list(map(_row, comparison.changes[:top])):
        titles = ("change", *COUNTS, "name", "library", "features" * any(row[-1] for row in rows))
        yield from with_header([titles, *rows], "<>>>>npn", screen, spare=(7, 3, 4, 6))
        totals = Counter(change.kind for change in comparison.changes)
        yield "\n" + ", ".join(f"{count:,} {kind}" for kind, count in totals.items())
    elif comparison.new_features:
        yield f"No wide code{limit} was added, changed or removed."
    else:
        yield f"The wide code{limit} is the same as in the baseline."


def _row(change: Change) -> tuple[str, ...]:
    function, versions = change.function, list(filter(None, (change.old, change.new)))
    counts = ("->".join(dict.fromkeys(str(getattr(f, key)) for f in versions)) for key in COUNTS)
    added = " ".join(f"+{name}" for name in function.features if name not in versions[0].features)
    return change.kind, *counts, function_label(function), library_label(function), added


def comparison_notes(comparison: Comparison) -> Iterator[str]:
    old, new = comparison.old, comparison.new
    if comparison.uncompared:
        yield f"Not compared, as only one side scanned them: {file_names(comparison.uncompared)}"
    old_files = () if old.is_saved else set(map(os.path.realpath, old.needed_by))
    if shared := [path for path in new.needed_by if os.path.realpath(path) in old_files]:
        yield (
            f"Both builds load the very same {file_names(shared)}, so no change can show there. "
            "To compare libraries too, give --baseline a --format json scan of the old system."
        )
    if not old.features:
        yield "The baseline does not list its CPU features, so new ones do not show. Save it again."
    libraries = {library_name(path) for path, user in new.needed_by.items() if user}
    has_libraries = old.omitted or any(old.needed_by.values()) or libraries & old.libraries
    if old.is_saved and libraries and not has_libraries:
        yield "The baseline holds no libraries. If it was saved with --no-deps, give that here too."


def new_only_notes(old: Side, new: Scan) -> Iterator[str]:
    """For a saved scan that another gate made, or none."""
    judged = {finding.feature for finding in old.scan.findings if finding.reach}
    failing = {finding.feature for finding in new.findings if finding.fails}
    unjudged = {name for names in old.features.values() for name in names} & failing - judged
    if not (judged or any(scanned.needs for scanned in old.scan.objects)):
        yield "The baseline was saved without this check, so its findings may count as new."
    elif names := ", ".join(sorted(unjudged)):
        yield f"The baseline was not checked for {names}, so old uses count as new."
