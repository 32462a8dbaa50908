"""Which findings stand once the excuses are applied, and the answer that they add up to."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from avxkit.binary import allow_file
from avxkit.binary.allow_file import LEVELS, LINT_RULES, UNDECODED, UNSCANNED, Allowance
from avxkit.binary.features import in_level
from avxkit.binary.native import FEATURES
from avxkit.console.errors import BAD_INPUT
from avxscan.gate.limits import Limits
from avxscan.model import Finding, Function, Object, Scan, grouped

_SAFE = ("guarded", "tested")
_CANNOT_TELL = 3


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

    def exit_status(self, limits: Limits) -> int:
        if limits.cpus and not self.scan.is_complete:
            return BAD_INPUT
        reaches = {finding.reach for finding in self.failing}
        return _CANNOT_TELL if limits.must_run and reaches == {"unknown"} else int(bool(reaches))


def judge(
    scan: Scan, allowances: Sequence[Allowance], limits: Limits, *, lint: bool, only_unguarded: bool
) -> Verdict:
    gate, objects = bool(limits.forbidden()), {scanned.path: scanned for scanned in scan.objects}
    index, used, allowed = allow_file.AllowanceIndex(allowances), set[Allowance](), set[Function]()

    def is_allowed(subject: str, lines: Iterable[Allowance]) -> bool:
        used.update(excusing := [line for line in lines if line.excuses(subject)])
        return bool(excusing)

    def is_excused(function: Function, subject: str, reach: str | None = None) -> bool:
        scanned = objects[function.object]
        # A runtime's code is not judged, so an unguarded finding is its note or a crash in a test.
        # And whoever names a runtime library to the linter wants to see its findings.
        is_wanted = reach == "unguarded" or (subject in LINT_RULES and not scanned.needed_by)
        if scanned.is_system_runtime and not is_wanted:
            return True
        if found := is_allowed(subject, index.for_function(scanned.path, scanned.soname, function)):
            allowed.add(function)
        return found

    breaches = _breaches(scan, limits, only_unguarded)
    findings = [f for f in breaches if not is_excused(f.function, f.feature or f.rule, f.reach)]
    # Drop an excused function's safe findings too, or reports would count it as guarded.
    findings = [f for f in findings if f.fails or f.reach not in _SAFE or f.function not in allowed]
    undecoded = [f for f in scan.undecoded if not (gate and is_excused(f, UNDECODED))]
    accepted = {path for path in scan.unscanned if is_allowed(UNSCANNED, index.for_path(path))}
    unscanned = {path: cause for path, cause in scan.unscanned.items() if path not in accepted}
    left = scan._replace(findings=tuple(findings), undecoded=tuple(undecoded), unscanned=unscanned)
    checked = [*limits.forbidden(), *LEVELS, UNDECODED] * gate + [*LINT_RULES] * lint
    globs = set().union(*(index.object_globs(o.path, o.soname) for o in scan.objects))
    idle = (line for line in allowances if line not in used and line.object_glob in globs)
    return Verdict(
        _answered(left, limits) if gate else left,
        exempt=[o for o in scan.objects if o.is_system_runtime and (gate or o.needed_by)],
        allowed=len(allowed),
        allowed_unscanned=len(accepted),
        unused=[line for line in idle if any(map(line.excuses, checked))],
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
    findings = grouped(scan.findings, lambda finding: finding.function.object)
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
    answer = _answer(scan.findings, is_complete=scan.is_complete)
    return scan._replace(cpu=limits.spec, answer=answer) if limits.must_run else scan


def _answer(findings: Iterable[Finding], *, is_complete: bool) -> str:
    reaches = {finding.reach for finding in findings}
    if "unguarded" in reaches:
        return "crashes"
    return "runs" if is_complete and "unknown" not in reaches else "unknown"
