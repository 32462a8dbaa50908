"""The profile: what ran, already joined to the scan. All that draws or advises reads this."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from avxkit.host.machine import Host
from avxkit.host.slowdown import Slowdown

CodeClass = Literal["zmm", "ymm", "scalar", "unscanned"]
Source = Literal["license", "timer", "other"]
Cause = Literal["kernel", "jit", "missing"]

SOURCES: tuple[Source, ...] = ("license", "timer", "other")
CODE_CLASSES: tuple[CodeClass, ...] = ("zmm", "ymm", "scalar", "unscanned")
WIDE_CLASSES: tuple[CodeClass, ...] = ("zmm", "ymm")
BITS: Mapping[CodeClass, int] = {"zmm": 512, "ymm": 256}
CAUSES: tuple[Cause, ...] = ("kernel", "jit", "missing")

UNKNOWN = "[unknown]"
# The path of all code that was made at run time.
JIT = "[jit]"
# What perf calls such code, and the kernel's.
_JIT_PATH = re.compile(r"\[jit\]|\[anon|//|/memfd:|/dev/zero|/SYSV|/anon_huge|/tmp/perf-\d+\.map$")
_KERNEL_PATH = re.compile(r"\[(?!unknown|stack|heap)|.*(\.ko(\.(xz|zst|gz))?|/vmlinux[^/]*)$")


@dataclass(frozen=True, slots=True)
class Process:
    """One thread of one process."""

    host: Host
    pid: int
    tid: int
    name: str


@dataclass(frozen=True, slots=True)
class Object:
    """A mapped file, or a stand-in such as [kernel.kallsyms]."""

    path: str
    build_id: str | None
    scanned: bool
    """Its file was scanned. JIT and kernel code has none, yet its samples may have a class."""
    reason: str = field(default="", compare=False)
    """Why samples in it are unscanned, and the remedy, for people. Empty if not recorded."""


@dataclass(frozen=True, slots=True)
class Function:
    object: Object
    name: str
    symbol: str | None
    """The raw symbol, or None for a nameless function."""
    address: int | None
    """ELF address of its start, where known."""
    code_class: CodeClass
    """By its widest instruction."""
    license: int = 0
    hint: str | None = field(default=None, compare=False)
    """A guess at what a nameless function is."""


class SourceLine(NamedTuple):
    function: str | None
    file: str
    line: int

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


class Block(NamedTuple):
    """The basic block that a sample landed in."""

    license: int
    wide: int
    """How many of its instructions are ymm or zmm."""
    instructions: int


@dataclass(frozen=True, slots=True)
class Frame:
    function: Function
    address: int
    """In a scanned object, the ELF address of the sampled instruction or, for a caller, of the
    last byte of its call. Otherwise whatever perf reported."""
    spin: str | None = None
    """The lint rule of the spin loop that holds this address, if any."""
    lines: tuple[SourceLine, ...] = ()
    """Where the address is, then each call by which it was inlined: the last is in `function`.
    Only frames of wide stacks and of bursts have it, and only with debug information."""

    def __hash__(self) -> int:
        # Stacks are hashed all the time, and the address all but decides the rest.
        return self.address


@dataclass(frozen=True, slots=True)
class Stack:
    frames: tuple[Frame, ...]
    """Leaf first. Never empty."""
    code_class: CodeClass
    """The class of the samples that have this stack."""
    uncertain: bool = False
    """The leaf's callers may be missing or wrong."""
    block: Block | None = None
    """None if it is not recorded or not wide, and for license samples, which land late."""
    is_packed: bool = False
    """Its class is scalar, but the sampled block works on whole 128-bit vectors."""

    @property
    def function(self) -> Function:
        """That of the leaf."""
        return self.frames[0].function

    @property
    def block_license(self) -> int:
        return self.block.license if self.block else 0


@dataclass(frozen=True, slots=True)
class Samples:
    """One event's samples, as parallel columns of a few bytes a sample."""

    unit: str
    """Of the weights: ns, cycles or events."""
    stacks: Sequence[int]
    """Indexes into Profile.stacks."""
    processes: Sequence[int]
    """Indexes into Profile.processes."""
    cpus: Sequence[int]
    """-1 where the recording does not say."""
    times: Sequence[int]
    """Nanoseconds on the host's clock; 0 where the recording does not say."""
    weights: Sequence[int]
    throttled: float = 0.0
    """The share of the weights that makes up for times when the kernel throttled sampling."""
    running: float = 1.0
    """The share of the time for which a multiplexed counter ran. The weights allow for it."""


@dataclass(frozen=True, slots=True)
class BurstFunction:
    function: Function
    license: int
    """Of the block that was entered."""
    count: int
    """Entries in the whole recording, estimated from the times when it was watched."""
    per_second: float
    per_cpu_second: float | None = None
    at_least: float | None = None
    """Set if those three may be off by over a factor of 1.5: a lower bound for each CPU second."""

    @property
    def sure_part(self) -> float:
        """The share of the count that can be vouched for."""
        return 1 if self.at_least is None else self.at_least / (self.per_cpu_second or 1)


class Trial(NamedTuple):
    """Up to four breakpoints in one thread, each of which stayed until its first hit.

    Lengths are nanoseconds of the thread's CPU time.
    """

    time: int
    weight: int
    """The CPU time that it stands for. 0 for a sweep, and for one that began asleep or late."""
    is_sweep: bool
    """It looked for bursts in places that had shown none. Other trials draw from the rest."""
    planned: int
    length: int
    began_asleep: bool
    fell_asleep: bool
    """It ended there. Both count only sleeps that are long enough for a core to recover."""
    anchors: int
    drawn_from: int
    """The first `anchors` places were chosen. The others were drawn at random from so many."""
    places: Sequence[int]
    hits: Sequence[int | None]
    """For each place, the time until its hit."""
    licenses: Sequence[int]
    """For each place, of the code that was hit. 0 if other code had taken its address."""


class Place(NamedTuple):
    """An instruction that can lower a license."""

    function: Function | None
    """None if it was never hit."""
    since: int
    """It did not run before this time."""
    known_for: int
    """The CPU time of the processes that were known to have it."""
    slowing: float = 1.0
    """A breakpoint on it may have slowed the workload by up to this factor."""


class Trials(NamedTuple):
    rows: Sequence[Trial]
    """In time order. At least one has a weight."""
    places: Sequence[Place]
    missed: float
    """The share of the CPU time that was in threads which could not be watched."""


class Exposure(NamedTuple):
    """Shares of CPU time outside wide code, but soon after a burst on the same CPU."""

    recovery_us: float
    after_any: float
    after_license_2: float

    def loss(self, slowdown: Slowdown) -> float:
        """The estimated share of CPU time that this costs on such a CPU."""
        at_license_1 = self.after_any - self.after_license_2
        return at_license_1 * slowdown.drop(1) + self.after_license_2 * slowdown.drop(2)


@dataclass(frozen=True, slots=True)
class Bursts:
    """Entries into code that can lower a license."""

    functions: Sequence[BurstFunction]
    """The most frequent first."""
    samples: Samples
    """Their callers. The weights add up to about the counts."""
    exposures: Sequence[Exposure]
    """For a range of recovery times, rising. See `exposure_at`."""
    watched: int = 0
    unwatched: int = 0
    """Functions that can lower a license, but whose turn never came."""
    lowest_per_second: float | None = None
    """A steady rate that would have been caught in any watched function."""
    undercount: str = ""
    """Why the rates and exposures are only lower bounds, as a clause."""
    lows: Sequence[Exposure] = ()
    highs: Sequence[Exposure] = ()
    """The ranges of the exposures, if they were recorded."""
    trials: Trials | None = None
    """What all the figures come from. A merged profile has only the figures."""

    @property
    def per_second(self) -> float:
        return sum(row.per_second for row in self.functions)

    @property
    def has_sure_rate(self) -> bool:
        """Whether `per_second` is right within a factor of 1.5, leaving aside rare functions."""
        unsure = sum(row.per_second for row in self.functions if row.at_least is not None)
        return unsure <= self.per_second / 20


class ClockTrace(NamedTuple):
    """The readings of `record --clock`, as parallel columns."""

    method: str
    """probe for a timed chain of additions, or cycles for the CPU's counters."""
    cpus: Sequence[int]
    times: Sequence[int]
    """On the clock of the samples."""
    ghz: Sequence[float]
    since_wide: Sequence[int]
    """Nanoseconds since wide code ran on that CPU, at most 10 ms; -1 if that was not watched."""
    baselines: Sequence[int] = ()
    """1 for a reading taken after the probe had kept the CPU scalar. Empty if not recorded."""


class Sibling(NamedTuple):
    """A SIMD function that the program can run in place of another."""

    function: Function
    replaces: Function
    """The hot function or a caller of it. If that holds both paths, it is `function` too."""
    bits: int
    features: tuple[str, ...]
    evidence: str
    """pointer, branch, table, flag or name. See docs/simd.md."""


class Loop(NamedTuple):
    """An innermost loop that does arithmetic, with no ymm or zmm register."""

    blocks: tuple[tuple[int, int], ...]
    """The start and end of each."""
    is_packed: bool
    is_float: bool
    lines: tuple[SourceLine, ...] = ()
    """Of all its instructions and the calls that inlined them, the hottest first."""
    producer: str | None = None
    """The compiler and its flags, from the debug information."""

    def holds(self, address: int) -> bool:
        return any(start <= address < end for start, end in self.blocks)


class HotFunction(NamedTuple):
    function: Function
    features: tuple[str, ...] = ()
    siblings: tuple[Sibling, ...] = ()
    switches: tuple[str, ...] = ()
    """The environment variables that are known to make its file pick narrower code."""
    loops: tuple[Loop, ...] = ()
    """Those that were sampled."""
    has_legacy_sse: bool = False
    after_dirty: Function | None = None
    """One that lacks `vzeroupper`, and is called on the way to its commonest stack."""


@dataclass(frozen=True, slots=True)
class Inspection:
    """What the binaries say about the code that ran."""

    hot: Sequence[HotFunction]
    dirty: Sequence[Function]
    """The sampled functions that lack `vzeroupper`."""
    cpu_features: frozenset[str] | None
    variables: frozenset[str] = frozenset()
    """The known switches that were set for a sampled process. Their values are not kept."""


@dataclass(frozen=True, slots=True)
class Profile:
    source: Source
    simulated: bool
    lost: int
    seconds: float
    """Wall time of the recording, or 0 if unknown."""
    events: Mapping[str, Samples]
    stacks: Sequence[Stack]
    processes: Sequence[Process]
    wide_functions: Sequence[Function]
    """Every wide function of the scanned objects, sampled or not."""
    call_counts: Mapping[str, int] = field(default_factory=dict)
    """Calls during the recording to each function named with `record --count`."""
    user_only: bool = False
    """The kernel was not sampled, so shares are of the time in user mode."""
    rate: float | None = None
    """The timer's samples a second on a busy CPU. From here on, None means not recorded."""
    cpu_seconds: float | None = None
    """The CPU time that the workload really used; with `user_only`, in user mode."""
    short_threads: int | None = None
    """Threads that ended with no sample, having lived for less than two timer periods."""
    slowdowns: Mapping[str, Slowdown] = field(default_factory=dict)
    """By host name: what `avxprof clock` had measured there by the time of the recording."""
    bursts: Bursts | None = None
    bursts_obstacle: str = ""
    """Why `record` did not watch for bursts, as a clause."""
    clock: ClockTrace | None = None
    inspection: Inspection | None = None
    """Without it, `Stack.is_packed` was not recorded either."""
    host_exposures: Mapping[str, Sequence[Exposure]] = field(default_factory=dict)
    """Of merged profiles, by host name."""

    @property
    def functions(self) -> set[Function]:
        """Those that were sampled, and their callers."""
        return {frame.function for frame in {f for stack in self.stacks for f in stack.frames}}


def width_of(stack: Stack) -> int:
    """In bits. 0 for code that is scalar or unscanned."""
    return BITS.get(stack.code_class, 128 * stack.is_packed)


def is_cut_short(stack: Stack) -> bool:
    """The callers that it has are right, but the unwinder stopped before the root."""
    has_callers = len(stack.frames) > 1 and not stack.uncertain
    return has_callers and stack.frames[-1].function.name == UNKNOWN


def is_made_at_run_time(path: str) -> bool:
    return _JIT_PATH.match(path) is not None


def unscanned_cause(recorded: Object) -> Cause:
    """What kind of code an unscanned sample in this object ran."""
    if is_made_at_run_time(recorded.path):
        return "jit"
    return "kernel" if _KERNEL_PATH.match(recorded.path) else "missing"


def exposure_at(exposures: Sequence[Exposure], recovery_us: float) -> Exposure:
    """Interpolates between the recorded recovery times."""
    low = Exposure(0, 0, 0)
    for high in exposures:
        if high.recovery_us >= recovery_us:
            part = (recovery_us - low.recovery_us) / (high.recovery_us - low.recovery_us)
            return Exposure(*(a + part * (b - a) for a, b in zip(low, high, strict=True)))
        low = high
    return low._replace(recovery_us=recovery_us)


def is_nameless(function: Function) -> bool:
    """True of sub_1f00 in a scanned file, and of a stand-in such as [libfoo.so]."""
    return function.symbol is None and function.name.startswith(("sub_", "["))


def is_program(recorded: Object) -> bool:
    is_library = re.search(r"\.so(\.|$)", os.path.basename(recorded.path))
    return recorded.path.startswith("/") and not is_library


def file_name(function: Function) -> str:
    return os.path.basename(function.object.path)


def display_name(function: Function) -> str:
    """An address says little without its file, so a nameless function gets both, and its hint."""
    name, is_bare = function.name, is_nameless(function) and function.object.scanned
    if not is_bare or file_name(function) in name:
        return name
    return f"{name} in {file_name(function)}" + f" ({function.hint}?)" * bool(function.hint)
