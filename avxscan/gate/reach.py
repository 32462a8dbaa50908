"""Keeps a summary of each file as it is scanned, and joins them into a verdict on each finding."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from avxkit.binary import native
from avxkit.binary.allow_file import CODE_FROM_DATA
from avxkit.binary.features import is_compiled_in
from avxkit.binary.loader import Binary
from avxkit.binary.runtimes import is_system_runtime, runtime_part
from avxscan.gate.sources import Sources
from avxscan.gate.variants import variant_levels
from avxscan.model import Finding, Function, Object, Scan

ISA_NEEDED = "isa-needed"
_NOTE = ".note.gnu.property"
_NOTE_WHY = "Its ISA-needed note makes ld.so refuse it on a CPU below that level."
_VARIANT_WHY = "The file has a twin for older CPUs, and what picks between them was not seen."


class _File(NamedTuple):
    binary: Binary
    summaries: native.Summaries
    libraries: list[str]
    is_unlinked: bool
    member_levels: list[tuple[str, int]]


class Examiner:
    """Follows a scan for a check. With nothing `forbidden`, it only finds source lines."""

    def __init__(self, forbidden: Collection[str], cpus: Sequence[native.Cpu]) -> None:
        self._forbidden, self._lineup = list(forbidden), native.Lineup(cpus)
        self._files: dict[str, _File] = {}
        self._sources: dict[str, Sources] = {}

    def before_scan(self, binary: Binary, code_file: native.CodeFile) -> None:
        if not self._forbidden or is_system_runtime(binary, code_file.soname):
            return
        libraries = [*code_file.needed, *code_file.filters, *code_file.auxiliaries]
        is_unlinked = code_file.kind in ("relocatable", "archive")
        imports = is_unlinked or not all(map(runtime_part, libraries))
        summaries = code_file.summaries(self._lineup, imports)
        file = _File(binary, summaries, libraries, is_unlinked, code_file.member_levels())
        self._files[binary.path] = file

    def after_scan(
        self, binary: Binary, code_file: native.CodeFile, findings: Sequence[Finding]
    ) -> None:
        # Addresses in the DWARF of a file that is not linked yet are ambiguous.
        if not findings or code_file.kind in ("relocatable", "archive"):
            return
        if is_system_runtime(binary, code_file.soname) and binary.needed_by:
            return
        sources = self._sources[binary.path] = Sources(binary, code_file)
        if binary.file != binary.path:
            # An unpacked file is gone before the verdicts are in, so take those it has on its own.
            addresses = [finding.address for finding in findings]
            if (file := self._files.get(binary.path)) and sources.has_any(addresses):
                alone = [(file.summaries, ((), False, True, binary.lowest_level))]
                ((_, _, verdicts),) = self._lineup.judge(alone, self._forbidden)
                addresses += [address for _, (address, *_) in verdicts]
            sources.keep(addresses)

    def conclude(self, scan: Scan) -> Scan:
        """The scan with a verdict on each finding and object, and with the notes' findings."""
        if not self._forbidden:
            return scan
        judged = [scanned for scanned in scan.objects if scanned.path in self._files]
        linked = self._linked(judged)
        results = self._lineup.judge(linked, self._forbidden)
        variants = variant_levels(scanned.path for scanned in judged)
        for scanned, (_, (libraries, *_)) in zip(judged, linked, strict=True):
            # ld.so loads what a plain file needs on any CPU, whatever its name.
            for number in libraries if scanned.path not in variants else ():
                variants.pop(judged[number].path, None)
        by_path = {scanned.path: result for scanned, result in zip(judged, results, strict=True)}
        verdicts = {path: dict(found) for path, (_, _, found) in by_path.items()}
        objects, findings = [], []
        for scanned in scan.objects:
            needs, is_throughout, found = by_path.get(scanned.path, (1, False, []))
            if scanned.path in variants:
                needs, is_throughout = 1, False
            file = self._files.get(scanned.path)
            notes = [(None, scanned.needed_level or 1), *(file.member_levels if file else ())]
            findings += [_note(scanned, member, level) for member, level in notes if level > 1]
            findings += [
                _mapping(scanned, member, address, path, why)
                for (member, _, _, feature), (address, reach, path, why) in found
                if feature == CODE_FROM_DATA and reach == "unknown"
            ]
            compiled_for = f"x86-64-v{needs}" if is_throughout else None
            needs = max(needs, *(level for _, level in notes))
            objects.append(scanned._replace(needs=f"x86-64-v{needs}", compiled_for=compiled_for))
        for finding in scan.findings:
            function, file = finding.function, self._files.get(finding.function.object)
            if finding.feature is None or file is None:
                findings.append(finding)
                continue
            member = None if function.member == file.binary.member else function.member
            section = function.section if file.is_unlinked else None
            use = (member, section, function.address, finding.feature)
            unjudged = (finding.address, "unknown", [function.name], "It could not be followed.")
            address, reach, path, why = verdicts[function.object].get(use, unjudged)
            if reach == "unguarded" and _is_meant_for(
                finding.feature, variants.get(function.object)
            ):
                reach, why = "unknown", _VARIANT_WHY
            cause = why if reach == "unknown" else None
            verdict = (address, finding.feature, reach, tuple(path), why)
            findings.append(Finding(finding.rule, function, *verdict, cause=cause))
        return scan._replace(objects=tuple(objects), findings=tuple(findings))

    def with_sources(self, scan: Scan, *, only_failing: bool) -> Scan:
        """The scan with a source line for each finding that has one."""

        def located(finding: Finding) -> Finding:
            sources = self._sources.get(finding.function.object)
            is_wanted = finding.rule != ISA_NEEDED and (finding.fails or not only_failing)
            if sources and is_wanted and (source := sources.at(finding.address)):
                return finding._replace(source=source)
            return finding

        return scan._replace(findings=tuple(map(located, scan.findings)))

    def _linked(
        self, objects: Sequence[Object]
    ) -> list[tuple[native.Summaries, tuple[list[int], bool, bool, int]]]:
        """A name may stand for several files, such as the copies in hwcaps folders."""
        by_name, by_user = defaultdict(list), defaultdict(list)
        for number, scanned in enumerate(objects):
            for name in {os.path.basename(scanned.path).lower(), (scanned.soname or "").lower()}:
                by_name[name].append(number)
            by_user[scanned.needed_by].append(number)
        linked = []
        for scanned in objects:
            file = self._files[scanned.path]
            names = [os.path.basename(name) for name in file.libraries]
            named = (number for name in names for number in by_name[name.lower()])
            libraries = sorted({*by_user[scanned.path], *named})
            # Files for Windows and macOS always need libraries that come only with those systems.
            has_unseen = scanned.format == "elf" and not all(
                by_name[name.lower()] or runtime_part(name) for name in names
            )
            place = (libraries, has_unseen, scanned.needed_by is None, scanned.lowest_level)
            linked.append((file.summaries, place))
        return linked


def _is_meant_for(feature: str, level: int | None) -> bool:
    """Its CPUs may have features that are in no level, such as aes."""
    is_in_no_level = not is_compiled_in(feature, "x86-64-v4")
    return level is not None and (is_in_no_level or is_compiled_in(feature, f"x86-64-v{level}"))


def _stand_in(scanned: Object, member: str | None, name: str, address: int = 0) -> Function:
    """For a finding that is about no function of the scan. Reports and allow files use its name."""
    return Function(scanned.path, name, "0" * 16, address, member=member, section=name, symbol=name)


def _mapping(
    scanned: Object, member: str | None, address: int, path: list[str], why: str
) -> Finding:
    function = _stand_in(scanned, member, path[-1], address)
    return Finding(CODE_FROM_DATA, function, address, None, "unknown", tuple(path), why, cause=why)


def _note(scanned: Object, member: str | None, level: int) -> Finding:
    function = _stand_in(scanned, member, _NOTE)
    if level <= scanned.lowest_level:
        why = f"The loader picks this file only on CPUs of x86-64-v{scanned.lowest_level} or more."
        return Finding(ISA_NEEDED, function, 0, f"x86-64-v{level}", "guarded", (_NOTE,), why)
    return Finding(ISA_NEEDED, function, 0, f"x86-64-v{level}", "unguarded", (_NOTE,), _NOTE_WHY)
