"""The Rust half of avxprof, from native/prof-module."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias, final

def draw_flame_graph(folded: str, colors: list[tuple[str, bytes]], unit: str) -> str:
    """Draw folded stacks, which must have some weight, as inferno's interactive SVG.

    `colors` gives each frame label its red, green and blue. The root's label is empty.
    """

class ClockProbe:
    """Reads the frequency of the core it runs on. It calibrates itself when made. x86-64 only."""

    @staticmethod
    def loads() -> list[str]:
        """Those of scalar, light ymm, heavy ymm, light zmm and heavy zmm that this CPU has."""

    def follow(self, phases: list[tuple[str, int]]) -> tuple[list[float], list[float]]:
        """Run each load for so many microseconds, reading the frequency about once in each.

        Returns the readings' microseconds since the start, and their GHz.
        """

# These tuples exist for the type checker only.
_Width: TypeAlias = Literal["zmm", "ymm", "scalar"]
FunctionRow: TypeAlias = tuple[int, str, str | None, _Width, int, bool]
"""Its address, name, symbol, width and license, and whether it has unwind data."""
BlockRow: TypeAlias = tuple[_Width, int, int, int, bool]
"""Its width and license, the counts of its wide instructions and of all, and `is_packed`."""
LocationRow: TypeAlias = tuple[int, FunctionRow | None, BlockRow, str | None]
"""The ELF address, what holds it, and the lint rule of its spin loop."""
CallRow: TypeAlias = tuple[int | None, str | None]
"""The address that a direct call holds, and the name that the dynamic linker binds a call to."""
FileRow: TypeAlias = tuple[str, str | None, int | None, int | None]
"""Its path, build id and inode, and the process in whose /proc perf found it."""
PlaceRow: TypeAlias = tuple[int | None, int | None, int | None, int, int, BlockRow | None]
"""Its file, either a file offset or a runtime address, the pid and time of its last sample, and
its block if that was read from memory."""
EventRow: TypeAlias = tuple[list[bytes], int, int]
"""Its columns, its weight for throttled time, and for how long its counter ran."""
_Tables: TypeAlias = tuple[
    list[tuple[FileRow, bool]], list[PlaceRow], tuple[bytes, int] | None, list[EventRow], Any
]
"""The files, each with whether a sampled process had it loaded; the places; a kernel symbol and its
address; the events, and then the watcher's hits; and the last fields of `Collected`."""

class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...

@final
class Module:
    """An executable or library, for unwinding and for the join. Any fault raises OSError."""

    def __new__(cls, path: Path, debug_file: str | None) -> Module: ...
    has_lines: bool
    def wide_functions(self) -> list[FunctionRow]: ...
    def locate(self, offsets: Sequence[int]) -> list[LocationRow | None]:
        """What is at each file offset, or None outside the code."""

    def burst_sites(self) -> list[tuple[int, int]]:
        """The file offsets at which a burst can begin, each with the address of its function."""

    def features_at(self, address: int) -> list[str]:
        """Those that the function at an address uses."""

    def siblings(
        self, addresses: Sequence[int]
    ) -> list[list[tuple[FunctionRow, int, list[str], str]]]:
        """The SIMD functions that can run in place of the code at each address, with their width
        in bits, their features and the evidence. It takes a pass over the file."""

    def narrow_loops(self, address: int) -> list[tuple[list[tuple[int, int]], bool, bool]]:
        """The first three fields of each `Loop` in the function at an address."""

    def upper_halves(self, address: int) -> tuple[bool, bool, bool]:
        """Whether the block at an address has legacy SSE, whether its function has `vzeroupper`,
        and whether that function can return without one."""

    def dirty_before(
        self, address: int, others: Sequence[Module]
    ) -> tuple[int, FunctionRow] | None:
        """A function that lacks `vzeroupper` and is called on a way to the address, with the
        number of its file: 0 for this one, and then the others."""

    def hints(self, addresses: Sequence[int]) -> list[str | None]:
        """What each nameless function probably is. Ask for all at once."""

    def entry_offsets(self, name: str) -> list[int]:
        """The file offset of each function of that name, IFUNC variants included."""

    def probe_offsets(self, entry: int) -> list[int]:
        """Where uprobes count each call of the function at this file offset. Empty if none can."""

    def call_ending_at(self, address: int) -> CallRow | None: ...

def read_perf_data(
    files: Sequence[tuple[int, int, int]],
    stream: tuple[bytes, Readable] | None,
    events: Sequence[tuple[str, bytes, bytes]],
    options: object,
    open: Callable[[FileRow], tuple[Module | None, bool]],
) -> tuple[_Tables, bool]:
    """Read and unwind records, and say whether they end inside one. Damage raises ValueError.

    A file is a descriptor, and where its records start and end. A stream comes with its first
    bytes. An event is its name, its perf_event_attr and its ids. `options` is a PerfData.
    """

@final
class BurstWatcher:
    """Runs trials in the threads that it is told of, and in those that `read_perf_data` meets.

    Raises OSError if this machine gives no breakpoints. See native/perf/src/bursts.
    """

    def __new__(cls, stack_bytes: int) -> BurstWatcher: ...
    def add_thread(self, pid: int, thread: int, parent_pid: int, /) -> None: ...
    def add_places(self, pid: int, addresses: Sequence[int]) -> None:
        """Runtime addresses at which a burst could begin."""

    def stop(self) -> tuple[list[dict[str, Any]], list[tuple[int, int]], dict[int, int]]:
        """The first fields of `avxprof.recording.burst_watch.Watched`. Call it once."""

@final
class LiveClock:
    """x86-64 only. See native/prof-module/src/clock/live.rs."""

    def follow(self, cpu: int, hold_ns: int) -> list[tuple[int, float, bool]]:
        """Read the frequency every 20 ms until `stop`, in a thread that is pinned to the CPU.

        Returns the readings' monotonic times, their GHz, and which are baselines.
        """

    def stop(self) -> None: ...

@final
class Tracer:
    """Makes a process and all that it starts see another CPU. x86-64 only. May raise OSError."""

    def __new__(cls, wants_sha256: bool) -> Tracer: ...
    def attach(self, pid: int, cpu: tuple[str, str, int, list[str]], cpuinfo: bytes) -> None:
        """To a process before its exec. `cpu` is a name, vendor, signature and flags."""

    @staticmethod
    def install_filter() -> None:
        """For that process to call, once the tracer has attached."""

    def follow(self, pid: int) -> dict[str, Any]:
        """Until that process has ended. It reaps every child, so call it where there is none.

        Returns the `Findings` of native/trace/src/findings.rs.
        """

    def linger(self) -> None:
        """Until all that those processes left running has ended."""
