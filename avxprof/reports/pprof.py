"""A profile in pprof's format: the gzipped Profile message of google/pprof's profile.proto."""

import gzip
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from avxprof.analysis.amounts import tally
from avxprof.analysis.caveats import UNCERTAIN_CALLERS, caveats_of
from avxprof.analysis.event_meanings import choose_event, events_and_bursts
from avxprof.analysis.whereabouts import own_lines
from avxprof.profile import model
from avxprof.profile.columns import Numbering
from avxprof.profile.model import UNKNOWN, Frame, Function, Object, Profile

_UNCERTAIN = Frame(Function(Object("", None, False), UNCERTAIN_CALLERS, None, None, "unscanned"), 0)
# The mapping spans all addresses, and pprof is to look up no functions, files, lines or inlining.
_RESOLVED = {3: 2**64 - 1, 7: True, 8: True, 9: True, 10: True}


def to_pprof(profile: Profile) -> bytes:
    """Every sample, unfiltered. Each event is one of pprof's sample types.

    A message is a dict by field number. Ids are one more than an index, since 0 stands for none.
    """
    events, caveats = events_and_bursts(profile), caveats_of(profile)
    frames, functions = Numbering[Frame](), Numbering[tuple[str, str, str]]()
    # pprof takes the first mapping for the program.
    objects = Numbering(dict.fromkeys(_busiest_program(profile), 0))

    @cache
    def locations(index: int) -> bytes:
        leaf, *callers = (stack := profile.stacks[index]).frames
        path = (leaf, *[_UNCERTAIN] * stack.uncertain, *callers)
        return b"".join(_varint(frames[frame] + 1) for frame in path)

    def samples() -> Iterator[dict[int, object]]:
        for event, own in events.items():
            keys = zip(own.stacks, own.processes, own.cpus, strict=True)
            for (stack, thread, cpu), amount in tally(keys, own.weights).items():
                labels = {
                    "class": profile.stacks[stack].code_class,
                    "host": profile.processes[thread].host.name,
                    "cpu": str(cpu) if cpu >= 0 else "",
                    "process": profile.processes[thread].name,
                    # Servers that store profiles drop comments, but keep labels.
                    "simulated": "true" * profile.simulated,
                }
                pairs = [{1: key, 2: value} for key, value in labels.items() if value]
                values = b"".join(_varint(amount.weight * (name == event)) for name in events)
                yield {1: locations(stack), 2: values, 3: pairs}

    def lines(frame: Frame) -> list[dict[int, int]]:
        """The functions that were inlined come first, and the frame's own last."""
        *inlined, own = own_lines(frame) or (model.SourceLine(None, "", 0),)
        found = [((at.function or UNKNOWN, "", at.file), at.line) for at in inlined]
        name, symbol = model.display_name(frame.function), frame.function.symbol or ""
        found.append(((name, symbol, own.file), own.line))
        return [{1: functions[function] + 1, 2: line} for function, line in found]

    # Each table is listed only after all that refers to it.
    message = {
        1: [{1: e, 2: "nanoseconds" if s.unit == "ns" else "count"} for e, s in events.items()],
        2: list(samples()),
        4: [
            {1: index + 1, 2: objects[frame.function.object] + 1, 3: frame.address, 4: lines(frame)}
            for frame, index in frames.items()
        ],
        5: [{1: i + 1, 2: name, 3: raw, 4: file} for (name, raw, file), i in functions.items()],
        3: [{1: i + 1, 5: o.path, 6: o.build_id or "", **_RESOLVED} for o, i in objects.items()],
        10: round(profile.seconds * 1e9),
        13: [*caveats.sentences, *caveats.notes],
        14: choose_event(profile),
    }
    # The format requires the empty string first.
    body = _encoded(message, strings := Numbering({"": 0}))
    table = _encoded({6: [text.encode(errors="backslashreplace") for text in strings]}, strings)
    return gzip.compress(body + table, mtime=0)


def starts_like_pprof(path: Path) -> bool:
    """Any gzip file has the same magic number, so this looks inside for the first sample type."""
    try:
        with gzip.open(path) as content:
            return content.read(3)[::2] == b"\x0a\x08"
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return False


def _busiest_program(profile: Profile) -> list[Object]:
    programs = Counter[Object]()
    for stack, samples in Counter(events_and_bursts(profile)[choose_event(profile)].stacks).items():
        objects = (frame.function.object for frame in profile.stacks[stack].frames)
        programs.update(dict.fromkeys(filter(model.is_program, objects), samples))
    return [program for program, _ in programs.most_common(1)]


def _encoded(message: Mapping[int, Any], strings: Numbering[str]) -> bytes:
    """A list repeats its field, and a string becomes its index in the table of strings."""
    encoded = bytearray()
    for field, values in message.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, int | str):
                number = strings[value] if isinstance(value, str) else value
                encoded += _varint(field << 3) + _varint(number)
            else:
                payload = value if isinstance(value, bytes) else _encoded(value, strings)
                encoded += _varint(field << 3 | 2) + _varint(len(payload)) + payload
    return bytes(encoded)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
