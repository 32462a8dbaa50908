"""Runs the core over an inventory and assembles the Scan."""

import os
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Protocol

from avxkit.binary import native
from avxkit.binary.debug_files import with_debug_symbols
from avxkit.binary.features import WIDTHS, needs_avx512_or_amx
from avxkit.binary.kinds import LTO_OBJECT, Kind, bundle_kind, for_other_cpu
from avxkit.binary.loader import Binary
from avxkit.binary.native import CodeFile
from avxkit.binary.runtimes import is_system_runtime
from avxkit.console.errors import AvxkitError, reporting_os_errors
from avxscan.model import Finding, Function, Object, Scan
from avxscan.targets.inventory import Inventory, ScanRequest
from avxscan.targets.listing import Omissions

FORBIDDEN_FEATURE = "forbidden-feature"
_FOREIGN_ARCHIVE = for_other_cpu(
    "an archive with no x86-64 machine code (ARM or 32-bit objects, for example)"
)
_UNKNOWN_ARCHIVE = Kind(
    "an archive of objects that are in no known format (Go's, for example)",
    "Scan what is linked.",
    hides_code=True,
)


class _BadArguments(AvxkitError, TypeError):
    """A caller may take it as a mistake in the call, or as bad input such as an empty glob."""


def scan(
    *targets: str | os.PathLike[str],
    pid: int | None = None,
    deps: bool = True,
    sysroot: str | os.PathLike[str] | None = None,
    lint: bool = False,
) -> Scan:
    """Scan binaries, archives, images and directories, or the running process `pid`.

    `deps` includes the libraries that ld.so would load, from under `sysroot` if given.
    `lint` fills `Scan.findings`. Raises AvxkitError if a target itself cannot be scanned;
    trouble with any other file goes into `Scan.missing` or `Scan.unscanned`.
    """
    if bool(targets) == (pid is not None) or (pid is not None and sysroot is not None):
        raise _BadArguments("scan() takes either targets, with an optional sysroot, or a pid.")
    if not isinstance(pid, int | None):
        raise _BadArguments(f"pid is {pid!r}. Give it as an int.")
    root = None if sysroot is None else _path(sysroot)
    with reporting_os_errors():
        return run_scan(ScanRequest(list(map(_path, targets)), pid, deps, root), lint=lint)


def _path(argument: str | os.PathLike[str]) -> str:
    try:
        return os.fsdecode(os.fsencode(argument))
    except (TypeError, UnicodeError):
        raise _BadArguments(f"{argument!r} is not a path. Give each as a str or Path.") from None


class Observer(Protocol):
    """Sees each file while it is on disk, which an unpacked one is only during its scan."""

    def before_scan(self, binary: Binary, code_file: CodeFile) -> None: ...
    def after_scan(
        self, binary: Binary, code_file: CodeFile, findings: Sequence[Finding]
    ) -> None: ...


class Hinter:
    """Picks the functions that are worth a hint: those that a report of `top` rows may show.

    A file from an archive is gone by the end of a scan, so each file is asked in its turn.
    """

    def __init__(
        self, top: int | None = None, rank: Callable[[Function], float] = lambda f: f.ratio
    ) -> None:
        self._top, self._rank = top, rank
        self._best: list[float] = []

    def leading(self, functions: list[Function]) -> list[Function]:
        """Those of a file's functions that are among the top so far."""
        if self._top is None:
            return functions
        self._best = sorted([*self._best, *map(self._rank, functions)], reverse=True)[: self._top]
        return [f for f in functions if self._best and self._rank(f) >= self._best[-1]]


def run_scan(
    request: ScanRequest,
    *,
    lint: bool = False,
    forbidden: Collection[str] = (),
    hinter: Hinter | None = None,
    observer: Observer | None = None,
) -> Scan:
    """Each function's first use of each `forbidden` feature or width becomes a finding."""
    inventory, watch = Inventory(request), [name for name in forbidden if name not in WIDTHS]
    omissions, leading = inventory.omissions, (hinter or Hinter()).leading
    objects: list[Object] = []
    functions: list[Function] = []
    findings: list[Finding] = []
    undecoded: list[Function] = []

    def scanned(binary: Binary, code_file: CodeFile) -> native.Scan:
        code_file.keep_analysis()
        if observer:
            observer.before_scan(binary, code_file)
        return code_file.scan(watch=watch, lint=lint)

    def add(binary: Binary, bare: CodeFile) -> None:
        code_file = with_debug_symbols(bare, binary.inner_path, binary.root)
        result = scanned(binary, code_file)
        # Debug files are large, so one is fetched only when there is something for it to name.
        reported = chain(_listed(result), (finding.function for finding in result.findings))
        if code_file is bare and any(function.symbol is None for function in reported):
            code_file = inventory.with_downloaded_symbols(binary, bare)
            result = result if code_file is bare else scanned(binary, code_file)
        if result.foreign_members and not result.function_count:
            return omissions.pass_over(binary, _kind_of_archive(result))
        for member, _, what in result.foreign_members:
            omissions.unscanned[f"{binary.path}({member})"] = f"it is {what}."
        if bundle := bundle_kind(binary.file):
            omissions.leave_unread(binary, bundle)
        summary = Object(
            path=binary.path,
            format=code_file.format,
            build_id=code_file.build_id,
            soname=code_file.soname,
            needed_by=binary.needed_by,
            function_count=result.function_count,
            instructions=result.instructions,
            undecoded_bytes=result.undecoded_bytes,
            has_debug_file=code_file is not bare,
            is_system_runtime=is_system_runtime(binary, code_file.soname),
            needed_level=code_file.needed_level,
            lowest_level=binary.lowest_level,
            features=tuple(result.features),
            sha256=_sha256(binary.file) if request.with_digests else None,
        )
        wide, found = _rows(binary, result, forbidden)
        hinted = hinting(code_file, [*leading(wide), *(finding.function for finding in found)])
        found = [finding._replace(function=hinted(finding.function)) for finding in found]
        if observer:
            observer.after_scan(binary, code_file, found)
        objects.append(summary)
        functions.extend(map(hinted, wide))
        findings.extend(found)
        undecoded.extend(hinted(to_function(each, binary)) for each in result.undecoded)

    inventory.visit(add)
    if not objects:
        raise _nothing_scanned(omissions)
    return Scan(
        # A later target may load on any CPU what an earlier one loads only on some.
        objects=tuple(o._replace(lowest_level=inventory.lowest_levels[o.path]) for o in objects),
        functions=tuple(sorted(functions, key=lambda f: (-f.ratio, -f.zmm, -f.ymm))),
        findings=tuple(findings),
        undecoded=tuple(undecoded),
        missing=omissions.missing,
        unscanned=omissions.unscanned,
        passed_over=dict(omissions.passed_over.most_common()),
    )


def hinting(code_file: CodeFile, wanted: list[Function]) -> Callable[[Function], Function]:
    """Has the core work out the hints of `wanted`. Returns what gives a function its hint."""
    addresses = list({function.address for function in wanted if function.symbol is None})
    hints = dict(zip(addresses, code_file.hints(addresses), strict=True))
    return lambda f: f._replace(hint=hint) if (hint := hints.get(f.address)) else f


def _sha256(file: str) -> str:
    import hashlib
    import mmap

    with open(file, "rb") as stream, mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as content:
        return hashlib.sha256(content).hexdigest()


def _listed(result: native.Scan) -> Iterator[native.Function]:
    return map(result.function, range(result.listed))


def _kind_of_archive(result: native.Scan) -> Kind:
    """From why each member of an archive without x86-64 ELF code could not be scanned."""
    causes = {cause for _, cause, _ in result.foreign_members}
    if "Lto" in causes:
        return LTO_OBJECT
    return _FOREIGN_ARCHIVE if causes <= {"OtherCpu", "OtherPlatform"} else _UNKNOWN_ARCHIVE


def _rows(
    binary: Binary, result: native.Scan, forbidden: Collection[str]
) -> tuple[list[Function], list[Finding]]:
    wide: list[Function] = []
    findings: list[Finding] = []
    for found in _listed(result):
        function = to_function(found, binary)
        if function.ratio or needs_avx512_or_amx(function.features):
            wide.append(function)
        for feature, address in sorted(found.first_use.items() if forbidden else ()):
            if feature in forbidden:
                findings.append(Finding(FORBIDDEN_FEATURE, function, address, feature))
    for hit in result.findings:
        findings.append(Finding(hit.rule, to_function(hit.function, binary), hit.address, None))
    return wide, findings


def to_function(found: native.Function, binary: Binary) -> Function:
    """A scan may keep a great many, so equal values are shared."""
    name, symbol = found.name, found.symbol
    return Function(
        object=binary.path,
        member=found.member or binary.member,
        section=found.section and sys.intern(found.section),
        name=name,
        symbol=name if symbol == name else symbol,
        aliases=tuple(found.aliases),
        ifunc=found.ifunc,
        address=found.address,
        size=found.size,
        fingerprint=found.fingerprint,
        instructions=found.instructions,
        ymm=found.ymm,
        zmm=found.zmm,
        heavy=found.heavy,
        license=found.license,
        features=_shared(*found.features),
    )


@cache
def _shared(*features: str) -> tuple[str, ...]:
    return features


def _nothing_scanned(omissions: Omissions) -> AvxkitError:
    causes = [f"{path}: {cause}" for path, cause in omissions.unscanned.items()]
    kinds = ", ".join(f"{kind} ({count:,})" for kind, count in omissions.passed_over.most_common())
    found = f" Skipped: {kinds}." if kinds else ""
    return AvxkitError(
        "\n".join([f"found no x86-64 code to scan.{found} Check the target.", *causes])
    )
