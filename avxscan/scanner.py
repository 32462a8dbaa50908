"""Runs the core over an inventory and assembles the Scan."""

import os
import sys
from collections.abc import Callable, Collection, Iterable
from functools import cache
from itertools import chain

from avxkit.binary import native
from avxkit.binary.debug_files import with_debug_symbols
from avxkit.binary.features import WIDTHS
from avxkit.binary.kinds import LTO_OBJECT, Kind, bundle_kind, for_other_cpu
from avxkit.binary.loader import Binary
from avxkit.binary.native import CodeFile
from avxkit.binary.runtimes import is_system_runtime
from avxkit.console.errors import AvxkitError, reporting_os_errors
from avxscan.model import Finding, Function, Object, Scan
from avxscan.targets.inventory import Inventory, ScanRequest

SORT_KEYS: dict[str, Callable[[Function], float]] = {
    "ratio": lambda function: function.ratio,
    "count": lambda function: function.ymm + function.zmm,
    "heavy": lambda function: function.heavy,
}
# A function that needs one of these is listed even if it has no wide instruction.
_LISTED_THOUGH_NARROW = ("avx512", "avx10", "amx")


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


def run_scan(
    request: ScanRequest,
    *,
    lint: bool = False,
    forbidden: Collection[str] = (),
    observer: Callable[[Binary, CodeFile, Object, list[Finding]], None] | None = None,
) -> Scan:
    """Each function's first use of each `forbidden` feature or width becomes a finding.

    `observer` sees each file while it is on disk, which an unpacked one is only during its scan.
    """
    watch, rank = [name for name in forbidden if name not in WIDTHS], SORT_KEYS[request.sort]
    objects: list[Object] = []
    functions: list[Function] = []
    findings: list[Finding] = []
    undecoded: list[Function] = []
    best_ranks: list[float] = []
    failed_servers: set[str] = set()

    def scanned(code_file: CodeFile) -> native.Scan:
        code_file.keep_analysis()
        return code_file.scan(watch=watch, lint=lint)

    def leading(wide: list[Function]) -> list[Function]:
        """Those that are among the top so far, and so may be shown."""
        best_ranks[:] = sorted([*best_ranks, *map(rank, wide)], reverse=True)[: request.hinted]
        return [function for function in wide if best_ranks and rank(function) >= best_ranks[-1]]

    def add(binary: Binary, bare: CodeFile) -> None:
        result = scanned(code_file := with_debug_symbols(bare, binary.inner_path, binary.root))
        # Debug files are large, so one is fetched only when there is something for it to name.
        reported = chain(_listed(result), (finding.function for finding in result.findings))
        if code_file is bare and any(function.symbol is None for function in reported):
            code_file = with_downloaded_symbols(bare, binary.path, failed_servers)
            result = result if code_file is bare else scanned(code_file)
        if result.foreign_members and not result.function_count:
            return inventory.pass_over(binary, _kind_of_archive(result))
        for member, _, what in result.foreign_members:
            inventory.unscanned[f"{binary.path}({member})"] = f"it is {what}."
        if bundle := bundle_kind(binary.file):
            inventory.pass_over(binary._replace(named=False), bundle)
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
            features=tuple(result.features),
            sha256=_sha256(binary.file) if request.with_digests else None,
        )
        wide, found = _rows(binary, result, forbidden)
        shown = wide if request.hinted is None else leading(wide)
        hinted = hinting(code_file, [*shown, *(finding.function for finding in found)])
        if observer:
            observer(binary, code_file, summary, found)
        objects.append(summary)
        functions.extend(map(hinted, wide))
        findings.extend(finding._replace(function=hinted(finding.function)) for finding in found)
        undecoded.extend(hinted(to_function(each, binary)) for each in result.undecoded)

    inventory = Inventory(request, add)
    inventory.visit_all()
    passed_over = dict(inventory.passed_over.most_common())
    if not objects:
        kinds = ", ".join(f"{kind} ({count:,})" for kind, count in passed_over.items())
        skipped = f" Skipped: {kinds}." if kinds else ""
        causes = "".join(f"\n{path}: {cause}" for path, cause in inventory.unscanned.items())
        raise AvxkitError(f"found no x86-64 code to scan.{skipped} Check the target.{causes}")
    return Scan(
        # Known only now: a later target may load on any CPU what an earlier one loads on some.
        objects=tuple(o._replace(lowest_level=inventory.lowest_levels[o.path]) for o in objects),
        functions=tuple(sorted(functions, key=lambda f: (-f.ratio, -f.zmm, -f.ymm))),
        findings=tuple(findings),
        undecoded=tuple(undecoded),
        missing=inventory.missing,
        unscanned=inventory.unscanned,
        passed_over=passed_over,
    )


def with_downloaded_symbols(code_file: CodeFile, path: str, failed_servers: set[str]) -> CodeFile:
    """The file as it is, unless a debuginfod server has its debug file."""
    if not (code_file.build_id and os.environ.get("DEBUGINFOD_URLS")):
        return code_file
    from avxkit.binary import debuginfod

    return debuginfod.with_symbols(code_file, path, failed_servers)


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


def _listed(result: native.Scan) -> Iterable[native.Function]:
    return map(result.function, range(result.listed))


def _kind_of_archive(result: native.Scan) -> Kind:
    """From why each member of an archive without x86-64 ELF code could not be scanned."""
    causes = {cause for _, cause, _ in result.foreign_members}
    if "Lto" in causes:
        return LTO_OBJECT
    if causes <= {"OtherCpu", "OtherPlatform"}:
        what = "an archive with no x86-64 machine code (ARM or 32-bit objects, for example)"
        return for_other_cpu(what)
    what = "an archive of objects that are in no known format (Go's, for example)"
    return Kind(what, "Scan what is linked.", hides_code=True)


def _rows(
    binary: Binary, result: native.Scan, forbidden: Collection[str]
) -> tuple[list[Function], list[Finding]]:
    wide: list[Function] = []
    findings: list[Finding] = []
    for found in _listed(result):
        function = to_function(found, binary)
        if function.ratio or any(f.startswith(_LISTED_THOUGH_NARROW) for f in function.features):
            wide.append(function)
        for feature, address in sorted(found.first_use.items() if forbidden else ()):
            if feature in forbidden:
                findings.append(Finding("forbidden-feature", function, address, feature))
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
