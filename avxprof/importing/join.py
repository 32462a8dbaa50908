"""Joins each distinct place in a recording to the scan of its file."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache

from avxkit.console.errors import AvxkitError
from avxprof.importing.address_space import MappedAddress
from avxprof.importing.binaries import NotScannable, is_file
from avxprof.importing.records import FileOffset, MappedFile, readable
from avxprof.importing.scans import Scans
from avxprof.importing.spots import ResolvedAddress, UnscannedFile
from avxprof.importing.symbol_anchors import offsets_by_symbols
from avxprof.profile.model import Function

_UNPLACED = (
    "the text does not say where it was loaded. Save it with `perf script --show-mmap-events`, "
    "or read the perf.data"
)
# In place of an offset that could not be worked out. No code is there.
_ELF_HEADER = FileOffset(0)


class Join:
    """The spot of each place, the wide functions of all files, and what went unscanned.

    `keeps_name` says whether perf's names can be trusted for a file that is not scanned.
    """

    def __init__(
        self,
        places: Sequence[MappedAddress],
        loaded: Iterable[MappedFile],
        scans: Scans,
        keeps_name: Callable[[MappedFile], bool],
    ) -> None:
        self.wide_functions: dict[Function, None] = {}
        self.unscanned: dict[str, list[str]] = defaultdict(list)
        """The paths of the files that ran but could not be scanned, by reason."""
        self._scans, binaries = scans, scans.binaries
        # In a non-PIE program one number can be read both ways, so other frames have to decide.
        self._chains_hold_offsets = any(
            place.mapped and place.may_be_offset and place.offset is None for place in places
        )
        identify = cache(binaries.identify)
        by_file: dict[MappedFile, list[MappedAddress]] = {identify(file): [] for file in loaded}
        for place in places:
            by_file.setdefault(identify(place.file), []).append(place)
        spots: dict[MappedAddress, ResolvedAddress] = {}
        for file, group in by_file.items():
            unscanned = UnscannedFile(file, named=keeps_name(file))
            for place, spot in zip(group, self._spots_in(file, group), strict=True):
                spots[place] = spot or unscanned.spot(place)
        self.spots = [spots[place] for place in places]

    def _spots_in(
        self, file: MappedFile, places: Sequence[MappedAddress]
    ) -> Sequence[ResolvedAddress | None]:
        try:
            if is_file(file.path):
                return self._scan(file, places)
        except (NotScannable, AvxkitError) as reason:
            if places:
                self.unscanned[str(reason)].append(readable(file.path))
        return [None] * len(places)

    def _scan(
        self, file: MappedFile, places: Sequence[MappedAddress]
    ) -> Sequence[ResolvedAddress | None]:
        scanned = self._scans.take(file)
        unmapped = [place for place in places if not place.mapped]
        guesses = offsets_by_symbols(scanned.code_map, unmapped)
        remaining = iter(guesses)
        offsets = [self._offset(place) if place.mapped else next(remaining) for place in places]
        spots = scanned.spots(places, [offset or _ELF_HEADER for offset in offsets])
        if guesses and not any(spots):
            raise NotScannable(_UNPLACED)
        self.wide_functions |= dict.fromkeys(scanned.wide_functions)
        return spots

    def _offset(self, place: MappedAddress) -> FileOffset | None:
        if place.may_be_offset and self._chains_hold_offsets:
            return FileOffset(place.printed.address)
        return place.offset
