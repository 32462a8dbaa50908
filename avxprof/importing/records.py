"""The values that pass from either reader to the join. Named tuples, because they are many."""

from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from avxprof.native import BlockRow

Wanted = Literal["all", "stacks", "wide stacks"]
"""Less than all saves the search for missed SIMD paths and for wide functions that never ran. With
the last, samples in the kernel get neither names nor callers."""

KERNEL_HALF = 1 << 63
# As in avxkit.host.workload, which is slow to import.
LAUNCHER_NAME = "avxprof-launch"
# The page in which the kernel runs an instruction that a uprobe has displaced.
UPROBES = "[uprobes]"


class MappedFile(NamedTuple):
    path: str
    build_id: str | None = None
    inode: int | None = None


class Place(NamedTuple):
    """One distinct address in a recording."""

    file: MappedFile
    offset: int | None
    """In that file. None for code that is in no file, or if the recording does not say."""
    address: int
    """With `symbol`, what stands for it if its file cannot be scanned."""
    symbol: str | None
    block: "BlockRow | None" = None
    """For code that was read from memory while it ran."""


def readable(text: str) -> str:
    """Spell out bytes that are not UTF-8. They are carried this far so that paths still open."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
