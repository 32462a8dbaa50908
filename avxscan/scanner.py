"""Runs the core over an inventory and assembles the Scan."""

import dataclasses
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from functools import cache, partial
from itertools import chain
from typing import NamedTuple, Protocol

from avxkit.binary import native
from avxkit.binary.debug_files import with_debug_symbols
from avxkit.binary.debuginfod import Debuginfod
from avxkit.binary.features import WIDTHS, needs_avx512_or_amx
from avxkit.binary.kinds import LTO_OBJECT, Kind, bundle_kind, for_other_cpu
from avxkit.binary.loader import Binary
from avxkit.binary.native import CodeFile, CodeFileError
from avxkit.binary.runtimes import is_system_runtime
from avxkit.console.errors import AvxkitError, reporting_os_errors
from avxkit.console.progress import Progress, wait_for
from avxscan.hints import Hinter
from avxscan.model import Finding, Function, Object, Scan
from avxscan.targets.inventory import Inventory, ScanRequest
from avxscan.targets.listing import Omissions

FORBIDDEN_FEATURE = "forbidden-feature"
_LARGE_BYTES = 16 << 20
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


class _Part(NamedTuple):
    """One object's share of a Scan."""

    object: Object
    functions: list[Function]
    findings: list[Finding]
    undecoded: list[Function]


def run_scan(
    request: ScanRequest,
    *,
    lint: bool = False,
    forbidden: Collection[str] = (),
    progress: Progress | None = None,
    hinter: Hinter | None = None,
    observer: Observer | None = None,
) -> Scan:
    """Each function's first use of each `forbidden` feature or width becomes a finding.

    `hinter` picks the functions that get a hint. By default all do.
    """
    inventory = Inventory(request, progress)
    omissions = inventory.omissions
    scan_build = partial(
        _scan_binary, Debuginfod(), lint, forbidden, omissions, hinter or Hinter(), observer
    )
    parts = []
    with closing(iter(inventory)) as binaries:
        for binary in binaries:
            try:
                is_large = os.path.getsize(binary.file) > _LARGE_BYTES
                for build, bare in inventory.open(binary):
                    work = partial(scan_build, build, bare)
                    if part := wait_for(work, inventory.show_progress) if is_large else work():
                        parts.append(_with_digest(part, build) if request.with_digests else part)
            except (CodeFileError, OSError) as error:
                omissions.fail(binary, error)
    if not parts:
        raise _nothing_scanned(omissions)
    functions = [function for part in parts for function in part.functions]
    return Scan(
        objects=tuple(
            # A later target may load on any CPU what an earlier one loads only on some.
            dataclasses.replace(part.object, lowest_level=inventory.lowest_levels[part.object.path])
            for part in parts
        ),
        functions=tuple(sorted(functions, key=lambda f: (-f.ratio, -f.zmm, -f.ymm))),
        findings=tuple(finding for part in parts for finding in part.findings),
        undecoded=tuple(function for part in parts for function in part.undecoded),
        missing=omissions.missing,
        unscanned=omissions.unscanned,
        passed_over=dict(omissions.passed_over.most_common()),
    )


def _scan_binary(
    debuginfod: Debuginfod,
    lint: bool,
    forbidden: Collection[str],
    omissions: Omissions,
    hinter: Hinter,
    observer: Observer | None,
    binary: Binary,
    bare: CodeFile,
) -> _Part | None:
    watch = [name for name in forbidden if name not in WIDTHS]

    def scanned(code_file: CodeFile) -> native.Scan:
        if observer:
            observer.before_scan(binary, code_file)
        return code_file.scan(watch=watch, lint=lint)

    code_file = with_debug_symbols(bare, binary.inner_path, binary.root)
    code_file.keep_analysis()
    result = scanned(code_file)
    # Debug files are large, so one is fetched only when there is something for it to name.
    reported = chain(_listed(result), (finding.function for finding in result.findings))
    if code_file is bare and any(function.symbol is None for function in reported):
        code_file = debuginfod.with_symbols(bare, binary.path)
        result = result if code_file is bare else scanned(code_file)
    if result.foreign_members and not result.function_count:
        omissions.pass_over(binary, _kind_of_archive(result))
        return None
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
    )
    part = _assemble(summary, binary, result, forbidden)
    hinter.add_hints(code_file, part.functions, part.findings)
    if observer:
        observer.after_scan(binary, code_file, part.findings)
    return part


def _with_digest(part: _Part, binary: Binary) -> _Part:
    import hashlib

    digest = hashlib.sha256()
    with open(binary.file, "rb") as stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    return part._replace(object=dataclasses.replace(part.object, sha256=digest.hexdigest()))


def _listed(result: native.Scan) -> Iterator[native.Function]:
    return map(result.function, range(result.listed))


def _kind_of_archive(result: native.Scan) -> Kind:
    """From why each member of an archive without x86-64 ELF code could not be scanned."""
    causes = {cause for _, cause, _ in result.foreign_members}
    if "Lto" in causes:
        return LTO_OBJECT
    return _FOREIGN_ARCHIVE if causes <= {"OtherCpu", "OtherPlatform"} else _UNKNOWN_ARCHIVE


def _assemble(
    summary: Object, binary: Binary, result: native.Scan, forbidden: Collection[str]
) -> _Part:
    part = _Part(summary, [], [], [to_function(found, binary) for found in result.undecoded])
    for found in _listed(result):
        function = to_function(found, binary)
        if function.ratio or needs_avx512_or_amx(function.features):
            part.functions.append(function)
        part.findings.extend(
            Finding(FORBIDDEN_FEATURE, function, address, feature)
            for feature, address in sorted(found.first_use.items() if forbidden else ())
            if feature in forbidden
        )
    part.findings.extend(
        Finding(hit.rule, to_function(hit.function, binary), hit.address, None)
        for hit in result.findings
    )
    return part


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
