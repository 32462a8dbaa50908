"""What goes to stderr: the gaps in a scan, and the verdict of a check."""

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from avxkit.console.units import counted
from avxscan.model import Scan

if TYPE_CHECKING:
    from avxscan.baseline.changes import Comparison
    from avxscan.baseline.side import Side
    from avxscan.gate.policy import Verdict

_MOST_EXAMPLES = 3


def gap_notes(scan: Scan) -> Iterator[str]:
    if scan.passed_over:
        yield f"Passed over {counted(sum(scan.passed_over.values()), 'file')} of other kinds."
    yield from (f"warning: {text}" for _, text in gaps(scan))


def gaps(scan: Scan) -> Iterator[tuple[str, str]]:
    """All that was not scanned: the file that it concerns, and what to tell the user."""
    for name, needed_by in scan.missing.items():
        remedy = "Install it, or set LD_LIBRARY_PATH or --sysroot."
        yield (
            needed_by,
            f"{name}, needed by {needed_by}, was not found and so not scanned. {remedy}",
        )
    for path, cause in scan.unscanned.items():
        yield path, f"not scanned: {path}: {cause}"
    undecoded = defaultdict(list)
    for function in scan.undecoded:
        undecoded[function.object].append(function.name)
    for scanned in scan.objects:
        if names := undecoded.get(scanned.path):
            text = (
                f"{scanned.path} has {counted(scanned.undecoded_bytes, 'byte')} that "
                f"could not be decoded, in {_examples(names)}. They may be data, or newer "
                "instructions that the counts miss; see them with --disasm."
            )
            yield scanned.path, text


def comparison_notes(old: "Side", new: "Side", comparison: "Comparison") -> Iterator[str]:
    if comparison.uncompared:
        yield f"Not compared, as only one side scanned them: {_file_names(comparison.uncompared)}"
    if shared := new.shared_with(old):
        yield (
            f"Both sides use the very same {_file_names(shared)}. "
            "To compare libraries too, give --baseline a --format json scan of the old system."
        )
    if not old.features:
        yield "The baseline does not list its CPU features, so new ones do not show. Save it again."
    if old.lacks_the_libraries_of(new):
        yield "The baseline holds no libraries. If it was saved with --no-deps, give that here too."


def verdict_notes(verdict: "Verdict", *, gate: bool) -> Iterator[str]:
    if verdict.exempt:
        names = ", ".join(os.path.basename(scanned.path) for scanned in verdict.exempt)
        yield f"Exempt as the system's C and C++ runtimes, which dispatch at run time: {names}"
    if verdict.allowed:
        yield f"Excused by allow files: {counted(verdict.allowed, 'function')}"
    if verdict.allowed_unscanned:
        yield f"Not scanned, as allow files permit: {counted(verdict.allowed_unscanned, 'file')}"
    if verdict.unused:
        yield f"Allow lines that excused nothing: {_examples([a.place for a in verdict.unused])}"
    failing = {finding.function for finding in verdict.failing}
    unguarded = {finding.function for finding in verdict.failing if finding.reach == "unguarded"}
    if unguarded:
        yield (
            f"Failed: findings in {counted(len(failing), 'function')}, "
            f"{len(unguarded):,} of them unguarded. That code crashes on a CPU without the feature."
        )
    elif failing:
        only = "add --unguarded, or " if any(f.reach for f in verdict.failing) else ""
        is_unsure = any(finding.reach == "unknown" for finding in verdict.failing)
        warning = "Those that are unknown may crash, so read them first. " * is_unsure
        yield (
            f"Failed: findings in {counted(len(failing), 'function')}. {warning}"
            f"To accept them, as for code chosen at run time, {only}add --write-allow FILE."
        )
    if gate and not verdict.complete:
        yield "The gate cannot pass: not everything could be scanned (see the warnings above)."
        if verdict.scan.unscanned:
            yield "To accept a file unread, give it the line `FILE * unscanned` in an allow file."
    elif not failing:
        yield from _passed(verdict.scan)


def _passed(scan: Scan) -> Iterator[str]:
    kind = "new " if any(f.is_known for f in scan.findings) else ""
    kind += "unguarded " if not all(f.is_known for f in scan.findings) else ""
    yield f"Passed: no {kind}findings in {counted(len(scan.objects), 'file')}."
    if unknown := {finding.function for finding in scan.findings if finding.reach == "unknown"}:
        yield (
            f"For {counted(len(unknown), 'function')}, avxscan cannot tell whether a CPU check "
            "comes first. --format json gives the reasons."
        )


def _file_names(paths: list[str]) -> str:
    return _examples([os.path.basename(path) for path in paths])


def _examples(names: list[str]) -> str:
    rest = len(names) - _MOST_EXAMPLES
    return ", ".join(names[:_MOST_EXAMPLES]) + (f" and {rest:,} more" if rest > 0 else "")
