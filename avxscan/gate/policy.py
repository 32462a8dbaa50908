"""What a check holds a build to, which findings stand once excused, and the resulting answer."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from avxkit.binary import allow_file, cpu_spec
from avxkit.binary.allow_file import LEVELS, LINT_RULES, UNDECODED, UNSCANNED, Allowance
from avxkit.binary.features import WIDTHS, above_level, family, feature, in_level, unknown_feature
from avxkit.binary.native import FEATURES, Cpu
from avxkit.console.errors import BAD_INPUT
from avxscan.model import Finding, Function, Object, Scan, grouped

_SAFE = ("guarded", "tested")
_CANNOT_TELL = 3


class Limits(NamedTuple):
    """A CPU to run on, or features not to hold. With neither, only the linter runs."""

    level: int | None = None
    """The x86-64 level from which CPUs must be able to load the build."""
    features: frozenset[str] = frozenset()
    """Features and widths that are forbidden by name."""
    cpus: Sequence[Cpu] = ()
    """A finding is judged on those of these that lack its feature."""
    spec: str = ""
    """How to name such a CPU to `avxprof run`."""
    must_run: bool = False
    """The question is whether the build runs on `cpus`, and not what it holds."""

    def forbidden(self, lowest_level: int = 1) -> frozenset[str]:
        """In a file that is loaded only on CPUs of `lowest_level` or more."""
        if self.must_run:
            loading = (cpu for cpu in self.cpus if _level_of(cpu) >= lowest_level)
            return frozenset[str]().union(*map(lacked_by, loading))
        if self.level is None:
            return self.features
        return self.features | above_level(max(self.level, lowest_level))


def running_on(spec: str) -> Limits:
    """For --cpu."""
    cpus = cpu_spec.covered_by(spec)
    return Limits(min(map(_level_of, cpus)), cpus=cpus, spec=cpus[0].name, must_run=True)


def holding_at_most(max_level: int | None, forbid: Sequence[str]) -> Limits:
    """For --max-level and --forbid."""
    # An empty option stays an error: in CI, it is a variable that nobody set.
    words = [word for option in forbid for word in option.replace(",", " ").split() or [""]]
    if not (max_level or words):
        return Limits()
    level = f"x86-64-v{max_level or 1}"
    features, cpus = frozenset[str](), cpu_spec.covered_by(level)
    for word in words:
        # The family comes first: a CPU without avx has nothing that builds on it.
        if not (names := family(word) or feature(word)):
            raise unknown_feature(word)
        features |= names
        # A hypervisor can hide any one feature, though no model lacks just that one.
        cpus.append(cpu_spec.with_everything_but(sorted(names)))
    spec = ",-".join([level if max_level else "host", *words])
    return Limits(max_level, features, cpus, spec)


@cache
def lacked_by(cpu: Cpu) -> frozenset[str]:
    """Widths are left out, since an instruction of that width needs a feature too."""
    return frozenset(cpu.lacks) - WIDTHS


def _level_of(cpu: Cpu) -> int:
    lacks = lacked_by(cpu)
    return max(level for level in range(1, 5) if lacks.isdisjoint(in_level(level)))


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
        here, name = forbidden[finding.function.object], finding.feature
        is_refused = name in LEVELS and here & in_level(LEVELS.index(name) + 2)
        if is_refused or name in here or name is None:
            # Code that is mapped from data may crash, but is not what the file holds.
            is_beside_the_point = finding.reach and not name and not limits.must_run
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
