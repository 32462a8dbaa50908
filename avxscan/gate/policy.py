"""Which findings stand once the excuses are applied, and the answer that they add up to."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from avxkit.binary.allow_file import (
    LEVELS,
    LINT_RULES,
    UNDECODED,
    UNSCANNED,
    Allowance,
    AllowanceIndex,
)
from avxkit.binary.features import in_level
from avxkit.binary.native import FEATURES
from avxscan.gate.limits import Limits
from avxscan.model import Finding, Function, Object, Scan

_SAFE = ("guarded", "tested")


class Verdict(NamedTuple):
    scan: Scan
    """With only the findings, undecoded functions and unscanned files that nothing excuses."""
    exempt: list[Object]
    allowed: int
    """How many functions the allow files excused."""
    allowed_unscanned: int
    """How many files they let go unread."""
    unused: list[Allowance]
    """Lines for a scanned object, and a check that ran, which excused nothing."""

    @property
    def failing(self) -> list[Finding]:
        return [finding for finding in self.scan.findings if finding.fails]


def judge(
    scan: Scan, allowances: Sequence[Allowance], limits: Limits, *, lint: bool, only_unguarded: bool
) -> Verdict:
    gate = bool(limits.forbidden())
    checked = [*limits.forbidden(), *LEVELS, UNDECODED] if gate else []
    if lint:
        checked += LINT_RULES
    excuses = _Excuses(scan, allowances)
    findings = [f for f in _breaches(scan, limits, only_unguarded) if not excuses.cover_finding(f)]
    # What is left of an excused function would have it count as guarded.
    findings = [
        f for f in findings if f.fails or f.reach not in _SAFE or f.function not in excuses.allowed
    ]
    undecoded = [f for f in scan.undecoded if not (gate and excuses.cover(f, UNDECODED))]
    unscanned = {path: why for path, why in scan.unscanned.items() if not excuses.cover_file(path)}
    left = scan._replace(findings=tuple(findings), undecoded=tuple(undecoded), unscanned=unscanned)
    return Verdict(
        _answered(left, limits) if gate else left,
        exempt=[o for o in scan.objects if o.is_system_runtime and (gate or o.needed_by)],
        allowed=len(excuses.allowed),
        allowed_unscanned=len(scan.unscanned) - len(unscanned),
        unused=excuses.unused(checked),
    )


def _breaches(scan: Scan, limits: Limits, only_unguarded: bool) -> Iterator[Finding]:
    by_level = {level: limits.forbidden(level) for level in range(1, 5)}
    forbidden = {scanned.path: by_level[scanned.lowest_level] for scanned in scan.objects}
    passing = (*_SAFE, "unknown") if only_unguarded else _SAFE if limits.must_run else ()
    for finding in scan.findings:
        here, feature = forbidden[finding.function.object], finding.feature
        is_refused = feature in LEVELS and here & in_level(LEVELS.index(feature) + 2)
        if is_refused or feature in here or feature is None:
            # Code that is mapped from data may crash, but is not what the file holds.
            is_beside_the_point = finding.reach and not feature and not limits.must_run
            fails = finding.reach not in passing and not is_beside_the_point
            yield finding if fails == finding.fails else finding._replace(fails=fails)


def _answered(scan: Scan, limits: Limits) -> Scan:
    """With the level that each file needs, and for --cpu the answers."""
    findings = defaultdict(list)
    for finding in scan.findings:
        findings[finding.function.object].append(finding)
    with_gaps = {*scan.missing.values(), *scan.unscanned, *(f.object for f in scan.undecoded)}

    def answered(scanned: Object) -> Object:
        own = findings[scanned.path]
        answer = _answer(own, is_complete=scanned.path not in with_gaps)
        # A test run may have shown more code to be unguarded than the analysis did.
        levels = (FEATURES.get(f.feature or "") or 1 for f in own if f.reach == "unguarded")
        needs: str | None = max(scanned.needs or "", f"x86-64-v{max(levels, default=1)}")
        if needs == "x86-64-v1" and any(finding.reach == "unknown" for finding in own):
            needs = None
        return scanned._replace(needs=needs, answer=answer if limits.must_run else None)

    scan = scan._replace(objects=tuple(map(answered, scan.objects)))
    if not limits.must_run:
        return scan
    answer = _answer(scan.findings, is_complete=scan.is_complete)
    return scan._replace(cpu=limits.spec, answer=answer)


def _answer(findings: Iterable[Finding], *, is_complete: bool) -> str:
    reaches = {finding.reach for finding in findings}
    if "unguarded" in reaches:
        return "crashes"
    return "runs" if is_complete and "unknown" not in reaches else "unknown"


class _Excuses:
    def __init__(self, scan: Scan, allowances: Sequence[Allowance]) -> None:
        self._objects = {scanned.path: scanned for scanned in scan.objects}
        self._allowances = allowances
        self._index = AllowanceIndex(allowances)
        self._used: set[Allowance] = set()
        self.allowed: set[Function] = set()

    def cover_finding(self, finding: Finding) -> bool:
        # A runtime's code is not judged. So this is its note, or a crash that a test run saw.
        if finding.reach == "unguarded":
            return self._is_allowed(finding.function, finding.feature or finding.rule)
        return self.cover(finding.function, finding.feature or finding.rule)

    def cover(self, function: Function, subject: str) -> bool:
        scanned = self._objects[function.object]
        # Whoever names a runtime library to the linter wants to see its findings.
        is_exempt = scanned.is_system_runtime and (subject not in LINT_RULES or scanned.needed_by)
        return bool(is_exempt) or self._is_allowed(function, subject)

    def _is_allowed(self, function: Function, subject: str) -> bool:
        scanned = self._objects[function.object]
        matching = self._index.for_function(scanned.path, scanned.soname, function)
        lines = [a for a in matching if a.excuses(subject)]
        if lines:
            self._used.update(lines)
            self.allowed.add(function)
        return bool(lines)

    def cover_file(self, path: str) -> bool:
        lines = [a for a in self._index.for_path(path) if a.excuses(UNSCANNED)]
        self._used.update(lines)
        return bool(lines)

    def unused(self, checked: Sequence[str]) -> list[Allowance]:
        objects = self._objects.values()
        globs = set().union(*(self._index.object_globs(o.path, o.soname) for o in objects))
        return [
            allowance
            for allowance in self._allowances
            if allowance not in self._used
            and allowance.object_glob in globs
            and any(map(allowance.excuses, checked))
        ]
