"""--tested: settles findings by what `avxprof run` saw, and says which runs would settle more."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from avxkit.binary.features import WIDTHS
from avxkit.binary.native import Cpu
from avxkit.console.errors import AvxkitError
from avxscan.gate.policy import Limits, lacked_by
from avxscan.model import Finding, Scan, grouped, library_name
from avxscan.saved_json import reading_json

_NEVER_REACHED = "The tests never reached this code."
_NO_CPU_HAS_IT = "The tests could not reach this code: no CPU that they ran on has its features."
_NOT_AVOIDED = "The tests reached this code, but no sound run on the older CPU kept clear of it."
_RUN_SCHEMA = 1

_Use = tuple[str, int, str]
"""A file's SHA-256, a function's address, and a feature."""


class Run:
    """One command, run as one CPU: an entry of the document that was saved in a file."""

    def __init__(self, saved_in: str, document: Any, entry: Any) -> None:
        self.digests = {str(loaded["path"]): str(loaded["sha256"]) for loaded in entry["objects"]}
        """The SHA-256 of each file that it loaded, by path."""
        self.saved_in, self.command = saved_in, tuple(map(str, document["command"]))
        self.cpu, self.status = str(entry["cpu"]), int(entry["status"])
        self.lacks = frozenset[str](entry["lacks"]) - WIDTHS
        self.unavailable = frozenset[str](entry.get("unavailable", ()))
        """What that CPU has, but the command did not see, since the machine lacks it."""
        self.has_unwatched_code = bool(entry["unchecked"])
        # What the run's own allow file excused is a crash all the same.
        seen = (*entry["crashes"], *entry.get("allowed", ()))
        self.crashes = {self._use(crash, crash["feature"]): crash for crash in seen}
        for crash in self.crashes.values():
            crash.update(address=int(crash["address"], 16), stack=list(map(str, crash["stack"])))
        reached = (self._use(each, used) for each in entry["reached"] for used in each["features"])
        self.ran = {*reached, *self.crashes}

    def _use(self, place: Any, feature: str) -> _Use:
        return self.digests.get(place["object"], ""), int(place["function"] or "0", 16), feature


def read_runs(path: str) -> list[Run]:
    remedy = "Give --tested the file that `avxprof run --cpu SPEC -o FILE` writes."
    with reading_json(path, "the result of avxprof run", _RUN_SCHEMA, remedy) as document:
        return [Run(path, document, entry) for entry in document["runs"]]


def with_runs(scan: Scan, runs: Sequence[Run], limits: Limits) -> Scan:
    """What crashed becomes unguarded, and an unknown finding that was avoided becomes tested."""
    for path, saved in grouped(runs, lambda run: run.saved_in).items():
        _check_build(scan, path, saved)
    digests = {scanned.path: scanned.sha256 or "" for scanned in scan.objects}
    # Another CPU may take other paths, so its run says nothing of the one that is asked about.
    forbidden, is_level = limits.forbidden(), len(limits.cpus) > 1
    older = [run for run in runs if run.lacks == forbidden or (is_level and run.lacks < forbidden)]

    def settled(finding: Finding) -> Finding:
        function, feature = finding.function, finding.feature or ""
        use = (digests[function.object], function.address, feature)
        if crashed := next((run for run in older if use in run.crashes), None):
            return finding if finding.reach == "unguarded" else _crashed(finding, crashed, use)
        if finding.reach != "unknown":
            return finding
        if not feature:
            # The file maps code from its data. Such code lies in no file, and so has no digest.
            loading = (run for run in older if use[0] in run.digests.values())
            crashes = ((run, crash) for run in loading for crash in run.crashes if not crash[0])
            return next((_crashed(finding, run, crash) for run, crash in crashes), finding)
        if not (reaching := [run for run in runs if use in run.ran and feature not in run.lacks]):
            has_it = any(feature not in run.lacks | run.unavailable for run in runs)
            return finding._replace(cause=_NEVER_REACHED if has_it else _NO_CPU_HAS_IT)
        avoiding = [run for run in older if any(_avoids(run, new, use) for new in reaching)]
        used = set(function.features)
        seen_as = {run.lacks & used for run in avoiding if used.isdisjoint(run.unavailable)}
        if _kinds(finding, limits).keys() - seen_as:
            return finding._replace(cause=_NOT_AVOIDED)
        names = ", ".join(dict.fromkeys(run.cpu for run in avoiding))
        why = f"The tests reached it on {reaching[0].cpu}, and not on {names}."
        return finding._replace(reach="tested", why=why, cause=None)

    return scan._replace(findings=tuple(map(settled, scan.findings)))


def _check_build(scan: Scan, path: str, runs: Sequence[Run]) -> None:
    """A file may have been moved, packed or renamed since the run, but not changed."""
    loaded = {file: digest for run in runs for file, digest in run.digests.items()}
    digests, names = set(loaded.values()), {library_name(file): file for file in loaded}
    own = [each for each in scan.objects if not (each.is_system_runtime and each.needed_by)]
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


def _avoids(old: Run, new: Run, use: _Use) -> bool:
    # A run that failed may have ended before it got there.
    is_sound = old.command == new.command and old.status in (0, new.status)
    was_watched = not old.has_unwatched_code or use[0] in old.digests.values()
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


def _kinds(finding: Finding, limits: Limits) -> Mapping[frozenset[str], list[Cpu]]:
    """The CPUs that lack a finding's feature, by all that they lack of its function's features.

    A level stands for many CPUs. A check for AVX in front of AVX2 code keeps out a Nehalem and
    lets in a Sandy Bridge, so a test on one of them says nothing of the other.
    """
    lacking = (cpu for cpu in limits.cpus if finding.feature in lacked_by(cpu))
    return grouped(lacking, lambda cpu: lacked_by(cpu).intersection(finding.function.features))


def cpus_to_test(findings: Iterable[Finding], limits: Limits) -> list[str]:
    """A few older CPUs, such that a run on each and one on the host can settle these findings."""
    if not limits.must_run or len(limits.cpus) == 1:
        return [limits.spec]
    alike = {(finding.feature, finding.function.features): finding for finding in findings}
    kinds = [cpus for finding in alike.values() for cpus in _kinds(finding, limits).values()]
    chosen = []
    while kinds:
        ((best, _),) = Counter(cpu for cpus in kinds for cpu in cpus).most_common(1)
        chosen.append(best.name)
        kinds = [cpus for cpus in kinds if best not in cpus]
    return chosen or [limits.spec]
