"""Keeps a summary of each file as it is scanned, and joins them into a verdict on each finding."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from avxkit.binary.allow_file import CODE_FROM_DATA
from avxkit.binary.debug_files import find_debug_file
from avxkit.binary.features import is_compiled_in
from avxkit.binary.loader import Binary
from avxkit.binary.native import CodeFile, Lineup, Summaries
from avxkit.binary.runtimes import runtime_part
from avxkit.binary.source_lines import DebugInfo, Source
from avxkit.console.errors import AvxkitError
from avxscan.gate.policy import Limits
from avxscan.gate.variants import variant_levels
from avxscan.model import Finding, Function, Object, Scan
from avxscan.scanner import run_scan
from avxscan.targets.inventory import ScanRequest

_ISA_NEEDED = "isa-needed"
_NOTE = ".note.gnu.property"
_VARIANT_WHY = "The file has a twin for older CPUs, and what picks between them was not seen."
_Place = tuple[list[int], bool, bool, int]


class _File(NamedTuple):
    summaries: Summaries
    libraries: list[str]
    member: str | None
    is_unlinked: bool


class Examiner:
    """Makes one scan for a check. With no limits, it only finds source lines for the linter."""

    def __init__(self, limits: Limits, *, lint: bool) -> None:
        self._limits, self._lint = limits, lint
        self._forbidden, self._lineup = list(limits.forbidden()), Lineup(limits.cpus)
        self._files: dict[str, _File] = {}
        self._member_levels: dict[str, list[tuple[str, int]]] = {}
        self._sources: dict[str, Callable[[int], Source | None]] = {}

    def scan(self, request: ScanRequest) -> Scan:
        limits = self._limits
        request = request._replace(level=limits.level)
        scan = run_scan(request, lint=self._lint, forbidden=self._forbidden, observer=self._keep)
        lowest = min(scanned.lowest_level for scanned in scan.objects)
        if limits.must_run and lowest > (limits.level or 1):
            raise AvxkitError(
                f"the target has no build for {limits.spec}, only for x86-64-v{lowest} and "
                "above. Add one, or ask about a newer CPU."
            )
        return self._conclude(scan) if self._forbidden else scan

    def _keep(self, binary: Binary, code: CodeFile, scanned: Object, found: list[Finding]) -> None:
        is_unlinked, summaries = code.kind in ("relocatable", "archive"), None
        if self._forbidden and not scanned.is_system_runtime:
            libraries = [*code.needed, *code.filters, *code.auxiliaries]
            imports = is_unlinked or not all(map(runtime_part, libraries))
            summaries = code.summaries(self._lineup, imports)
            self._files[binary.path] = _File(summaries, libraries, binary.member, is_unlinked)
            self._member_levels[binary.path] = code.member_levels()
        # Addresses in the DWARF of a file that is not linked yet are ambiguous.
        if not found or is_unlinked or (scanned.is_system_runtime and binary.needed_by):
            return
        path = find_debug_file(code, binary.inner_path, binary.root) or binary.file
        source_at: Callable[[int], Source | None]
        source_at = DebugInfo(Path(path), binary.root, warns=False).source
        if binary.file != binary.path:
            # An unpacked file is deleted before the verdicts are in. So judge it alone now, and
            # keep the source lines of the instructions that those verdicts point to.
            addresses = [finding.address for finding in found]
            if summaries and any(map(source_at, addresses)):
                alone = [(summaries, ((), False, True, binary.lowest_level))]
                ((_, _, verdicts),) = self._lineup.judge(alone, self._forbidden)
                addresses += [address for _, (address, *_) in verdicts]
            source_at = {address: source_at(address) for address in addresses}.get
        self._sources[binary.path] = source_at

    def _conclude(self, scan: Scan) -> Scan:
        """The scan with a verdict on each finding and object, and with the notes' findings."""
        judged = [scanned for scanned in scan.objects if scanned.path in self._files]
        linked, paths = list(self._linked(judged)), [scanned.path for scanned in judged]
        results = dict(zip(paths, self._lineup.judge(linked, self._forbidden), strict=True))
        variants = variant_levels(paths)
        for path, (_, (libraries, *_)) in zip(paths, linked, strict=True):
            # ld.so loads what a plain file needs on any CPU, whatever its name.
            for number in libraries if path not in variants else ():
                variants.pop(paths[number], None)
        objects, findings, verdicts = [], [], {}
        for scanned in scan.objects:
            needs, is_throughout, found = results.get(scanned.path, (1, False, []))
            verdicts[scanned.path] = dict(found)
            if scanned.path in variants:
                needs, is_throughout = 1, False
            notes = [(None, scanned.needed_level or 1), *self._member_levels.get(scanned.path, ())]
            findings += [_note(scanned, member, level) for member, level in notes if level > 1]
            for (member, _, _, feature), (address, reach, steps, why) in found:
                if feature == CODE_FROM_DATA and reach == "unknown":
                    function = _stand_in(scanned, member, steps[-1], address)
                    verdict = (address, None, reach, tuple(steps), why)
                    findings.append(Finding(CODE_FROM_DATA, function, *verdict, cause=why))
            compiled_for = f"x86-64-v{needs}" if is_throughout else None
            needs = max(needs, *(level for _, level in notes))
            objects.append(scanned._replace(needs=f"x86-64-v{needs}", compiled_for=compiled_for))

        def with_verdict(finding: Finding) -> Finding:
            function, feature = finding.function, finding.feature
            if feature is None or not (file := self._files.get(function.object)):
                return finding
            member = None if function.member == file.member else function.member
            section = function.section if file.is_unlinked else None
            use = (member, section, function.address, feature)
            unjudged = (finding.address, "unknown", [function.name], "It could not be followed.")
            address, reach, steps, why = verdicts[function.object].get(use, unjudged)
            if reach == "unguarded" and _is_meant_for(feature, variants.get(function.object)):
                reach, why = "unknown", _VARIANT_WHY
            cause = why if reach == "unknown" else None
            verdict = (address, feature, reach, tuple(steps), why)
            return Finding(finding.rule, function, *verdict, cause=cause)

        findings += map(with_verdict, scan.findings)
        return scan._replace(objects=tuple(objects), findings=tuple(findings))

    def with_sources(self, scan: Scan, *, only_failing: bool) -> Scan:
        """The scan with a source line for each finding that has one."""

        def located(finding: Finding) -> Finding:
            source_at = self._sources.get(finding.function.object)
            is_wanted = finding.rule != _ISA_NEEDED and (finding.fails or not only_failing)
            source = source_at(finding.address) if source_at and is_wanted else None
            return finding._replace(source=source) if source else finding

        return scan._replace(findings=tuple(map(located, scan.findings)))

    def _linked(self, objects: list[Object]) -> Iterator[tuple[Summaries, _Place]]:
        """Each file for `Lineup.judge`. A library's name may stand for several hwcaps copies."""
        by_name, by_user = defaultdict(list), defaultdict(list)
        for number, scanned in enumerate(objects):
            for name in {os.path.basename(scanned.path).lower(), (scanned.soname or "").lower()}:
                by_name[name].append(number)
            by_user[scanned.needed_by].append(number)
        for scanned in objects:
            file = self._files[scanned.path]
            names = [os.path.basename(name) for name in file.libraries]
            named = (number for name in names for number in by_name[name.lower()])
            libraries = sorted({*by_user[scanned.path], *named})
            # Files for Windows and macOS always need libraries that come only with those systems.
            has_unseen = scanned.format == "elf" and not all(
                by_name[name.lower()] or runtime_part(name) for name in names
            )
            is_target = scanned.needed_by is None
            yield file.summaries, (libraries, has_unseen, is_target, scanned.lowest_level)


def _is_meant_for(feature: str, level: int | None) -> bool:
    """Whether a variant for `level` may use a feature. That includes those in no level, as aes."""
    is_in_no_level = not is_compiled_in(feature, "x86-64-v4")
    return level is not None and (is_in_no_level or is_compiled_in(feature, f"x86-64-v{level}"))


def _stand_in(scanned: Object, member: str | None, name: str, address: int = 0) -> Function:
    """For a finding that is about no function of the scan. Reports and allow files use its name."""
    return Function(scanned.path, name, "0" * 16, address, member=member, section=name, symbol=name)


def _note(scanned: Object, member: str | None, level: int) -> Finding:
    reach, why = "unguarded", "Its ISA-needed note makes ld.so refuse it on a CPU below that level."
    if level <= scanned.lowest_level:
        reach = "guarded"
        why = f"The loader picks this file only on CPUs of x86-64-v{scanned.lowest_level} or more."
    function = _stand_in(scanned, member, _NOTE)
    return Finding(_ISA_NEEDED, function, 0, f"x86-64-v{level}", reach, (_NOTE,), why)
