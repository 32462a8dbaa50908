"""The differences from a baseline, as a table."""

from collections import Counter

from avxkit.console.terminal import Screen, printable
from avxscan.baseline.changes import Change, Comparison
from avxscan.reports.table import function_label, library_label, with_header

_COUNTS = ("ymm", "zmm", "heavy", "license")


def render_changes(comparison: Comparison, top: int | None, screen: Screen) -> list[str]:
    lines = [
        printable(f"{path} now uses CPU features that the baseline did not: {' '.join(names)}")
        for path, names in comparison.new_features.items()
    ]
    return [*lines, *[""][: len(lines)], *_wide_changes(comparison, top, screen)]


def _wide_changes(comparison: Comparison, top: int | None, screen: Screen) -> list[str]:
    changes, shown = comparison.changes, comparison.changes[:top]
    if not changes:
        limit = " that could be compared" if comparison.uncompared else ""
        if comparison.new_features:
            return [f"No wide code{limit} was added, changed or removed."]
        return [f"The wide code{limit} is the same as in the baseline."]
    rows = [
        (
            change.kind,
            *(_before_and_after(change, count) for count in _COUNTS),
            function_label(change.function),
            library_label(change.function),
            " ".join(f"+{name}" for name in change.new_features),
        )
        for change in shown
    ]
    features = "features" if any(change.new_features for change in shown) else ""
    totals = Counter(change.kind for change in changes)
    titles = ("change", *_COUNTS, "name", "library", features)
    table = with_header([titles, *rows], "<>>>>npn", screen, spare=(7, 3, 4, 6))
    return [*table, "", ", ".join(f"{count:,} {kind}" for kind, count in totals.items())]


def _before_and_after(change: Change, count: str) -> str:
    values = [getattr(function, count) for function in (change.old, change.new) if function]
    return "->".join(map(str, dict.fromkeys(values)))
