"""The scan: what a set of binaries holds. Every report and the gate read this.

These are named tuples because a dataclass takes over a millisecond to define, at every start.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeVar

if TYPE_CHECKING:
    from avxkit.binary.source_lines import Source

SCHEMA = 1
"""The version of a Scan as JSON."""
_Item = TypeVar("_Item")
_Key = TypeVar("_Key")


class Object(NamedTuple):
    """One scanned file."""

    path: str
    """A file inside an archive is ARCHIVE/MEMBER."""
    format: str = "elf"
    """elf, pe or macho."""
    build_id: str | None = None
    soname: str | None = None
    needed_by: str | None = None
    """The path of the object that first asked for it. None for a target or a plugin."""
    function_count: int = 0
    instructions: int = 0
    undecoded_bytes: int = 0
    has_debug_file: bool = False
    """Its names came from a separate file, which another machine may lack."""
    is_system_runtime: bool = False
    """It is the system's own copy of a C or C++ runtime library."""
    needed_level: int | None = None
    """The x86-64 level below which ld.so refuses it, by its ISA-needed note."""
    lowest_level: int = 1
    """Above 1 if only CPUs of that level or more load it: a library in glibc-hwcaps, a file of an
    amd64/v3 image, or the x86_64h part of a universal file."""
    features: tuple[str, ...] = ()
    """All that its code uses past baseline x86-64, guarded or not."""
    needs: str | None = None
    """With a gate, the lowest level that covers its unguarded code, such as `x86-64-v3`. None if it
    has only unknown findings, which may need any level."""
    compiled_for: str | None = None
    """With a gate, the level that all of it was compiled for, if that shows."""
    answer: str | None = None
    """With --cpu, whether its own code runs there: `runs`, `crashes` or `unknown`."""
    sha256: str | None = None
    """Of the file. Only --tested needs it."""


class Function(NamedTuple):
    """One function, with its counts of instructions."""

    object: str
    """The path of its Object."""
    name: str
    """Demangled, or sub_<hex address>."""
    fingerprint: str
    address: int = 0
    size: int = 0
    member: str | None = None
    """The archive member that holds it."""
    section: str | None = None
    symbol: str | None = None
    aliases: tuple[str, ...] = ()
    ifunc: str | None = None
    """The public name of the IFUNC that this is a variant of."""
    instructions: int = 0
    ymm: int = 0
    zmm: int = 0
    heavy: int = 0
    license: int = 0
    features: tuple[str, ...] = ()
    hint: str | None = None
    """For a function with no symbol: what it probably is, by the evidence in its file."""

    @property
    def ratio(self) -> float:
        """The share of its instructions that are wide."""
        return (self.ymm + self.zmm) / max(self.instructions, 1)


class Finding(NamedTuple):
    """A broken rule, at the address of an instruction."""

    rule: str
    function: Function
    address: int
    feature: str | None
    reach: str | None = None
    """`unguarded`, `guarded`, `tested` or `unknown`. None for the linter's findings."""
    path: tuple[str, ...] | None = None
    """The functions from an entry to this one, as far as they were found."""
    why: str | None = None
    source: "Source | None" = None
    fails: bool = True
    """False where --cpu, --unguarded or --new-only lets it pass."""
    is_known: bool = False
    """With --new-only: the old build had it too."""
    cause: str | None = None
    """If it is unknown: what could not be followed. Many findings may share one cause."""

    @property
    def place(self) -> tuple[Function, str, int]:
        """Equal for all the features of one function, but not for two findings of the linter."""
        return self.function, self.rule, 0 if self.feature else self.address


class Scan(NamedTuple):
    """The result of `avxscan.scan`."""

    objects: tuple[Object, ...]
    functions: tuple[Function, ...]
    """Those that are wide or need AVX-512 or AMX, by falling ratio."""
    findings: tuple[Finding, ...]
    undecoded: tuple[Function, ...]
    """The functions that hold bytes which could not be decoded."""
    missing: Mapping[str, str]
    """The name of each library that was not found, and the path of an object that needs it."""
    unscanned: Mapping[str, str]
    """The path of each file that may hold code but was not read, and the cause."""
    passed_over: Mapping[str, int]
    """How many files of each other kind the directories and archives held."""
    cpu: str | None = None
    """The CPU that --cpu asked about."""
    answer: str | None = None
    """With --cpu, the worst of its objects' answers. A scan with gaps is never `runs`."""

    @property
    def is_complete(self) -> bool:
        return not (self.missing or self.unscanned or self.undecoded)


def library_name(path: str) -> str:
    """A file's name without its version, which an upgrade changes."""
    return re.split(r"\.so\b|-\d", os.path.basename(path))[0]


def loading_chain(path: str, needed_by: Mapping[str, str | None]) -> list[str]:
    """The files that bring a library in, from the target down to the library itself."""
    chain = [path]
    while (user := needed_by.get(chain[0])) and user not in chain:
        chain.insert(0, user)
    return chain


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> defaultdict[_Key, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
