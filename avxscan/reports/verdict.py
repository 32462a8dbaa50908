"""The last lines of a check: what was excused, the outcome, and what to do next."""

import os
from collections.abc import Iterable, Iterator, Sequence
from shlex import join

from avxkit.binary.native import Cpu
from avxkit.console.units import counted, examples
from avxscan.gate.policy import Limits, Verdict
from avxscan.gate.tested import Run, cpus_to_test
from avxscan.model import Finding, Scan


def verdict_notes(verdict: Verdict, limits: Limits, runs: Sequence[Run]) -> Iterator[str]:
    scan = verdict.scan
    if verdict.exempt:
        names = ", ".join(os.path.basename(scanned.path) for scanned in verdict.exempt)
        yield f"Exempt as the system's C and C++ runtimes, which dispatch at run time: {names}"
    if verdict.allowed:
        yield f"Excused by allow files: {counted(verdict.allowed, 'function')}"
    if verdict.allowed_unscanned:
        yield f"Not scanned, as allow files permit: {counted(verdict.allowed_unscanned, 'file')}"
    if verdict.unused:
        yield f"Allow lines that excused nothing: {examples([a.place for a in verdict.unused])}"
    yield from _crashes_elsewhere(scan, runs)
    has_gaps = bool(limits.cpus) and not scan.is_complete
    if limits.must_run:
        yield from _answer(verdict)
    elif verdict.failing:
        yield _failure(verdict.failing)
    elif not has_gaps:
        yield _no_failure(scan)
    unknown = [finding for finding in scan.findings if finding.reach == "unknown"]
    if unknown and not any(finding.reach == "unguarded" for finding in verdict.failing):
        yield from _how_to_settle(scan, unknown, limits, runs)
    if has_gaps:
        yield "The gate cannot pass: not everything could be scanned (see the warnings above)."
        if scan.unscanned:
            yield "To accept a file unread, give it the line `FILE * unscanned` in an allow file."


def _functions(findings: Iterable[Finding], *reaches: str | None) -> str:
    """How many functions have one of these verdicts, as words. Empty if none has."""
    found = {finding.function for finding in findings if not reaches or finding.reach in reaches}
    return counted(len(found), "function") if found else ""


def _answer(verdict: Verdict) -> Iterator[str]:
    scan, cpu = verdict.scan, verdict.scan.cpu
    lint = _functions(verdict.failing, None)
    if new := _functions(verdict.failing, "unguarded"):
        yield f"Failed: it crashes on {cpu}, in {new}."
    elif old := _functions(scan.findings, "unguarded"):
        yield f"It still crashes on {cpu}, in {old} that the baseline had too."
    elif scan.answer == "runs":
        files = counted(len(scan.objects), "file")
        yield f"It runs on {cpu}." if lint else f"Passed: it runs on {cpu}, by a scan of {files}."
    if not new and (unknown := _functions(scan.findings, "unknown")):
        is_old = all(finding.is_known for finding in scan.findings if finding.reach == "unknown")
        since = " The baseline had them all." * is_old
        yield f"Cannot tell whether it runs on {cpu}: {unknown} may or may not be guarded.{since}"
    if lint:
        yield f"Failed: the lint has findings in {lint}."


def _failure(failing: Sequence[Finding]) -> str:
    text = f"Failed: findings in {_functions(failing)}"
    if unguarded := {finding.function for finding in failing if finding.reach == "unguarded"}:
        crashes = "That code crashes on a CPU without the feature."
        return f"{text}, {len(unguarded):,} of them unguarded. {crashes}"
    is_unsure = any(finding.reach == "unknown" for finding in failing)
    warning = "Those that are unknown may crash, so read them first. " * is_unsure
    only = "add --unguarded, or " if any(finding.reach for finding in failing) else ""
    remedy = f"To accept them, as for code chosen at run time, {only}add --write-allow FILE."
    return f"{text}. {warning}{remedy}"


def _no_failure(scan: Scan) -> str:
    kind = "new " if any(f.is_known for f in scan.findings) else ""
    kind += "unguarded " if not all(f.is_known for f in scan.findings) else ""
    found = f"{kind}findings in {counted(len(scan.objects), 'file')}"
    if unknown := _functions(scan.findings, "unknown"):
        return f"No {found}, but avxscan cannot tell whether a CPU check guards {unknown}."
    return f"Passed: no {found}."


def _how_to_settle(
    scan: Scan, unknown: Sequence[Finding], limits: Limits, runs: Sequence[Run]
) -> Iterator[str]:
    allow = "read the code and accept it with --write-allow FILE"
    runnable = {scanned.path for scanned in scan.objects if scanned.format == "elf"}
    if not (unknown := [finding for finding in unknown if finding.function.object in runnable]):
        yield f"`avxprof run` can settle that only for a Linux build. For this one, {allow}."
        return
    host = Cpu.host()
    absent = {finding.feature or "" for finding in unknown}.intersection(host.lacks if host else ())
    # The new file replaces the old, so it must settle again what that one did.
    tested = [finding for finding in scan.findings if finding.reach == "tested"]
    within_reach = [finding for finding in unknown if finding.feature not in absent] or unknown
    older = cpus_to_test([*tested, *within_reach], limits)
    cpus = [word for name in (*older, "host") for word in ("--cpu", name)]
    command = join(runs[0].command) if runs else "YOUR-TESTS"
    again = "--tested run.json" if limits.must_run else "--cpu SPEC --tested run.json"
    yield f"To settle it, run tests that reach that code, and then give avxscan {again}:"
    yield f"  avxprof run {join(cpus)} -o run.json -- {command}"
    if absent:
        names = examples(sorted(absent))
        yield f"This machine lacks {names}. Test that on another, or {allow}."


def _crashes_elsewhere(scan: Scan, runs: Sequence[Run]) -> Iterator[str]:
    """The answer is about the targets, but a crash in anything that their tests ran is news."""
    digests = {scanned.sha256 for scanned in scan.objects}
    for run in runs:
        others = {
            str(crash["object"]) for use, crash in run.crashes.items() if use[0] not in digests
        }
        if others:
            files = examples(sorted(others))
            yield f"warning: the run on {run.cpu} also crashed in {files}, which was not scanned."
