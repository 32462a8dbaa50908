"""Works out where in its file each frame of `perf script` text is.

Text that was saved with `--show-mmap-events` says where each file was loaded. Plain text has no
load addresses or build ids, so its symbols stand in for both.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from avxprof.importing.binaries import Binaries, NotScannable, is_file
from avxprof.importing.records import FileOffset, MappedFile, Place
from avxprof.importing.script_text import PrintedFrame
from avxprof.native import Module
from avxprof.profile.model import UNKNOWN

_PAGE = 4096
# Plenty to judge a file by, and each costs a search of its symbols.
_SYMBOLS_TRIED = 100
_OTHER_BUILD = "the text has its functions at other addresses: is it another build?"
_UNPLACED = (
    "the text does not say where it was loaded. Save it with `perf script --show-mmap-events`, "
    "or read the perf.data"
)


class Sighting(NamedTuple):
    """A frame, with what its process's mappings say of it."""

    frame: PrintedFrame
    file: MappedFile | None
    offset: int | None
    """None unless that file is mapped at the printed address."""


def places_of(
    sightings: Sequence[Sighting], loaded: Sequence[MappedFile], binaries: Binaries
) -> list[Place]:
    # In a non-PIE program one number can be read both ways, so other frames have to decide.
    chains_hold_offsets = any(
        frame.may_be_offset and file and offset is None and frame.file_offset is None
        for frame, file, offset in sightings
    )
    places = []
    unplaced: dict[MappedFile, dict[int, PrintedFrame]] = {file: {} for file in loaded}
    for index, (frame, file, offset) in enumerate(sightings):
        if frame.file_offset is not None:
            offset = frame.file_offset
        elif file and frame.path and frame.may_be_offset and chains_hold_offsets:
            offset = frame.address
        named = file or MappedFile(frame.path or UNKNOWN)
        if not file and offset is None:
            unplaced.setdefault(named, {})[index] = frame
        in_file = None if offset is None else FileOffset(offset)
        places.append(Place(named, in_file, frame.address, frame.symbol))
    for index, file, in_file in _placed_by_symbols(unplaced, binaries):
        places[index] = places[index]._replace(file=file, offset=in_file)
    return places


def _placed_by_symbols(
    unplaced: dict[MappedFile, dict[int, PrintedFrame]], binaries: Binaries
) -> Iterator[tuple[int, MappedFile, FileOffset | None]]:
    """perf prints `(inlined)` in place of the file for any function whose name in the debug
    information is not its symbol, such as a clone. It goes to the one file in which it fits."""
    orphans = {i: f for i, f in unplaced.get(MappedFile(UNKNOWN), {}).items() if f.path is None}
    fits: dict[tuple[int, bool], list[tuple[MappedFile, FileOffset | None]]] = defaultdict(list)
    for file, frames in unplaced.items():
        if not (is_file(file.path) and (frames or orphans)):
            continue
        with suppress(NotScannable, OSError):
            module = binaries.open(file).module
            bases = _load_addresses(module, list(frames.values()))
            offsets = [_offset(frame, bases or ()) for frame in frames.values()]
            if bases is None:
                binaries.refuse(file, _OTHER_BUILD)
                continue
            if frames and not any(module.locate([offset or 0 for offset in offsets])):
                binaries.refuse(file, _UNPLACED)
            yield from ((index, file, at) for index, at in zip(frames, offsets, strict=True))
            for index, offset, is_named in _fitting(module, orphans, bases):
                fits[index, is_named].append((file, offset))
    for index in orphans:
        if len(choices := fits.get((index, True)) or fits[index, False]) == 1:
            yield index, *choices[0]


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
            fits[_is_in_function(module, frame.address, starts)] += frame.may_be_offset
            continue
        candidates = (frame.address - frame.symbol_offset - start for start in starts)
        found = [base for base in candidates if base % _PAGE == 0]
        bases.update(found)
        fits[bool(found)] += 1
    return None if fits[False] > fits[True] else sorted(bases)


def _fitting(
    module: Module, frames: dict[int, PrintedFrame], bases: Sequence[int]
) -> Iterator[tuple[int, FileOffset | None, bool]]:
    """Those that could be in this file, each with whether the function there has a like name."""
    offsets = [_offset(frame, bases) for frame in frames.values()]
    locations = module.locate([offset or 0 for offset in offsets])
    for (index, frame), offset, at in zip(frames.items(), offsets, locations, strict=True):
        if at and (function := at[1]):
            address, (start, name, *_) = at[0], function
            is_named = (frame.symbol or "?") in name
            is_as_far_in = address - start == frame.symbol_offset
            if is_named if frame.symbol_offset is None else is_as_far_in:
                yield index, offset, is_named


def _is_in_function(module: Module, offset: int, starts: Sequence[int]) -> bool:
    here, *entries = (at and at[1] for at in module.locate([offset, *starts]))
    return here in entries


def _offset(frame: PrintedFrame, bases: Sequence[int]) -> FileOffset | None:
    if below := bisect_right(bases, frame.address):
        return FileOffset(frame.address - bases[below - 1])
    return FileOffset(frame.address) if frame.may_be_offset else None
