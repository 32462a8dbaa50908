"""Reads saved `perf script` text."""

import io
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import BinaryIO

from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import warn
from avxkit.host.machine import PERF_TYPE_SOFTWARE
from avxkit.host.workload import LAUNCHER_NAME
from avxprof.importing.assemble import Collected, assemble
from avxprof.importing.binaries import Binaries
from avxprof.importing.header import Header
from avxprof.importing.records import MappedFile
from avxprof.importing.script_text import PrintedFrame, Sample, parse_script
from avxprof.importing.text_places import places_of
from avxprof.native import TextCollector
from avxprof.profile.columns import Numbering
from avxprof.profile.model import UNKNOWN, Profile

# Far more than perf's warnings or a pasted prompt could account for.
_UNREADABLE_LINES_AT_START = 200
# Far more than the longest C++ symbol, and than the deepest stack or the largest header.
_LONGEST_LINE = 1 << 20
_MOST_LINES_A_RECORD, _MOST_CHARACTERS_A_RECORD = 100_000, 16 << 20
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
_USER_MODIFIER = re.compile(r"[:/][hIGHpPSDW]*u[hIGHpPSDW]*$")


class _Feeder:
    """Hands records to the native collector, which knows frames and events by number."""

    def __init__(self) -> None:
        self.collector, self.header = TextCollector(), Header()
        self.frames, self.lost = Numbering[PrintedFrame](), 0
        self._events: dict[str, int] = {}
        self._place = cache(self._new_place)

    def add_sample(self, sample: Sample) -> None:
        index, pid = self._event(sample.event), sample.pid
        event = self.header.events[index]
        if sample.period is None:
            self.header.events[index] = event._replace(unit="events")
        chain = sample.chain or [sample.leaf or PrintedFrame(0, UNKNOWN)]
        branches = dict.fromkeys(sample.branches) if event.name == "throttle" else ()
        ends = [[self._place(pid, PrintedFrame(address)) for address in pair] for pair in branches]
        self.collector.add(
            (index, [self._place(pid, frame) for frame in chain], ends),
            (pid, sample.tid, sample.name),
            (sample.cpu, sample.time, 1 if sample.period is None else sample.period),
        )

    def add_line(self, text: str) -> None:
        """One of the header, or a record that is no sample."""
        if mmap := _MMAP.match(text):
            span = [int(number, 16) for number in mmap.group("start", "size", "offset")]
            path, build_id = os.fsencode(mmap["path"]), bytes.fromhex(mmap["build_id"] or "")
            self.collector.map(int(mmap["pid"]), span, path, build_id, int(mmap["inode"] or 0))
        elif fork := re.match(r"PERF_RECORD_FORK\((\d+):\d+\):\((?!\1:)(\d+):", text):
            self.collector.fork(int(fork[1]), int(fork[2]))
        elif executed := re.match(r"PERF_RECORD_COMM exec: .*:(\d+)/\d+$", text):
            self.collector.exec(int(executed[1]))
        elif lost := re.match(r"PERF_RECORD_LOST lost (\d{1,20})", text):
            self.lost += int(lost[1])
        elif event := re.match(r"# event *: name = (.*?)(?:, (.*))?$", text):
            self._event(event[1], event[2])
        elif field := re.match(r"# ([a-z ]+?) *: (.*)", text):
            self.header.fields[field[1]] = field[2]
        # What is mapped where may have changed.
        self._place.cache_clear()

    def _event(self, name: str, attributes: str | None = None) -> int:
        if name not in self._events:
            self._events[name] = len(self.header.events)
            found = dict(re.findall(r"(\w+) = (0x[0-9a-f]+|[1-9]\d*)", attributes or ""))
            kind, config = (int(found.get(key, "0"), 0) for key in ("type", "config"))
            user_only = found.get("exclude_kernel") if attributes else _USER_MODIFIER.search(name)
            self.header.declare(name, kind == PERF_TYPE_SOFTWARE, config, bool(user_only))
        return self._events[name]

    def _new_place(self, pid: int, frame: PrintedFrame) -> int:
        return self.collector.place(pid, frame.address, frame.path, self.frames[frame])


def read_text(path: Path, file: BinaryIO, binaries: Binaries, looks_like: str | None) -> Profile:
    """`looks_like` says what kind of file it is, should it turn out to hold no samples."""
    feeder, skipped, first_skipped = _Feeder(), 0, 0
    try:
        for record in _records(path, file):
            if isinstance(record, int):
                skipped, first_skipped = skipped + 1, first_skipped or record
                if skipped > _UNREADABLE_LINES_AT_START and not feeder.frames:
                    break
            elif isinstance(record, str):
                feeder.add_line(record)
            elif record.name != LAUNCHER_NAME:
                feeder.add_sample(record)
    except OverflowError:
        raise AvxkitError(f"{path} is damaged: a sample has a number out of range") from None
    if not any(frame.address for frame in feeder.frames):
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
    file_rows, place_rows, rest, *_ = feeder.collector.tables()
    frames, files = [*feeder.frames], [binaries.identify(MappedFile(*f[:3])) for f, _ in file_rows]
    seen = [
        (frames[row[-1]], None if row[0] is None else files[row[0]], row[1]) for row in place_rows
    ]
    loaded = [file for file, (_, is_loaded) in zip(files, file_rows, strict=True) if is_loaded]
    collected = Collected(feeder.header, loaded, places_of(seen, files, binaries), *rest)
    return assemble(collected._replace(lost=feeder.lost, short_threads=None), binaries)


def _records(path: Path, file: BinaryIO) -> Iterator[Sample | str | int]:
    """Refuses text that goes on and on without a sample, before it fills the memory."""
    text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
    lines_since = characters_since = 0

    def lines() -> Iterator[str]:
        nonlocal lines_since, characters_since
        while line := text.readline(_LONGEST_LINE + 1):
            lines_since, characters_since = lines_since + 1, characters_since + len(line)
            if len(line) > _LONGEST_LINE:
                excess = f"a line of over {_LONGEST_LINE >> 20} MB"
            elif lines_since > _MOST_LINES_A_RECORD or characters_since > _MOST_CHARACTERS_A_RECORD:
                amount = f"{_MOST_LINES_A_RECORD:,} lines or {_MOST_CHARACTERS_A_RECORD >> 20} MB"
                excess = f"over {amount} with no new sample"
            else:
                yield line
                continue
            raise AvxkitError(f"{path} has {excess}, which is past the limit. {_EXPECTED}")

    for record in parse_script(lines()):
        if isinstance(record, Sample) or str(record).startswith("PERF_RECORD_"):
            lines_since = characters_since = 0
        yield record
