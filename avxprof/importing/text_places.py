"""Works out where in its file each frame of `perf script` text is.

Text that was saved with `--show-mmap-events` says where each file was loaded. Plain text has no
load addresses or build ids, so its symbols stand in for both.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import islice

from avxprof.importing.binaries import Binaries, NotScannable, is_file
from avxprof.importing.records import MappedFile, Place
from avxprof.importing.script_text import PrintedFrame
from avxprof.native import Module
from avxprof.profile.columns import Numbering
from avxprof.profile.model import UNKNOWN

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
