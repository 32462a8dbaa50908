"""Reads saved `perf script` text."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import warn
from avxprof.importing.assemble import Collected, assemble
from avxprof.importing.binaries import Binaries
from avxprof.importing.header import Header
from avxprof.importing.records import LAUNCHER_NAME, MappedFile
from avxprof.importing.script_text import PrintedFrame, Sample, parse_script
from avxprof.importing.stacks import RawStack
from avxprof.importing.text_places import TextPlaces
from avxprof.profile.columns import Numbering, SampleColumns
from avxprof.profile.model import UNKNOWN, Profile

# Far more than perf's warnings or a pasted prompt could account for.
_UNREADABLE_LINES_AT_START = 200
# Far more than the longest C++ symbol, and than the deepest stack or the largest header.
_LONGEST_LINE, _MOST_LINES, _MOST_CHARACTERS = 1 << 20, 100_000, 16 << 20
_LIMITS = "1 MB in a line, and 100,000 lines or 16 MB between samples"
_EXPECTED = (
    "It should be an avxprof profile, a perf.data file, or the output of `perf script` as plain "
    "UTF-8 text."
)
_HEX = r"(?:0x)?[0-9a-f]+"
_MMAP = re.compile(
    rf"PERF_RECORD_MMAP2? (?P<pid>-?\d+)/-?\d+: \[(?P<start>{_HEX})\((?P<size>{_HEX})\)"
    rf" @ (?P<offset>{_HEX})"
    r"(?: <(?P<build_id>(?:[0-9a-f]{2})*)>| \S+ (?P<inode>\d+) \d+)?\]: (?:x|..x.)"
    r" (?P<path>.+)"
)
_NO_FRAME = PrintedFrame(0, UNKNOWN)
_USER_MODIFIER = re.compile(r"[:/][hIGHpPSDW]*u[hIGHpPSDW]*$")


class _Collector:
    """Keeps each distinct stack and thread once, and a row for each sample."""

    def __init__(self) -> None:
        self.header, self.places, self.lost = Header(), TextPlaces(), 0
        self.stacks, self.threads = Numbering[RawStack](), Numbering[tuple[int, int, str]]()
        self.columns: list[SampleColumns] = []
        self._events: dict[str, int] = {}

    def add_sample(self, sample: Sample) -> None:
        index, pid, place = self._event(sample.event), sample.pid, self.places.number
        event = self.header.events[index]
        if sample.period is None:
            self.header.events[index] = event._replace(unit="events")
        chain = [place(pid, frame) for frame in sample.chain or [sample.leaf or _NO_FRAME]]
        branches = dict.fromkeys(sample.branches) if event.name == "throttle" else ()
        ends = [tuple(place(pid, PrintedFrame(address)) for address in pair) for pair in branches]
        stack = self.stacks[index, tuple(chain), tuple(ends), None]
        thread = self.threads[pid, sample.tid, sample.name]
        weight = 1 if sample.period is None else sample.period
        self.columns[index].append(stack, thread, sample.cpu, sample.time, weight)

    def add_line(self, text: str) -> None:
        """One of the header, or a record that is no sample."""
        if mmap := _MMAP.match(text):
            start, size, offset = (int(n, 16) for n in mmap.group("start", "size", "offset"))
            file = MappedFile(
                mmap["path"], mmap["build_id"] or None, int(mmap["inode"] or 0) or None
            )
            self.places.map(int(mmap["pid"]), range(start, start + size), offset, file)
        elif fork := re.match(r"PERF_RECORD_FORK\((\d+):\d+\):\((?!\1:)(\d+):", text):
            self.places.begin(int(fork[1]), int(fork[2]))
        elif executed := re.match(r"PERF_RECORD_COMM exec: .*:(\d+)/\d+$", text):
            self.places.begin(int(executed[1]), None)
        elif lost := re.match(r"PERF_RECORD_LOST lost (\d{1,20})", text):
            self.lost += int(lost[1])
        elif event := re.match(r"# event *: name = (.*?)(?:, (.*))?$", text):
            self._event(event[1], event[2])
        elif field := re.match(r"# ([a-z ]+?) *: (.*)", text):
            self.header.fields[field[1]] = field[2]

    def _event(self, name: str, attributes: str | None = None) -> int:
        if name not in self._events:
            self._events[name] = len(self.header.events)
            found = dict(re.findall(r"(\w+) = (0x[0-9a-f]+|[1-9]\d*)", attributes or ""))
            kind, config = (int(found.get(key, "0"), 0) for key in ("type", "config"))
            user_only = found.get("exclude_kernel") if attributes else _USER_MODIFIER.search(name)
            self.header.declare(name, kind, config, bool(user_only))
            self.columns.append(SampleColumns(""))
        return self._events[name]


def read_text(path: Path, file: BinaryIO, binaries: Binaries, looks_like: str | None) -> Profile:
    """`looks_like` says what kind of file it is, should it turn out to hold no samples."""
    found, skipped, first_skipped = _Collector(), 0, 0
    try:
        for record in _records(path, file):
            if isinstance(record, int):
                skipped, first_skipped = skipped + 1, first_skipped or record
                if skipped > _UNREADABLE_LINES_AT_START and not found.stacks:
                    break
            elif isinstance(record, str):
                found.add_line(record)
            elif record.name != LAUNCHER_NAME:
                found.add_sample(record)
    except OverflowError:
        raise AvxkitError(f"{path} is damaged: a sample has a number out of range") from None
    if not any(frame.address for frame, *_ in found.places.sightings):
        if looks_like:
            raise AvxkitError(f"{path} holds no samples: it is {looks_like}. {_EXPECTED}")
        raise AvxkitError(
            f"{path} holds no samples with addresses. {_EXPECTED} If you choose the fields with "
            "-F, include comm,tid,event,ip,sym,dso."
        )
    if skipped:
        warn(
            f"{path}: skipped {skipped} line(s) that are not `perf script` samples, "
            f"starting at line {first_skipped}"
        )
    samples = [columns.finish() for columns in found.columns]
    loaded, places = found.places.finish(binaries)
    rest = samples, list(found.stacks), list(found.threads), found.lost
    return assemble(Collected(found.header, loaded, places, *rest), binaries)


def _records(path: Path, file: BinaryIO) -> Iterator[Sample | str | int]:
    """Refuses text that goes on and on without a sample, before it fills the memory."""
    text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
    lines_since = characters_since = 0

    def lines() -> Iterator[str]:
        nonlocal lines_since, characters_since
        while line := text.readline(_LONGEST_LINE + 1):
            lines_since, characters_since = lines_since + 1, characters_since + len(line)
            has_gone_on = lines_since > _MOST_LINES or characters_since > _MOST_CHARACTERS
            if len(line) > _LONGEST_LINE or has_gone_on:
                raise AvxkitError(f"{path} is past the limit of {_LIMITS}. {_EXPECTED}")
            yield line

    for record in parse_script(lines()):
        if isinstance(record, Sample) or str(record).startswith("PERF_RECORD_"):
            lines_since = characters_since = 0
        yield record
