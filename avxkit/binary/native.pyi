"""The Rust core. Addresses are ELF virtual addresses; in a .o they are offsets in a section."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Literal, TypeAlias, final

_Width: TypeAlias = Literal["zmm", "ymm", "scalar"]

FEATURES: dict[str, int | None]
"""Every feature past baseline x86-64 that a scan can report, by its /proc/cpuinfo name, with the
level (2 to 4) that brings it in, or None if no level does."""

Cause: TypeAlias = Literal[
    "Damaged", "OtherCpu", "OtherPlatform", "Lto", "CoreDump", "Script", "Other"
]
"""Why a file cannot be read. OtherCpu is ELF for another CPU, and OtherPlatform is PE or Mach-O for
one. For annotations only."""

class CodeFileError(Exception):
    """The file is damaged, or is not x86-64 code. The message says what it is, not its path."""

    cause: Cause

@final
class Cpu:
    """A CPU, as `cpuid` shows it. `cpu_spec.parse` makes one from what a user types."""

    def __new__(cls, name: str, vendor: str, signature: int, flags: Sequence[str]) -> Cpu: ...

    name: str
    vendor: str
    """As in /proc/cpuinfo: GenuineIntel."""
    signature: int
    """Family, model and stepping, as leaf 1 gives them in eax."""
    flags: list[str]
    """What `cpuid` shows past baseline x86-64. Sorted."""
    lacks: list[str]
    """The FEATURES whose instructions do not run on it, and "ymm" and "zmm" if they do not."""

    @staticmethod
    def models() -> list[tuple[list[str], Cpu]]:
        """Every model and level, with all its names."""

    @staticmethod
    def host() -> Cpu | None:
        """None unless this machine is x86-64."""

    def changed(self, name: str, added: Sequence[str], removed: Sequence[str]) -> Cpu:
        """What an added feature needs comes with it, and what needs a removed one goes with it."""

@final
class Function:
    member: str | None
    """The archive member that holds it."""
    section: str | None
    """None in a file without section headers."""
    name: str
    """Demangled, or sub_<hex address>."""
    symbol: str | None
    aliases: list[str]
    """Its other names, demangled."""
    ifunc: str | None
    """The public name of the IFUNC that this is a variant of."""
    address: int
    size: int
    has_unwind_data: bool
    fingerprint: str
    instructions: int
    ymm: int
    zmm: int
    heavy: int
    license: int
    width: _Width
    features: list[str]
    """Sorted keys of FEATURES."""
    first_use: dict[str, int]
    """The address of the first instruction with each feature, and with "ymm" and "zmm"."""
    undecoded_bytes: int

@final
class Finding:
    rule: str
    address: int
    function: Function

@final
class Scan:
    functions: list[Function]
    """Those that are wide, need AVX-512 or AMX, or use a watched feature, in address order."""
    undecoded: list[Function]
    """Those that hold bytes which could not be decoded."""
    findings: list[Finding]
    features: list[str]
    """All that any function needs, listed or not. Sorted."""
    function_count: int
    instructions: int
    undecoded_bytes: int
    foreign_members: list[tuple[str, Cause, str]]
    """Archive members that were not scanned: the name, why not, and what it is."""
    listed: int
    """The length of `functions`."""

    def function(self, index: int) -> Function:
        """One of `functions`, without a copy of them all."""

@final
class Line:
    address: int
    encoding: bytes
    text: str
    """Intel syntax. Undecodable bytes read "(bad)", and embedded tables "(data)"."""
    target: str | None
    """The name of the function that it calls or jumps to."""
    width: _Width
    heavy: bool
    features: list[str]
    """The keys of FEATURES that it needs."""
    loop_depth: int
    """How many loops hold it."""

@final
class Listing:
    function: Function
    lines: list[Line]
    loops: list[tuple[int, int]]
    """The addresses of the first and last instruction of each loop."""

@final
class CallInstruction:
    """A call, or the jump of a tail call. With neither target nor symbol, a pointer decides."""

    address: int
    end: int
    target: int | None
    """Where it goes in the same file, unless that is a PLT stub."""
    symbol: str | None
    """The name that the dynamic linker binds it to, through the PLT or the GOT."""
    is_direct: bool
    """It holds an address, if only that of a stub."""

    def enters(self, symbol: str | None, address: int | None) -> bool:
        """Whether it goes straight to a function. Give an address only for one in the same file."""

@final
class Route:
    tail_calls: list[tuple[int, CallInstruction]]
    """Each jump with the index of its file, outermost first, as far as there is only one way."""
    proven: bool
    """False if it passes through a function pointer, or a file that is not at hand."""

@final
class SourceLine:
    function: str | None
    """Demangled."""
    path: str
    """As the compiler saw it."""
    line: int
    """0 where the compiler merged code from several lines."""
    column: int

@final
class SourceLines:
    """The DWARF of a binary or of its separate debug file. Damage raises CodeFileError."""

    def __new__(cls, path: str | PathLike[str], supplementary: str | Path | None) -> SourceLines:
        """`supplementary` is where the file that `supplementary_file` names was found."""

    def unit_at(self, address: int) -> tuple[str | None, str | None]:
        """The name of the compile unit that holds an address, and its compiler with its flags."""

    def at(self, address: int) -> list[SourceLine]:
        """Where the address is, then each call by which it was inlined. Empty if unknown."""

@final
class CodeFile:
    """An ELF, PE or Mach-O file, or an archive. Methods free the GIL, and raise CodeFileError."""

    def __new__(cls, source: str | PathLike[str] | bytes) -> CodeFile:
        """Map the file at a path, or take the contents of one. Raises CodeFileError or OSError."""

    kind: Literal["executable", "shared", "relocatable", "archive", "debug"]
    """A PIE is an executable. A debug file has had its code taken out, and cannot be scanned."""
    format: Literal["elf", "pe", "macho"]
    appended_at: int | None
    """In a PE file, the offset of what follows its sections."""
    build_id: str | None
    debuglink: tuple[str, int] | None
    """The file name and CRC-32 in .gnu_debuglink."""
    has_symtab: bool
    interpreter: str | None
    soname: str | None
    needed: list[str]
    filters: list[str]
    """DT_FILTER: libraries whose definitions take the place of this one's."""
    auxiliaries: list[str]
    """DT_AUXILIARY: the same, but they may be absent. Also weak and delay-loaded libraries."""
    auditors: list[str]
    """DT_AUDIT and DT_DEPAUDIT, each a list with colons."""
    rpath: str | None
    runpath: str | None
    nodeflib: bool
    """DF_1_NODEFLIB: ld.so skips the default directories for this file's libraries."""
    needed_level: int | None
    """The x86-64 level (1 to 4) below which ld.so refuses the file, by its ISA-needed note."""

    @staticmethod
    def thin_members(archive: bytes) -> list[str]:
        """The paths that a thin archive lists. Relative ones start from the archive's folder."""

    def with_debug_file(self, path: str | PathLike[str]) -> CodeFile:
        """The same file, with the symbols of its debug file. Their build ids must agree."""

    def haswell_part(self) -> CodeFile | None:
        """The x86_64h part of a universal file that has a plain x86_64 part too."""

    def scan(self, *, watch: Sequence[str] = (), lint: bool = False) -> Scan:
        """Decode all code, on every CPU. `watch` names more FEATURES that get a function listed."""

    def listings(self, *, name: str | None = None, address: int | None = None) -> list[Listing]:
        """Disassemble the functions that hold `address`, or go by `name`.

        A name is a raw or demangled symbol, one of its `short_names`, or an IFUNC's public name.
        """

    def function_at(self, address: int) -> Function | None:
        """The function that holds an address. Not for archives."""

    def code_between(self, start: int, end: int) -> bytes:
        """Cut short where its section ends. Not for archives."""

    def call_ending_at(self, address: int) -> CallInstruction | None:
        """The call whose return address this is. Not for archives."""

    def keep_analysis(self) -> None:
        """Analyze the file now, so that a scan and the questions after it share the work."""

    def hints(self, addresses: Sequence[int]) -> list[str | None]:
        """What the function that holds each address probably is, if it has no name.

        Ask for all at once, since a call may take a pass over the code. Unlinked code gets none.
        """

    def summaries(self, lineup: Lineup, imports: bool) -> Summaries:
        """For `Lineup.judge`. Without `imports`, calls into other files are left out."""

    def member_levels(self) -> list[tuple[str, int]]:
        """The members of an archive that have an ISA-needed note, with its level."""

    def imports(self) -> list[str]:
        """The symbols that it needs from libraries. Not for archives."""

    def defines(self, name: str) -> bool:
        """Whether a function has this raw symbol. Not for archives."""

@final
class Summaries:
    """What leads to what in a file, and past which CPU checks. It outlives the file."""

Reach: TypeAlias = Literal["unguarded", "guarded", "unknown"]
"""For annotations only."""
_Use: TypeAlias = tuple[str | None, str | None, int, str]
"""An archive member, the section if the file is not linked, a function's address, a feature."""
_Verdict: TypeAlias = tuple[int, Reach, list[str], str]
"""The instruction that it is about, the verdict, the path from an entry, and the reason."""

_Place: TypeAlias = tuple[Sequence[int], bool, bool, int]
"""The indexes of a file's libraries, whether it needs one that was not scanned, whether it is a
target, and the lowest level on which it is loaded."""

@final
class Lineup:
    """The CPUs that the gate is asked about."""

    def __new__(cls, asked: Sequence[Cpu]) -> Lineup: ...
    def judge(
        self, files: Sequence[tuple[Summaries, _Place]], asked: Sequence[str]
    ) -> list[tuple[int, bool, list[tuple[_Use, _Verdict]]]]:
        """Whether these CPUs can get to the `asked` features and widths that they lack.

        For each file come the level that it needs, whether most of its vector code is unguarded
        AVX, and its verdicts. Where it makes data executable, the feature is "code-from-data".
        """

def route(
    files: Sequence[CodeFile],
    file: int,
    call: CallInstruction,
    goal: tuple[int | None, int | None, str | None],
) -> Route | None:
    """How a call in `files[file]` reaches a function with no frame in between, if it can.

    `goal` is the function's index in `files`, its address and its symbol, as far as they are known.
    """

def supplementary_file(path: str | PathLike[str]) -> Path | None:
    """The name of the file to which dwz has moved the DWARF that this one shares with others."""

def identify(head: bytes) -> tuple[Cause, str] | None:
    """From a file's first 2 KiB: why the core cannot read it, and what it is ("a script").

    None for a file that the core reads, even a damaged or empty one. It knows the kinds of file
    that run or are linked. Containers, such as zip, are Other.
    """

def demangle(symbol: str) -> str:
    """A C++ or Rust symbol as its source spells it. Any other name is returned as it is."""

def short_names(symbol: str) -> list[str]:
    """Demangled with no parameters or return type, then with no template arguments either."""

def outline(name: str) -> str:
    """For a narrow column: `void ns::sort<int>(int*) const` gives `ns::sort<>`."""

def source_name(name: str) -> str:
    """As a call spells it: `int ns::Box<T>::f(int) const`, `f.isra.0` and `f@V1` give `f`."""

def without_brackets(name: str) -> str:
    """Without template arguments, parameters, and tags such as `[abi:cxx11]`."""
