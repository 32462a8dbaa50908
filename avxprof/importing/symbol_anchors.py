"""Plain `perf script` text has no build ids or load addresses. Its symbols stand in for both."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import islice

from avxkit.binary.code_map import CodeMap
from avxprof.importing.address_space import MappedAddress
from avxprof.importing.binaries import NotScannable
from avxprof.importing.records import FileOffset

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
