"""What `perf script` prints, as values. Named tuples, because there are millions of them."""

from typing import NamedTuple, NewType

RuntimeAddress = NewType("RuntimeAddress", int)
FileOffset = NewType("FileOffset", int)
# The page in which the kernel runs an instruction that a uprobe has displaced.
UPROBES = "[uprobes]"


class PrintedFrame(NamedTuple):
    address: int
    """In a call chain, older perfs print a file offset and newer ones a runtime address."""
    symbol: str | None
    symbol_offset: int | None
    path: str
    file_offset: FileOffset | None = None
    """Printed by `-F +dsoff`."""
    inlined: bool = False


class BranchRecord(NamedTuple):
    source: RuntimeAddress
    target: RuntimeAddress


class Sample:
    """One sample, filled in line by line."""

    __slots__ = (
        *("name", "pid", "tid", "cpu", "time", "period", "event"),
        *("leaf", "chain", "user_ip", "branches"),
    )

    def __init__(
        self, name: str, pid: int, tid: int, cpu: int, time: int, period: int | None, event: str
    ) -> None:
        self.name, self.pid, self.tid, self.cpu = name, pid, tid, cpu
        self.time, self.period, self.event = time, period, event
        # Printed in place of a chain, always with a runtime address.
        self.leaf: PrintedFrame | None = None
        self.chain: list[PrintedFrame] = []
        # Kept only if there is no chain.
        self.user_ip: RuntimeAddress | None = None
        # Newest first.
        self.branches: list[BranchRecord] = []


class MappedFile(NamedTuple):
    path: str
    build_id: str | None = None
    inode: int | None = None


class Mapped(NamedTuple):
    """A process mapped code."""

    pid: int
    start: RuntimeAddress
    size: int
    offset: FileOffset
    file: MappedFile


class Forked(NamedTuple):
    pid: int
    parent: int


class Executed(NamedTuple):
    pid: int


class Lost(NamedTuple):
    samples: int


class HeaderField(NamedTuple):
    name: str
    value: str


class Unreadable(NamedTuple):
    line_number: int


Record = Sample | Mapped | Forked | Executed | Lost | HeaderField | Unreadable


def readable(text: str) -> str:
    """Spell out bytes that are not UTF-8. They are carried this far so that paths still open."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
