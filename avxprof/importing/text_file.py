"""Reads saved `perf script` text, and works out where in its file each frame is.

Text that was saved with `--show-mmap-events` says where each file was loaded. Plain text has no
load addresses or build ids, so its symbols stand in for both.
"""

import io
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import warn
from avxprof.importing.assemble import Collected, RawStack, assemble
from avxprof.importing.binaries import Binaries, NotScannable, is_file
from avxprof.importing.header import Header
from avxprof.importing.records import LAUNCHER_NAME, MappedFile, Place
from avxprof.importing.script_text import PrintedFrame, Sample, parse_script
from avxprof.native import Module
from avxprof.profile.columns import Numbering, SampleColumns
from avxprof.profile.model import UNKNOWN, Profile

_PAGE = 4096
# Plenty to judge a file by, and each costs a search of its symbols.
_SYMBOLS_TRIED = 100
_OTHER_BUILD = "the text has its functions at other addresses: is it another build?"
_UNPLACED = (
    "the text does not say where it was loaded. Save it with `perf script --show-mmap-events`, "
    "or read the perf.data"
)

# A process's mappings, oldest first: by path, and all under None. Each has its addresses, the file
# offset of the first, and its file.
_Mappings = dict[str | None, list[tuple[range, int, MappedFile]]]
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


class TextPlaces:
    """Follows what each process has mapped, and numbers the distinct places of frames."""

    def __init__(self) -> None:
        self.sightings = Numbering[tuple[PrintedFrame, MappedFile | None, int | None]]()
        """A frame, its file among its process's mappings, and its offset if that file is there."""
        self.number = cache(self._new_number)
        self._processes: dict[int, _Mappings] = defaultdict(dict)
        self._sampled: dict[int, _Mappings] = {}

    def map(self, pid: int, addresses: range, offset: int, file: MappedFile) -> None:
        for key in (file.path, None):
            self._processes[pid].setdefault(key, []).append((addresses, offset, file))
        self.number.cache_clear()

    def begin(self, pid: int, parent: int | None) -> None:
        """A process begins with its parent's mappings after a fork, and with none after an exec."""
        inherited = {} if parent is None else self._processes[parent]
        self._processes[pid] = {key: own.copy() for key, own in inherited.items()}
        self.number.cache_clear()

    def _new_number(self, pid: int, frame: PrintedFrame) -> int:
        process = self._sampled[id(self._processes[pid])] = self._processes[pid]
        mappings = process.get(frame.path, [])
        for addresses, offset, file in reversed(mappings):
            if frame.address in addresses:
                return self.sightings[frame, file, offset + frame.address - addresses.start]
        # Older perfs print file offsets in call chains, so the named file may be elsewhere.
        return self.sightings[frame, mappings[-1][2] if mappings and frame.path else None, None]

    def finish(self, binaries: Binaries) -> tuple[list[MappedFile], list[Place]]:
        """The files that the sampled processes had loaded, and the place of each number."""
        loaded = {file: None for own in self._sampled.values() for *_, file in own.get(None, ())}
        # In a non-PIE program one number can be read both ways, so other frames have to decide.
        chains_hold_offsets = any(
            frame.may_be_offset and file and offset is None and frame.file_offset is None
            for frame, file, offset in self.sightings
        )
        places = []
        unplaced: dict[MappedFile, dict[int, PrintedFrame]] = {file: {} for file in loaded}
        for index, (frame, file, offset) in enumerate(self.sightings):
            if frame.file_offset is not None:
                offset = frame.file_offset
            elif file and frame.path and frame.may_be_offset and chains_hold_offsets:
                offset = frame.address
            named = file or MappedFile(frame.path or UNKNOWN)
            if not file and offset is None:
                unplaced.setdefault(named, {})[index] = frame
            places.append(Place(named, offset and offset % 2**64, frame.address, frame.symbol))
        _place_by_symbols(places, unplaced, binaries)
        return list(loaded), places


def _place_by_symbols(
    places: list[Place], unplaced: dict[MappedFile, dict[int, PrintedFrame]], binaries: Binaries
) -> None:
    """perf prints `(inlined)` in place of the file for any function whose name in the debug
    information is not its symbol, such as a clone. It goes to the one file in which it fits."""
    orphans = {i: f for i, f in unplaced.get(MappedFile(UNKNOWN), {}).items() if f.path is None}
    fits: dict[tuple[int, bool], list[Place]] = defaultdict(list)
    for file, frames in unplaced.items():
        if not (is_file(file.path) and (frames or orphans)):
            continue
        with suppress(NotScannable, OSError):
            module = binaries.open(file).module
            if (bases := _load_addresses(module, list(frames.values()))) is None:
                binaries.refused[file] = _OTHER_BUILD
                continue
            offsets = {index: _offset(frame, bases) for index, frame in (frames | orphans).items()}
            located = module.locate([offset or 0 for offset in offsets.values()])
            if frames and not any(located[: len(frames)]):
                binaries.refused[file] = _UNPLACED
            for (index, offset), at in zip(offsets.items(), located, strict=True):
                place = places[index]._replace(file=file, offset=offset)
                if index in frames:
                    places[index] = place
                elif at and (function := at[1]):
                    (start, name, *_), frame = function, orphans[index]
                    is_named, distance = (frame.symbol or "?") in name, frame.symbol_offset
                    if is_named if distance is None else distance == at[0] - start:
                        fits[index, is_named].append(place)
    for index in orphans:
        if len(choices := fits.get((index, True)) or fits[index, False]) == 1:
            places[index] = choices[0]


def _load_addresses(module: Module, frames: Sequence[PrintedFrame]) -> list[int] | None:
    """In order. None if the symbols show the file to be another build.

    A frame printed as `name+0x1c` gives its function's start, and so the address at which its
    process loaded the file. That is 0 where perf printed file offsets.
    """
    names = dict.fromkeys(frame.symbol for frame in frames if frame.symbol)
    entries = {
        name: module.entry_offsets(name.partition("@@")[0])
        for name in islice(names, _SYMBOLS_TRIED)
    }
    bases: set[int] = set()
    fits: Counter[bool] = Counter()
    for frame in frames:
        if not (starts := entries.get(frame.symbol or "")):
            continue
        if frame.symbol_offset is None:
            here, *named = (at and at[1] for at in module.locate([frame.address, *starts]))
            fits[here in named] += frame.may_be_offset
            continue
        candidates = (frame.address - frame.symbol_offset - start for start in starts)
        found = [base for base in candidates if base % _PAGE == 0]
        bases.update(found)
        fits[bool(found)] += 1
    return None if fits[False] > fits[True] else sorted(bases)


def _offset(frame: PrintedFrame, bases: Sequence[int]) -> int | None:
    if below := bisect_right(bases, frame.address):
        return frame.address - bases[below - 1]
    return frame.address if frame.may_be_offset else None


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
            build_id, inode = mmap["build_id"] or None, int(mmap["inode"] or 0) or None
            file = MappedFile(mmap["path"], build_id, inode)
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
            self.columns.append(SampleColumns())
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
