"""The profile: what ran, already joined to the scan. All that draws or advises reads this."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from avxkit.host.machine import Host

CodeClass = Literal["zmm", "ymm", "scalar", "unscanned"]
Source = Literal["license", "timer", "other"]

SOURCES: tuple[Source, ...] = ("license", "timer", "other")
CODE_CLASSES: tuple[CodeClass, ...] = ("zmm", "ymm", "scalar", "unscanned")
WIDE_CLASSES: tuple[CodeClass, ...] = ("zmm", "ymm")

UNKNOWN = "[unknown]"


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


@dataclass(frozen=True, slots=True)
class Frame:
    function: Function
    address: int
    """In a scanned object, the ELF address of the sampled instruction or, for a caller, of the
    last byte of its call. Otherwise whatever perf reported."""
    spin: str | None = None
    """The lint rule of the spin loop that holds this address, if any."""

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


def is_nameless(function: Function) -> bool:
    """True of sub_1f00 in a scanned file, and of a stand-in such as [libfoo.so]."""
    return function.symbol is None and function.name.startswith(("sub_", "["))


def is_program(recorded: Object) -> bool:
    is_library = re.search(r"\.so(\.|$)", os.path.basename(recorded.path))
    return recorded.path.startswith("/") and not is_library


def file_name(function: Function) -> str:
    return os.path.basename(function.object.path)


def display_name(function: Function) -> str:
    """An address says little without its file, so a nameless function gets both."""
    if (
        is_nameless(function)
        and function.object.scanned
        and file_name(function) not in function.name
    ):
        return f"{function.name} in {file_name(function)}"
    return function.name


def has_several_hosts(profile: Profile) -> bool:
    return len({process.host.name for process in profile.processes}) > 1
