"""--tested: settles findings by what `avxprof run` saw, and says which runs would settle more."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from avxkit.binary.features import WIDTHS
from avxkit.console.errors import AvxkitError
from avxscan.gate.limits import Limits, lacked_by
from avxscan.model import Finding, Scan, library_name
from avxscan.saved_json import reading_json

NEVER_REACHED = "The tests never reached this code."
_NO_CPU_HAS_IT = "The tests could not reach this code: no CPU that they ran on has its features."
_NOT_AVOIDED = "The tests reached this code, but no sound run on the older CPU kept clear of it."
_RUN_SCHEMA = 1

_Use = tuple[str, int, str]
"""A file's SHA-256, a function's address, and a feature."""


class Run(NamedTuple):
    """One command, run as one CPU."""

    saved_in: str
    command: tuple[str, ...]
    cpu: str
    status: int
    lacks: frozenset[str]
    unavailable: frozenset[str]
    """What that CPU has, but the command did not see, since the machine lacks it."""
    digests: Mapping[str, str]
    """The SHA-256 of each file that it loaded, by path."""
    ran: frozenset[_Use]
    crashes: Mapping[_Use, Any]
    """With the run's own entry on each."""
    has_gaps: bool
    """Some of its code could not be watched."""


def read_runs(path: str) -> list[Run]:
    remedy = "Give --tested the file that `avxprof run --cpu SPEC -o FILE` writes."
    with reading_json(path, "the result of avxprof run", _RUN_SCHEMA, remedy) as document:
        return [_run(path, document, entry) for entry in document["runs"]]


def _run(path: str, document: Any, entry: Any) -> Run:
    digests = {str(loaded["path"]): str(loaded["sha256"]) for loaded in entry["objects"]}

    def use(place: Any, feature: str) -> _Use:
        return digests.get(place["object"], ""), int(place["function"] or "0", 16), feature

    # What the run's own allow file excused is a crash all the same.
    seen = (*entry["crashes"], *entry.get("allowed", ()))
    crashes = {use(crash, crash["feature"]): crash for crash in seen}
    for crash in crashes.values():
        crash["address"], crash["stack"] = int(crash["address"], 16), list(map(str, crash["stack"]))
    reached = (use(place, feature) for place in entry["reached"] for feature in place["features"])
    return Run(
        path,
        tuple(map(str, document["command"])),
        str(entry["cpu"]),
        int(entry["status"]),
        frozenset(entry["lacks"]) - WIDTHS,
        frozenset(entry.get("unavailable", ())),
        digests,
        frozenset([*reached, *crashes]),
        crashes,
        bool(entry["unchecked"]),
    )


def with_runs(scan: Scan, runs: Sequence[Run], limits: Limits) -> Scan:
    """What crashed becomes unguarded, and an unknown finding that was avoided becomes tested."""
    for path in dict.fromkeys(run.saved_in for run in runs):
        _check_build(scan, path, [run for run in runs if run.saved_in == path])
    digests = {scanned.path: scanned.sha256 or "" for scanned in scan.objects}
    older = [run for run in runs if _is_asked_about(run, limits)]
    kinds = _Kinds(limits)

    def settled(finding: Finding) -> Finding:
        function, feature = finding.function, finding.feature or ""
        use = (digests[function.object], function.address, feature)
        if crashed := next((run for run in older if use in run.crashes), None):
            return finding if finding.reach == "unguarded" else _crashed(finding, crashed, use)
        if finding.reach != "unknown":
            return finding
        if not feature:
            return _crashed_in_mapped_code(finding, use[0], older) or finding
        if not (reaching := [run for run in runs if use in run.ran and feature not in run.lacks]):
            has_it = any(feature not in run.lacks | run.unavailable for run in runs)
            return finding._replace(cause=NEVER_REACHED if has_it else _NO_CPU_HAS_IT)
        avoiding = [run for run in older if any(_avoids(run, new, use) for new in reaching)]
        used = set(function.features)
        seen_as = {run.lacks & used for run in avoiding if used.isdisjoint(run.unavailable)}
        if kinds.of(finding).keys() - seen_as:
            return finding._replace(cause=_NOT_AVOIDED)
        names = ", ".join(dict.fromkeys(run.cpu for run in avoiding))
        why = f"The tests reached it on {reaching[0].cpu}, and not on {names}."
        return finding._replace(reach="tested", why=why, cause=None)

    return scan._replace(findings=tuple(map(settled, scan.findings)))


def _check_build(scan: Scan, path: str, runs: Sequence[Run]) -> None:
    """A file may have been moved, packed or renamed since the run, but not changed."""
    loaded = {file: digest for run in runs for file, digest in run.digests.items()}
    digests, names = set(loaded.values()), {library_name(file): file for file in loaded}
    own = [
        scanned for scanned in scan.objects if not (scanned.is_system_runtime and scanned.needed_by)
    ]
    same = [scanned for scanned in own if scanned.sha256 in digests]
    matched = {library_name(scanned.path) for scanned in same}
    with_findings = {finding.function.object for finding in scan.findings}
    remedy = "Run the tests on the very files that you scan, after any stripping or repair."
    for scanned in own:
        name, matters = library_name(scanned.path), scanned.path in with_findings
        if name in names and name not in matched and (matters or not scanned.needed_by):
            raise AvxkitError(
                f"{path} is a run of another build: {scanned.path} differs from the "
                f"{names[name]} that ran. {remedy}"
            )
    if all(scanned.needed_by for scanned in same):
        raise AvxkitError(f"{path} is a run of another build: it loaded no target. {remedy}")


def _is_asked_about(run: Run, limits: Limits) -> bool:
    """Another CPU may take other paths, so its run says nothing of this one."""
    is_level = len(limits.cpus) > 1
    return run.lacks <= limits.forbidden() if is_level else run.lacks == limits.forbidden()


def _avoids(old: Run, new: Run, use: _Use) -> bool:
    # A run that failed may have ended before it got there.
    is_sound = old.command == new.command and old.status in (0, new.status)
    was_watched = not old.has_gaps or use[0] in old.digests.values()
    return is_sound and was_watched and use[2] in old.lacks and use not in old.ran


def _crashed(finding: Finding, run: Run, use: _Use) -> Finding:
    crash = run.crashes[use]
    return finding._replace(
        address=crash["address"] if finding.feature else finding.address,
        feature=use[2],
        reach="unguarded",
        path=tuple(reversed(crash["stack"])) or (finding.function.name,),
        why=f"It ran in the tests on {run.cpu}.",
        cause=None,
    )


def _crashed_in_mapped_code(finding: Finding, digest: str, runs: Sequence[Run]) -> Finding | None:
    """For a file that maps code from its data. Such code lies in no file, and so has no digest."""
    loading = (run for run in runs if digest in run.digests.values())
    crashes = ((run, use) for run in loading for use in run.crashes if not use[0])
    return next((_crashed(finding, run, use) for run, use in crashes), None)


class _Kinds:
    """Sorts the CPUs that lack a finding's feature by what else they lack of its function's.

    A level stands for many CPUs. A check for AVX in front of AVX2 code keeps out a Nehalem and
    lets in a Sandy Bridge, so a test on one of them says nothing of the other.
    """

    def __init__(self, limits: Limits) -> None:
        self._lacks = {cpu.name: lacked_by(cpu) for cpu in limits.cpus}

    def of(self, finding: Finding) -> dict[frozenset[str], list[str]]:
        """The names of the CPUs of each kind, by what that kind lacks."""
        kinds = defaultdict(list)
        for name, lacks in self._lacks.items():
            if finding.feature in lacks:
                kinds[lacks.intersection(finding.function.features)].append(name)
        return kinds


def cpus_to_test(findings: Iterable[Finding], limits: Limits) -> list[str]:
    """A few older CPUs, such that a run on each and one on the host can settle these findings."""
    if not limits.must_run or len(limits.cpus) == 1:
        return [limits.spec]
    sorter = _Kinds(limits)
    alike = {(finding.feature, finding.function.features): finding for finding in findings}
    kinds = [names for finding in alike.values() for names in sorter.of(finding).values()]
    chosen = []
    while kinds:
        ((name, _),) = Counter(name for names in kinds for name in names).most_common(1)
        chosen.append(name)
        kinds = [names for names in kinds if name not in names]
    return chosen or [limits.spec]
