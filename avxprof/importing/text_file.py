"""Reads saved `perf script` text."""

import io
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import BinaryIO

from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import warn
from avxkit.host.workload import LAUNCHER_NAME
from avxprof.importing.assemble import assemble, collected_from, file_of
from avxprof.importing.binaries import Binaries
from avxprof.importing.header import Header
from avxprof.importing.script_text import (
    Executed,
    Forked,
    HeaderField,
    Lost,
    Mapped,
    PrintedFrame,
    Record,
    Sample,
    Unreadable,
    parse_script,
)
from avxprof.importing.text_places import Sighting, places_of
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


class _Feeder:
    """Hands records to the native collector, which knows frames and events by number."""

    def __init__(self) -> None:
        self.collector, self.header = TextCollector(), Header()
        self.frames, self.events = Numbering[PrintedFrame](), Numbering[str]()
        self.without_periods: set[str] = set()
        self.lost = 0
        self._row, self._meaning = cache(self._new_row), cache(self.header.event)

    def add(self, record: Record) -> None:
        match record:
            case Sample() if record.name != LAUNCHER_NAME:
                self._add_sample(record)
            case Mapped(pid, span, path, build_id, inode):
                self.collector.map(pid, span, os.fsencode(path), bytes.fromhex(build_id), inode)
            case Forked(pid, parent) if pid != parent:
                self.collector.fork(pid, parent)
            case Executed(pid):
                self.collector.exec(pid)
            case Lost(samples):
                self.lost += samples
            case HeaderField(name, value):
                self.header.add(name, value)

    def _add_sample(self, sample: Sample) -> None:
        if sample.period is None:
            self.without_periods.add(sample.event)
        weight = 1 if sample.period is None else sample.period
        chain = sample.chain or [sample.leaf or PrintedFrame(0, UNKNOWN)]
        is_throttle = self._meaning(sample.event).name == "throttle"
        branches = dict.fromkeys(sample.branches) if is_throttle else ()
        self.collector.add(
            (sample.pid, sample.tid, os.fsencode(sample.name)),
            (self.events[sample.event], sample.cpu, sample.time, weight),
            list(map(self._row, chain)),
            [[self._row(PrintedFrame(address)) for address in ends] for ends in branches],
        )

    def _new_row(self, frame: PrintedFrame) -> tuple[int, int, bytes | None]:
        path = None if frame.path is None else os.fsencode(frame.path)
        return self.frames[frame], frame.address, path


def read_text(path: Path, file: BinaryIO, binaries: Binaries, looks_like: str | None) -> Profile:
    """`looks_like` says what kind of file it is, should it turn out to hold no samples."""
    feeder = _Feeder()
    skipped = first_skipped = 0
    for record in _records(path, file):
        try:
            feeder.add(record)
        except OverflowError:
            raise AvxkitError(f"{path} is damaged: a sample has a number out of range") from None
        if isinstance(record, Unreadable):
            skipped, first_skipped = skipped + 1, first_skipped or record.line_number
            if skipped > _UNREADABLE_LINES_AT_START and not feeder.frames:
                break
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
    return _profile_of(feeder, binaries)


def _profile_of(feeder: _Feeder, binaries: Binaries) -> Profile:
    tables, labels = feeder.collector.finish()
    file_rows, place_rows, *_ = tables
    frames, files = list(feeder.frames), [binaries.identify(file_of(row)) for row, _ in file_rows]
    sightings = [
        Sighting(frames[label], None if file is None else files[file], offset)
        for label, (file, offset, *_) in zip(labels, place_rows, strict=True)
    ]
    places = places_of(sightings, files, binaries)
    names = list(dict.fromkeys([*feeder.events, *feeder.header.event_names]))
    collected = collected_from(tables, feeder.header, names, files, places, feeder.without_periods)
    return assemble(collected._replace(lost=feeder.lost, short_threads=None), binaries)


def _records(path: Path, file: BinaryIO) -> Iterator[Record]:
    """Refuses text that goes on and on without a sample, before it fills the memory."""
    text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
    lines_since = characters_since = 0

    def lines() -> Iterator[str]:
        nonlocal lines_since, characters_since
        while line := text.readline(_LONGEST_LINE + 1):
            lines_since += 1
            characters_since += len(line)
            if len(line) > _LONGEST_LINE:
                raise _past_limit(path, f"a line of over {_LONGEST_LINE >> 20} MB")
            if lines_since > _MOST_LINES_A_RECORD or characters_since > _MOST_CHARACTERS_A_RECORD:
                amount = f"{_MOST_LINES_A_RECORD:,} lines or {_MOST_CHARACTERS_A_RECORD >> 20} MB"
                raise _past_limit(path, f"over {amount} with no new sample")
            yield line

    for record in parse_script(lines()):
        if not isinstance(record, Unreadable | HeaderField):
            lines_since = characters_since = 0
        yield record


def _past_limit(path: Path, excess: str) -> AvxkitError:
    return AvxkitError(f"{path} has {excess}, which is past the limit. {_EXPECTED}")
