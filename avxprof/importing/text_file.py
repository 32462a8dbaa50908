"""Reads saved `perf script` text."""

import io
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import warn
from avxprof.importing.assemble import assemble
from avxprof.importing.binaries import Binaries
from avxprof.importing.collector import Collector
from avxprof.importing.records import HeaderField, Record, Unreadable
from avxprof.importing.script_text import parse_script
from avxprof.importing.symbol_anchors import with_files_for_inlined
from avxprof.profile.model import Profile

# Far more than perf's warnings or a pasted prompt could account for.
_UNREADABLE_LINES_AT_START = 200
# Far more than the longest C++ symbol, and than the deepest stack or the largest header.
_LONGEST_LINE = 1 << 20
_MOST_LINES_A_RECORD, _MOST_CHARACTERS_A_RECORD = 100_000, 16 << 20
_EXPECTED = (
    "It should be an avxprof profile, a perf.data file, or the output of `perf script` as plain "
    "UTF-8 text."
)


def read_text(path: Path, file: BinaryIO, binaries: Binaries, looks_like: str | None) -> Profile:
    """`looks_like` says what kind of file it is, should it turn out to hold no samples."""
    collector = Collector()
    skipped = first_skipped = 0
    for record in _records(path, file):
        if not isinstance(record, Unreadable):
            try:
                collector.add(record)
            except OverflowError:
                raise AvxkitError(
                    f"{path} is damaged: a sample has a number out of range"
                ) from None
            continue
        skipped, first_skipped = skipped + 1, first_skipped or record.line_number
        if skipped > _UNREADABLE_LINES_AT_START and not collector.places:
            break
    if not any(place.printed.address for place in collector.places):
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
    collected = collector.finish()
    places = with_files_for_inlined(collected.places, collected.loaded, binaries)
    return assemble(replace(collected, places=places), binaries)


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
