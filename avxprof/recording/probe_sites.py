"""Where to put uprobes so that they fire once for each call of a function, and do it no harm.

Linux 6.1 and 6.16 take some VEX instructions for the jump or nop with the same opcode byte, and
emulate that in their place: the program then computes wrong results, with no error.
"""

import mmap
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from avxkit.binary import native
from avxkit.binary.debug_files import with_debug_symbols
from avxkit.binary.native import Line
from avxkit.console.errors import AvxkitError

_UNSAFE_ENCODING = re.compile(
    rb"""[\x64-\x67\xf2\xf3\x40-\x4f]*   # After any harmless prefixes:
    (?: [\xc4\xc5\x62\x8f\xd5]           # VEX, EVEX, XOP and REX2.
      | [\x41\x49]\x90                   # xchg with r8, which has the opcode of nop.
      | [\xf0\x26\x2e\x36\x3e]           # lock and segments, on which the kernel sets no probe.
    )""",
    re.VERBOSE,
)
_BRANCH = re.compile(r"\b(?P<kind>j\w+|loop\w*|xbegin|call|ret)\b(?: (?P<target>0x[0-9a-f]+)$)?")
_NEAR_JUMP = re.compile(rb"(?:\xe9|\x0f[\x80-\x8f])(?=(....))", re.DOTALL)
_SHORT_JUMP_REACH = 130


def probe_offsets(path: Path, name: str) -> set[int]:
    """File offsets whose hits add up to the calls of all functions of that name in a file."""
    try:
        code_file = with_debug_symbols(native.CodeFile(path), str(path))
        entries = sorted(set(code_file.entry_offsets(name)))
        offsets: set[int] = set()
        for entry, location in zip(entries, code_file.locate(entries), strict=True):
            lines = _lines_from(code_file, location.address) if location else []
            if not (sites := lines and _sites(code_file, path, entry, lines)):
                raise AvxkitError(
                    f"--count cannot count {name} in {path}: it starts with a loop, or with an "
                    "instruction that a uprobe may corrupt, and no other is sure to run once for "
                    "each call. Count the function that calls it."
                )
            offsets.update(entry + site.address - lines[0].address for site in sites)
        return offsets
    except native.CodeFileError as error:
        raise AvxkitError(f"cannot scan {path}: {error}") from None


def _sites(
    code_file: native.CodeFile, path: Path, entry: int, lines: Sequence[Line]
) -> Sequence[Line]:
    """The first safe instruction of the entry block, or else every way out."""
    joins = set(_jump_targets(lines))
    if lines[0].address not in joins and _is_safe(lines[0]):
        return lines[:1]
    side_entries = _side_entries(code_file, path, entry, lines)
    for line in lines:
        if line.address in joins or line.address in side_entries or line.loop_depth:
            break
        if _is_safe(line):
            return [line]
        if _BRANCH.search(line.text) or not _is_decoded(line):
            break
    return [] if side_entries else _exits(lines)


def _exits(lines: Sequence[Line]) -> Sequence[Line]:
    """The returns and tail calls, or none if there may be another way out."""
    inside = range(lines[0].address, _end(lines))
    exits, runs_off_the_end = [], True
    for line in lines:
        if not _is_decoded(line):
            return []
        branch = _BRANCH.search(line.text)
        kind, target = branch.groups() if branch else (None, None)
        if "nop" not in line.text:
            runs_off_the_end = kind not in ("ret", "jmp", "call") and line.text != "ud2"
        stays = target is not None and int(target, 16) in inside
        if kind == "ret" or (kind == "jmp" and not stays and (target or line.target)):
            exits.append(line)
        elif kind == "call":
            # A subroutine within the function has a `ret` of its own.
            if stays and int(target or "0", 16) != inside.start:
                return []
        elif kind and not stays:
            return []
    return exits if all(map(_is_safe, exits)) and not runs_off_the_end else []


def _side_entries(
    code_file: native.CodeFile, path: Path, entry: int, lines: Sequence[Line]
) -> set[int]:
    """Where other functions jump into the middle of this one, as glibc's assembly often does."""
    start, end = lines[0].address, _end(lines)
    middle = range(start + 1, end)
    sources = [*range(max(start - _SHORT_JUMP_REACH, 0), start)]
    sources += range(end, end + _SHORT_JUMP_REACH)
    # Decoding the whole file would be slow, so first look for bytes that could be such a jump.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for jump in _NEAR_JUMP.finditer(content):
            after = jump.end(1) - entry + start
            if after + int.from_bytes(jump[1], "little", signed=True) in middle:
                sources.append(max(after - 1, 0))
    targets: set[int] = set()
    decoded = [range(start, end)]
    for source in sources:
        if not any(source in function for function in decoded):
            for other in code_file.listings(address=source):
                decoded.append(range(other.function.address, _end(other.lines)))
                targets.update(_jump_targets(other.lines))
    return {target for target in targets if target in middle}


def _lines_from(code_file: native.CodeFile, address: int) -> list[Line]:
    listings = code_file.listings(address=address)
    return next((x.lines for x in listings if x.lines and x.lines[0].address == address), [])


def _jump_targets(lines: Sequence[Line]) -> Iterator[int]:
    for line in lines:
        if (branch := _BRANCH.search(line.text)) and branch["target"] and branch["kind"] != "call":
            yield int(branch["target"], 16)


def _is_safe(line: Line) -> bool:
    return _is_decoded(line) and not _UNSAFE_ENCODING.match(line.encoding)


def _is_decoded(line: Line) -> bool:
    return not line.text.startswith("(")


def _end(lines: Sequence[Line]) -> int:
    return lines[-1].address + len(lines[-1].encoding)
