"""A profile in pprof's format: the gzipped Profile message of google/pprof's profile.proto."""

import gzip
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from avxprof.analysis.amounts import tally
from avxprof.analysis.caveats import UNCERTAIN_CALLERS, caveats_of
from avxprof.analysis.event_meanings import choose_event, events_and_bursts
from avxprof.analysis.whereabouts import own_lines
from avxprof.profile.columns import Numbering
from avxprof.profile.model import (
    UNKNOWN,
    Frame,
    Function,
    Object,
    Profile,
    SourceLine,
    Stack,
    display_name,
    is_program,
)

_UNITS = {"ns": "nanoseconds"}
_LAST_ADDRESS = 2**64 - 1
_UNCERTAIN_FRAME = Frame(
    Function(Object("", None, False), UNCERTAIN_CALLERS, None, None, "unscanned"), 0
)


def to_pprof(profile: Profile) -> bytes:
    """Every sample, unfiltered. Each event is one of pprof's sample types."""
    return gzip.compress(b"".join(_Encoder(profile).fields()), mtime=0)


def starts_like_pprof(path: Path) -> bool:
    """Any gzip file has the same magic number, so this looks inside for the first sample type."""
    try:
        with gzip.open(path) as content:
            start = content.read(3)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return False
    return start[::2] == b"\x0a\x08"


def _busiest_program(profile: Profile) -> Object | None:
    programs = Counter[Object]()
    for stack, samples in Counter(events_and_bursts(profile)[choose_event(profile)].stacks).items():
        objects = (frame.function.object for frame in profile.stacks[stack].frames)
        programs.update(dict.fromkeys(filter(is_program, objects), samples))
    return max(programs, key=programs.__getitem__, default=None)


class _Function(NamedTuple):
    name: str
    symbol: str
    file: str


def _lines(frame: Frame) -> Iterator[tuple[_Function, int]]:
    """The functions that were inlined come first, and the frame's own last."""
    *inlined, own = own_lines(frame) or (SourceLine(None, "", 0),)
    for line in inlined:
        yield _Function(line.function or UNKNOWN, "", line.file), line.line
    yield _Function(display_name(frame.function), frame.function.symbol or "", own.file), own.line


class _Encoder:
    """Ids are one more than a table's index, since pprof takes 0 for none."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._events = events_and_bursts(profile)
        self._strings: Numbering[str] = Numbering()
        self._frames: Numbering[Frame] = Numbering()
        self._functions: Numbering[_Function] = Numbering()
        self._objects: Numbering[Object] = Numbering()
        self._strings[""]  # The format requires the empty string first.
        if program := _busiest_program(profile):
            self._objects[program]  # pprof takes the first mapping for the program.

    def fields(self) -> Iterator[bytes]:
        """Each table is written only after all that refers to it."""
        profile = self._profile
        for event, samples in self._events.items():
            unit = _UNITS.get(samples.unit, "count")
            yield _message(1, self._text(1, event), self._text(2, unit))
        yield from self._samples()
        yield from map(self._location, self._frames)
        yield from map(self._function, self._functions)
        yield from map(self._mapping, self._objects)
        yield _number(10, round(profile.seconds * 1e9))
        caveats = caveats_of(profile)
        yield from (self._text(13, comment) for comment in (*caveats.sentences, *caveats.notes))
        yield self._text(14, choose_event(profile))
        yield from (_message(6, text.encode(errors="backslashreplace")) for text in self._strings)

    def _samples(self) -> Iterator[bytes]:
        profile = self._profile
        locations = [self._location_ids(stack) for stack in profile.stacks]
        for event, samples in self._events.items():
            keys = zip(samples.stacks, samples.processes, samples.cpus, strict=True)
            for (stack, process, cpu), amount in tally(keys, samples.weights).items():
                values = _packed(2, (amount.weight if e == event else 0 for e in self._events))
                yield _message(2, locations[stack], values, *self._labels(stack, process, cpu))

    def _location_ids(self, stack: Stack) -> bytes:
        leaf, *callers = stack.frames
        frames = (leaf, _UNCERTAIN_FRAME, *callers) if stack.uncertain else stack.frames
        return _packed(1, (self._frames[frame] + 1 for frame in frames))

    def _labels(self, stack: int, process: int, cpu: int) -> list[bytes]:
        profile = self._profile
        labels = {
            "class": profile.stacks[stack].code_class,
            "host": profile.processes[process].host.name,
            "cpu": str(cpu) if cpu >= 0 else "",
            "process": profile.processes[process].name,
            # Servers that store profiles drop comments, but keep labels.
            "simulated": "true" if profile.simulated else "",
        }
        return [
            _message(3, self._text(1, key), self._text(2, value))
            for key, value in labels.items()
            if value
        ]

    def _location(self, frame: Frame) -> bytes:
        return _message(
            4,
            _number(1, self._frames[frame] + 1),
            _number(2, self._objects[frame.function.object] + 1),
            _number(3, frame.address),
            *(
                _message(4, _number(1, self._functions[function] + 1), _number(2, line))
                for function, line in _lines(frame)
            ),
        )

    def _function(self, function: _Function) -> bytes:
        return _message(
            5,
            _number(1, self._functions[function] + 1),
            self._text(2, function.name),
            self._text(3, function.symbol),
            self._text(4, function.file),
        )

    def _mapping(self, mapped: Object) -> bytes:
        # Functions, file names, lines and inlined frames: pprof is to look for none of them.
        has_symbols = (_number(field, True) for field in (7, 8, 9, 10))
        return _message(
            3,
            _number(1, self._objects[mapped] + 1),
            _number(3, _LAST_ADDRESS),
            self._text(5, mapped.path),
            self._text(6, mapped.build_id or ""),
            *has_symbols,
        )

    def _text(self, field: int, text: str) -> bytes:
        return _number(field, self._strings[text])


def _number(field: int, value: int) -> bytes:
    return _varint(field << 3) + _varint(value)


def _message(field: int, *parts: bytes) -> bytes:
    payload = b"".join(parts)
    return _varint(field << 3 | 2) + _varint(len(payload)) + payload


def _packed(field: int, values: Iterable[int]) -> bytes:
    return _message(field, *map(_varint, values))


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
