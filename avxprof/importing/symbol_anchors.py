"""Plain `perf script` text has no build ids or load addresses. Its symbols stand in for both."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from avxkit.binary.code_map import CodeMap
from avxkit.console.errors import AvxkitError
from avxprof.importing.address_space import MappedAddress
from avxprof.importing.binaries import Binaries, NotScannable, is_file
from avxprof.importing.records import FileOffset, MappedFile

_PAGE = 4096
# Plenty to judge a file by, and each costs a search of its symbols.
_SYMBOLS_TRIED = 100


def offsets_by_symbols(
    code_map: CodeMap, places: Sequence[MappedAddress]
) -> list[FileOffset | None]:
    """Where each place is in the file. Raises if the symbols show it to be another build.

    A frame printed as `name+0x1c` gives its function's start, and so the address at which its
    process loaded the file. That is 0 where perf printed file offsets.
    """
    names = dict.fromkeys(place.printed.symbol for place in places if place.printed.symbol)
    entries = {
        name: code_map.entry_offsets(name.partition("@@")[0])
        for name in islice(names, _SYMBOLS_TRIED)
    }
    bases: set[int] = set()
    fits: Counter[bool] = Counter()
    for place in places:
        frame = place.printed
        if not (starts := entries.get(frame.symbol or "")):
            continue
        if frame.symbol_offset is None:
            fits[_is_in_function(code_map, frame.address, starts)] += place.may_be_offset
            continue
        candidates = (frame.address - frame.symbol_offset - start for start in starts)
        found = [base for base in candidates if base % _PAGE == 0]
        bases.update(found)
        fits[bool(found)] += 1
    if fits[False] > fits[True]:
        raise NotScannable("the text has its functions at other addresses: is it another build?")
    ordered = sorted(bases)
    return [_offset(place, ordered) for place in places]


def with_files_for_inlined(
    places: Sequence[MappedAddress], loaded: Sequence[MappedFile], binaries: Binaries
) -> list[MappedAddress]:
    """perf prints `(inlined)` in place of the file for any function whose name in the debug
    information is not its symbol, such as a clone. It is in the one file in which it fits."""
    orphans = [place for place in places if place.printed.inlined and not place.mapped]
    anchors: dict[MappedFile, list[MappedAddress]] = {file: [] for file in loaded}
    for place in places:
        if not (place.mapped or place.printed.inlined):
            anchors.setdefault(place.file, []).append(place)
    nameless = [place._replace(printed=place.printed._replace(symbol=None)) for place in orphans]
    fits: dict[tuple[MappedAddress, bool], list[MappedAddress]] = defaultdict(list)
    for file in filter(lambda file: orphans and is_file(file.path), anchors):
        with suppress(NotScannable, AvxkitError):
            code_map = binaries.open(binaries.identify(file)).code_map
            offsets = offsets_by_symbols(code_map, [*nameless, *anchors[file]])[: len(orphans)]
            locations = code_map.locate([offset or 0 for offset in offsets])
            for place, offset, at in zip(orphans, offsets, locations, strict=True):
                if at and at.function:
                    is_named = (place.printed.symbol or "?") in at.function.name
                    distance = place.printed.symbol_offset
                    if (
                        is_named
                        if distance is None
                        else at.address - at.function.address == distance
                    ):
                        fits[place, is_named].append(MappedAddress(file, place.printed, offset))
    choices = (fits.get((place, True)) or fits.get((place, False), []) for place in places)
    return [c[0] if len(c) == 1 else place for place, c in zip(places, choices, strict=True)]


def _is_in_function(code_map: CodeMap, offset: int, starts: Sequence[int]) -> bool:
    here, *entries = (
        location.function.address if location and location.function else None
        for location in code_map.locate([offset, *starts])
    )
    return here in entries


def _offset(place: MappedAddress, bases: Sequence[int]) -> FileOffset | None:
    address = place.printed.address
    if below := bisect_right(bases, address):
        return FileOffset(address - bases[below - 1])
    return FileOffset(address) if place.may_be_offset else None
