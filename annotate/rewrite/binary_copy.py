"""A copy of a program that loads the runtime and has it mark some library calls."""

import difflib
import hashlib
import re
import stat
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import lief

from avxkit.binary.native import CodeFile, CodeFileError
from avxkit.console.errors import AvxkitError
from avxkit.console.files import is_stream, replacing
from avxkit.console.terminal import tell, warn
from avxsched.runtime.settings import shared_library
from avxsched.runtime.wrap import parse_names, segment_content

_ORIGIN = re.compile(r"\$ORIGIN\b|\$\{ORIGIN\}")


def write_marked_copy(program: Path, copy: Path, names: Sequence[str]) -> None:
    """Write `copy`, in which the runtime wraps the imported functions `names`."""
    symbols, runtime = parse_names(names), shared_library()
    mode = stat.S_IMODE(program.stat().st_mode)
    _check_destination(program, copy)
    binary = _parse(program)
    _check_imported(program, binary, symbols)

    entry, bindings = binary.entrypoint, _bindings(binary)
    _add_runtime(binary, symbols, runtime.name)
    _extend_search_path(binary, program.resolve().parent, copy.parent.resolve(), runtime.parent)
    _tell_versions_apart(binary)
    content = binary.write_to_bytes()
    if not (written := lief.ELF.parse(content)) or _bindings(written) != bindings:
        raise AvxkitError(f"LIEF cannot copy {program} faithfully; use `avxsched run --wrap` on it")
    if written.entrypoint != entry:
        content = _disown_debug_files(written, content)
        warn(f"the code in {copy} had to move, so the original's debug information does not fit it")

    with replacing(copy, mode & 0o777) as draft:
        draft.write_bytes(content)
    if mode & ~copy.stat().st_mode & (stat.S_ISUID | stat.S_ISGID):
        warn(
            f"{copy} is not setuid or setgid, as the original is. Before you make it so, "
            f"see that only root can change {runtime.parent}, from which it loads libraries"
        )
    tell(f"The copy needs {runtime}, there or in a system library folder.")


def _check_destination(program: Path, copy: Path) -> None:
    if copy.exists() and copy.samefile(program):
        raise AvxkitError(f"{copy} is the program itself; give the copy another name with -o")
    if copy.is_dir():
        raise AvxkitError(f"{copy} is a folder; give -o the name of the copy")
    if not is_stream(copy) and copy.exists() and copy.stat().st_size and not _is_program(copy):
        raise AvxkitError(f"{copy} exists and is not a program. Name another file, or remove it.")


def _is_program(path: Path) -> bool:
    try:
        return CodeFile(path).kind == "executable"
    except CodeFileError:
        return False


def _parse(program: Path) -> lief.ELF.Binary:
    # The core checks first, because LIEF reads a truncated file as an empty one.
    try:
        code_file = CodeFile(program)
    except CodeFileError as error:
        raise AvxkitError(f"{program}: {error}. Name a whole x86-64 program.") from None
    if code_file.kind != "executable":
        raise AvxkitError(f"{program} is not a program; name the program that loads or links it")
    if code_file.interpreter is None:
        raise AvxkitError(
            f"{program} is static and makes no library calls; annotate its source, "
            'and add "$(avxsched --runtime-object)" to its link command'
        )
    lief.logging.disable()
    binary = lief.ELF.parse(program)
    if binary is None:
        raise AvxkitError(f"LIEF cannot read {program}; use `avxsched run --wrap` on it instead")
    return binary


def _check_imported(program: Path, binary: lief.ELF.Binary, names: Sequence[str]) -> None:
    imports = {str(symbol.name) for symbol in binary.dynamic_symbols if symbol.shndx == 0}
    for name in names:
        if name not in imports:
            likely = difflib.get_close_matches(name, imports, n=1, cutoff=0.8)
            hint = f" Did you mean {likely[0]}?" if likely else ""
            raise AvxkitError(
                f"{program} calls no library function {name}.{hint} `nm -Du` lists those it calls. "
                "For calls that its libraries make, use `avxsched run --wrap`."
            )


def _bindings(binary: lief.ELF.Binary) -> Counter[tuple[object, ...]]:
    """What the dynamic linker is asked to fill in, apart from where."""
    return Counter(
        (relocation.type, symbol.name, str(symbol.symbol_version))
        for relocation in (*binary.dynamic_relocations, *binary.pltgot_relocations)
        if (symbol := relocation.symbol) is not None
    )


def _add_runtime(binary: lief.ELF.Binary, names: Sequence[str], library: str) -> None:
    # Left to itself, LIEF makes room for more program headers by moving all the code.
    binary.relocate_phdr_table(lief.ELF.Binary.PHDR_RELOC.SEGMENT_GAP)
    section = lief.ELF.Section(".avxsched")
    section.content = memoryview(segment_content(names))
    binary.add(section, loaded=True)
    if not binary.has_library(library):
        binary.add_library(library)


def _tell_versions_apart(binary: lief.ELF.Binary) -> None:
    """LIEF rebinds relocations by name, which would merge two versions of one function.

    The dynamic linker does not read past the NUL.
    """
    seen: Counter[str | bytes] = Counter()
    for symbol in binary.dynamic_symbols:
        name = symbol.name
        if name and seen[name]:
            symbol.name = f"{name!s}\0{seen[name]}"
        seen[name] += 1


def _extend_search_path(binary: lief.ELF.Binary, home: Path, new_home: Path, runtime: Path) -> None:
    """Let the copy find the runtime, and what the original finds relative to itself."""
    tags = lief.ELF.DynamicEntry.TAG
    # A new RUNPATH would switch an RPATH off.
    entry = binary.get(tags.RUNPATH) or binary.get(tags.RPATH)
    if not isinstance(entry, lief.ELF.DynamicEntryRunPath | lief.ELF.DynamicEntryRpath):
        binary.add(lief.ELF.DynamicEntryRunPath(str(runtime)))
        return
    folders = list(entry.paths)
    if new_home != home:
        folders += [_ORIGIN.sub(lambda _: str(home), folder) for folder in folders]
    entry.paths = list(dict.fromkeys([*folders, str(runtime)]))


def _disown_debug_files(binary: lief.ELF.Binary, content: bytes) -> bytes:
    """Keep profilers and debuggers from naming the moved code by the original's addresses."""
    note = binary.get(lief.ELF.Note.TYPE.GNU_BUILD_ID)
    link = binary.get_section(".gnu_debuglink")
    # LIEF does not write a changed note back.
    if note and (build_id := bytes(note.description)):
        content = content.replace(build_id, hashlib.shake_128(build_id).digest(len(build_id)), 1)
    if link:
        content = content[: link.offset] + bytes(link.size) + content[link.offset + link.size :]
    return content
