"""Parses `perf script` text, whichever fields it was printed with.

perf escapes nothing: process names, symbols and paths may hold spaces, colons and parentheses.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from avxprof.profile.model import UNKNOWN

_LARGEST_OFFSET = 1 << 32


class PrintedFrame(NamedTuple):
    address: int
    path: str | None = None
    """None for a bare address, and for a frame that perf calls inlined."""
    symbol: str | None = None
    symbol_offset: int | None = None
    file_offset: int | None = None
    """Printed by `-F +dsoff`."""
    may_be_offset: bool = False
    """In a call chain, older perfs print a file offset and newer ones a runtime address."""


@dataclass(slots=True)
class Sample:
    """One sample, filled in line by line."""

    name: str
    pid: int
    tid: int
    cpu: int
    time: int
    period: int | None
    event: str
    chain: list[PrintedFrame] = field(default_factory=list)
    leaf: PrintedFrame | None = None
    """For a sample with no chain."""
    branches: list[tuple[int, int]] = field(default_factory=list)
    """Each source and target, newest first."""

    def add_caller(self, frame: PrintedFrame) -> None:
        # `perf script --inline` puts inlined frames before the real one at their address.
        if self.chain and self.chain[-1].path is None and self.chain[-1].address == frame.address:
            self.chain.pop()
        self.chain.append(frame)


def _heading(thread: str, time: str, period: str, event: str) -> "re.Pattern[str]":
    return re.compile(
        rf"(?P<name>.*?)\s*(?<!\S){thread}{time}(?:{period}(?P<period>\d+))?"
        rf"(?:\s+(?P<record>PERF_RECORD_.*)|{event})"
    )


_THREAD = r"(?:(?P<pid>-?\d{1,9})/)?(?P<tid>-?\d{1,9})(?:\s+\[(?P<cpu>-?\d+)\])?"
_NO_THREAD = r"(?P<pid>)(?P<tid>)(?:\[(?P<cpu>-?\d+)\]\s+)?"
# The fields misc and tod.
_BEFORE_TIME = r"(?:[KUHGgMESp]+\s+)?(?:\d{4}-\S+ \S+\s+)?"
_EVENT = r"(?:\s+(?P<event>\S+):)"
_REST = r"(?:\s+(?P<rest>.*))?$"
# With no time between them, "worker 1 4242" could be a name and a thread, or a thread and a
# period. perf pads a period to ten columns; failing that, a thread id has three digits or more.
_BEFORE_UNTIMED_PERIOD = r"(?:(?<=\])\s+|(?<=\d{3})\s+|(?=[ \d]{10}\d(?!\d))\s+|\s(?=\d{10}))"
# The strictest comes first: it is too long for a process name, of 15 bytes, to imitate.
_TIMED_HEADINGS = (
    _heading(_THREAD, r"\s+(?P<time>\d+\.\d{9}):", r"\s+", f"{_EVENT}?{_REST}"),
    _heading(_THREAD, rf"\s+{_BEFORE_TIME}(?P<time>\d+\.\d+):", r"\s+", f"{_EVENT}?{_REST}"),
)
_HEADINGS = (
    *_TIMED_HEADINGS,
    _heading(_NO_THREAD, rf"{_BEFORE_TIME}(?P<time>\d+\.\d{{6,}}):", r"\s+", f"{_EVENT}?{_REST}"),
    _heading(_THREAD, r"(?P<time>)", _BEFORE_UNTIMED_PERIOD, f"{_EVENT}{_REST}"),
    _heading(_THREAD, r"(?P<time>)", _BEFORE_UNTIMED_PERIOD, r"(?P<event>)(?P<rest>)$"),
)
# Matching a heading takes quadratic time, and all of its own fields fit in far less than this.
_HEADING_LIMIT = 1000

_FRAME = re.compile(r"\s*([0-9a-fA-F]{1,16})(\s.*)?$")
_UNINDENTED_FRAME = re.compile(r"[0-9a-f]{1,16} .*\((?:[/\[].*|inlined)\)$")
_SYMBOL_AND_PATH = re.compile(r"(.*)\s\(([/\[].*)\)$|(.*)\s\(([^()]*)\)$")
_WITH_OFFSET = re.compile(r"(.+)\+0x([0-9a-f]{1,16})$")
_TRAILER = re.compile(r"(?:^|\s)(?:ABI:\d|ilen: \d|insn: \w|0x[0-9a-f]+(?: ?\([/\[].*?\))?/0x)")
# The field addr, which comes before the 16 columns of a sample's own address.
_DATA_ADDRESS = re.compile(r"^[0-9a-f]+ (?=[ 0-9a-f]{15}[0-9a-f](?: |$))(?= *[0-9a-f]+(?: |$))")
# What the fields srcline and srccode and the option --show-round-events add.
_OF_NO_USE = re.compile(r"  .*(?::\d+|\[[0-9a-f]+\])(?: \(inlined\))?$|\|\d+ |PERF_RECORD_")
_USER_IP = re.compile(r" IP:0x([0-9a-f]{1,16})\b")
_BRANCH = re.compile(r"(?<!\S)0x([0-9a-f]{1,16})(?: ?\(.*?\))?/0x([0-9a-f]{1,16})")


def parse_script(lines: Iterable[str]) -> Iterator[Sample | str | int]:
    """Yields samples, the text of other records and comments, and numbers of unreadable lines."""
    known_frames: dict[str, PrintedFrame] = {}
    sample: Sample | None = None
    for number, raw_line in enumerate(lines, 1):
        if sample and (frame := known_frames.get(raw_line)):
            sample.add_caller(frame)
            continue
        line = raw_line.strip()
        if not line:
            continue
        if sample and _TRAILER.match(line):
            _read_trailer(sample, line)
            continue
        if heading := _match_heading(raw_line, line):
            if sample:
                yield sample
            sample = None if heading["record"] else _sample(heading, line)
            # perf makes up a fork at time 0 for each process that was already running, and then
            # lists its mappings in full: it inherits none.
            if not sample and (float(heading["time"] or 1) or "_FORK(" not in heading["record"]):
                yield line[heading.start("record") :]
        elif line[0] == "#":
            yield line
        elif sample and _may_be_frame(raw_line, line) and (frame := _frame(line, in_chain=True)):
            sample.add_caller(known_frames.setdefault(raw_line, frame))
        elif not _OF_NO_USE.match(raw_line.rstrip()):
            yield number
    if sample:
        yield sample


def _may_be_frame(raw_line: str, line: str) -> bool:
    """Pasting may have lost its indentation. Its file then tells it from prose."""
    return raw_line[0].isspace() or _UNINDENTED_FRAME.match(line) is not None


def _match_heading(raw_line: str, line: str) -> "re.Match[str] | None":
    # A process name may start like a frame or a comment, but those have no time in them.
    looks_like_another = raw_line.startswith(("\t", "#"))
    if looks_like_another and ":" not in line:
        return None
    for pattern in _TIMED_HEADINGS if looks_like_another else _HEADINGS:
        if heading := pattern.match(line, 0, _HEADING_LIMIT):
            return heading
    return None


def _sample(heading: "re.Match[str]", line: str) -> Sample:
    tid, period = int(heading["tid"] or -1), heading["period"]
    seconds, _, fraction = heading["time"].partition(".")
    time, cpu = int(seconds + fraction[:9].ljust(9, "0")), int(heading["cpu"] or -1)
    name, pid, event = heading["name"], int(heading["pid"] or tid), heading["event"] or ""
    sample = Sample(name, pid, tid, cpu, time, int(period) if period else None, event)
    if heading["rest"]:
        rest = line[heading.start("rest") :]
        if trailer := _TRAILER.search(rest):
            _read_trailer(sample, rest[trailer.start() :])
            rest = rest[: trailer.start()]
        sample.leaf = _frame(_DATA_ADDRESS.sub("", rest), in_chain=False) or sample.leaf
    return sample


def _read_trailer(sample: Sample, text: str) -> None:
    """Registers, branch records and instruction bytes follow a sample's frames."""
    # When the kernel copied no stack, perf prints no frame at all, not even the leaf.
    if not (sample.chain or sample.leaf) and (ip := _USER_IP.search(text)):
        sample.leaf = PrintedFrame(int(ip[1], 16))
    if "/0x" in text:
        pairs = ((int(source, 16), int(target, 16)) for source, target in _BRANCH.findall(text))
        # Unused slots hold zeros.
        sample.branches = [(source, target) for source, target in pairs if source]


def _frame(text: str, *, in_chain: bool) -> PrintedFrame | None:
    if not (frame := _FRAME.match(text.rstrip())):
        return None
    symbol, path = frame[2] or "", UNKNOWN
    if both := _SYMBOL_AND_PATH.match(symbol):
        symbol, path = filter(lambda part: part is not None, both.groups())
    symbol, symbol_offset = _split_offset(symbol.strip())
    path, file_offset = _split_offset(path)
    return PrintedFrame(
        address=(address := int(frame[1], 16)),
        symbol=None if symbol in ("", UNKNOWN) else symbol,
        symbol_offset=symbol_offset,
        path=None if path == "inlined" else path or UNKNOWN,
        file_offset=file_offset,
        may_be_offset=in_chain and address < _LARGEST_OFFSET,
    )


def _split_offset(text: str) -> tuple[str, int | None]:
    found = _WITH_OFFSET.match(text)
    return (found[1], int(found[2], 16)) if found else (text, None)
