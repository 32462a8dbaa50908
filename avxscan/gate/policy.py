"""What a build may not use, and which findings stand once the excuses are applied."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from avxkit.binary.allow_file import (
    LEVELS,
    LINT_RULES,
    UNDECODED,
    UNSCANNED,
    Allowance,
    AllowanceIndex,
)
from avxkit.binary.features import above_level, family, feature, in_level, unknown_feature
from avxscan.model import Finding, Function, Object, Scan


class Limits(NamedTuple):
    max_level: int | None
    features: frozenset[str]
    """Features and widths that are forbidden by name."""

    def forbidden(self, lowest_level: int = 1) -> frozenset[str]:
        """In a file that is loaded only on CPUs of `lowest_level` or more."""
        if self.max_level is None:
            return self.features
        return self.features | above_level(max(self.max_level, lowest_level))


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

    @property
    def complete(self) -> bool:
        return not (self.scan.missing or self.scan.unscanned or self.scan.undecoded)


def read_limits(max_level: int | None, forbid: Sequence[str]) -> Limits:
    forbidden: frozenset[str] = frozenset()
    # An empty option stays an error: in CI, it is a variable that nobody set.
    for word in (word for option in forbid for word in option.replace(",", " ").split() or [""]):
        # The family comes first: a CPU without avx has nothing that builds on it.
        if not (names := family(word) or feature(word)):
            raise unknown_feature(word)
        forbidden |= names
    return Limits(max_level, forbidden)


def judge(
    scan: Scan, allowances: Sequence[Allowance], limits: Limits, *, lint: bool, only_unguarded: bool
) -> Verdict:
    gate = bool(limits.forbidden())
    checked = [*limits.forbidden(), *LEVELS, UNDECODED] if gate else []
    if lint:
        checked += LINT_RULES
    excuses = _Excuses(scan, allowances)
    findings = [
        finding
        for finding in _breaches(scan, limits, only_unguarded)
        if not excuses.cover(finding.function, finding.feature or finding.rule)
    ]
    # What is left of an excused function would have it count as guarded.
    findings = [
        f for f in findings if f.fails or f.reach != "guarded" or f.function not in excuses.allowed
    ]
    undecoded = [f for f in scan.undecoded if not (gate and excuses.cover(f, UNDECODED))]
    unscanned = {path: why for path, why in scan.unscanned.items() if not excuses.cover_file(path)}
    return Verdict(
        dataclasses.replace(
            scan, findings=tuple(findings), undecoded=tuple(undecoded), unscanned=unscanned
        ),
        exempt=[o for o in scan.objects if o.is_system_runtime and (gate or o.needed_by)],
        allowed=len(excuses.allowed),
        allowed_unscanned=len(scan.unscanned) - len(unscanned),
        unused=excuses.unused(checked),
    )


def _breaches(scan: Scan, limits: Limits, only_unguarded: bool) -> Iterator[Finding]:
    by_level = {level: limits.forbidden(level) for level in range(1, 5)}
    forbidden = {scanned.path: by_level[scanned.lowest_level] for scanned in scan.objects}
    for finding in scan.findings:
        here, feature = forbidden[finding.function.object], finding.feature
        if (feature in LEVELS and here & in_level(LEVELS.index(feature) + 2)) or feature in here:
            passes = only_unguarded and finding.reach != "unguarded"
            yield dataclasses.replace(finding, fails=False) if passes else finding
        elif feature is None:
            yield finding


class _Excuses:
    def __init__(self, scan: Scan, allowances: Sequence[Allowance]) -> None:
        self._objects = {scanned.path: scanned for scanned in scan.objects}
        self._allowances = allowances
        self._index = AllowanceIndex(allowances)
        self._used: set[Allowance] = set()
        self.allowed: set[Function] = set()

    def cover(self, function: Function, subject: str) -> bool:
        scanned = self._objects[function.object]
        # Whoever names a runtime library to the linter wants to see its findings.
        is_exempt = scanned.is_system_runtime and (subject not in LINT_RULES or scanned.needed_by)
        # ld.so refuses a file for its note, however the code in it is chosen.
        if is_exempt and subject not in LEVELS:
            return True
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
