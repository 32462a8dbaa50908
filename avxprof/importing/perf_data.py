"""Reads perf.data, from a file or as perf writes it, through the native reader."""

import os
import re
import struct
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, BinaryIO

from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import warn
from avxprof.importing.assemble import Collected
from avxprof.importing.binaries import VDSO, Binaries, NotScannable, is_file
from avxprof.importing.header import PerfHeader
from avxprof.importing.memory_names import JitNames, is_running_kernel, kernel_names
from avxprof.importing.records import KERNEL_HALF, LAUNCHER_NAME, MappedFile, Place
from avxprof.native import BurstWatcher, Module, read_perf_data
from avxprof.profile.columns import COLUMN_TYPES
from avxprof.profile.model import JIT, UNKNOWN, Samples, is_made_at_run_time

if TYPE_CHECKING:
    from avxprof.native import EventRow, FileRow, PlaceRow, Readable

KERNEL = "[kernel.kallsyms]"
# The event that holds a burst watcher's hits. A sample's weight is the number of its hit.
BURST_HITS = "burst hits"
_JITDUMP = re.compile(r"/jit-(\d+)\.dump$")
# A counter that ran for nearly as long as the longest was not multiplexed.
_ALWAYS_RUNNING = 0.98


class PerfData:
    """One recording. The native reader takes its options from the public attributes.

    `identify` may correct a file that perf found by its path in a running process.
    """

    def __init__(
        self,
        binaries: Binaries,
        identify: Callable[[int, MappedFile], MappedFile] = lambda _pid, file: file,
    ) -> None:
        self.binaries, self._identify, self._header = binaries, identify, PerfHeader()
        self.ignored_name = LAUNCHER_NAME
        """Samples of threads with this name are left out."""
        self.is_live = binaries.recorded_at_ns is not None
        """Code that is in no file is read from memory."""
        self.hides_kernel = binaries.wanted == "wide stacks"
        """All samples in the kernel get one place and no callers, since they will not be shown."""
        self.watcher: BurstWatcher | None = None
        self.only_pids: set[int] | None = None
        """Records of all but these processes and their descendants are dropped."""

    def read(self, name: str, files: Sequence[BinaryIO], stream: "Readable | None") -> Collected:
        """Reads either regular files, of which the first has the header, or a stream."""
        header = self._header
        try:
            streamed = (header.read_pipe(stream), stream) if stream else None
            spans = [(file.fileno(), *header.read_file(file)) for file in files[:1]]
            spans += [(file.fileno(), 0, os.fstat(file.fileno()).st_size) for file in files[1:]]
            self.binaries.is_local = self.is_live or header.is_local
            events = [(e.name, *a) for e, a in zip(header.events, header.attributes, strict=True)]
            tables, is_cut = read_perf_data(spans, streamed, events, self, self._open)
            if is_cut and not (header.is_pipe or files[1:]):
                raise ValueError("a record is too long")
        except (ValueError, struct.error) as error:
            raise AvxkitError(
                f"cannot read {name}: it is damaged or cut short ({error}). Copy it again."
            ) from None
        if is_cut:
            warn(
                f"{name} ends in the middle of a record, so the rest of the recording is missing. "
                "The figures cover only what came before."
            )
        header.declare(BURST_HITS)
        file_rows, place_rows, anchor, columns, rest = tables
        mapped = [self._file(row) for row, _ in file_rows]
        loaded = [file for file, row in zip(mapped, file_rows, strict=True) if row[1]]
        places = self._places(place_rows, mapped, anchor)
        return Collected(header, loaded, places, _samples(columns), *rest)

    def _open(self, row: "FileRow") -> tuple[Module | None, bool]:
        """The file's code if it is at hand, and whether that code was made at run time."""
        file = self._file(row)
        if not (is_file(file.path) or file.path == VDSO):
            return None, is_made_at_run_time(file.path)
        try:
            return self.binaries.open(file).module, False
        except NotScannable:
            return self.binaries.presume(file), False

    def _file(self, row: "FileRow") -> MappedFile:
        file, found_in = MappedFile(*row[:3]), row[3]
        file = self._identify(found_in, file) if found_in else file
        build_id = file.build_id or self._header.build_ids.get(file.path)
        return MappedFile(file.path, build_id) if build_id else file

    def _places(
        self, rows: "list[PlaceRow]", files: list[MappedFile], anchor: tuple[bytes, int] | None
    ) -> list[Place]:
        kernel = next((f for f in files if f.path == KERNEL), MappedFile(KERNEL))
        is_local = self.binaries.is_local
        is_known = is_running_kernel(kernel.build_id) if kernel.build_id else is_local
        is_wanted = not self.hides_kernel and any((row[2] or 0) >= KERNEL_HALF for row in rows)
        in_kernel = kernel_names(anchor) if is_known and is_wanted else None
        jit_names = JitNames({int(m[1]): f.path for f in files if (m := _JITDUMP.search(f.path))})
        places: list[Place] = []
        in_files = defaultdict(list)
        for index, offset, address, pid, time, block in rows:
            file, name = MappedFile(UNKNOWN) if index is None else files[index], None
            if address is None:
                in_files[file].append(len(places))
            elif address >= KERNEL_HALF:
                file = kernel if index is None else file
                name = in_kernel(address) if in_kernel else None
            elif index is not None:
                file, name = MappedFile(JIT), jit_names.at(pid, address, time) if is_local else None
            places.append(Place(file, offset, address or offset or 0, name, block))
        for file, own in in_files.items():
            if module := self.binaries.presume(file):
                for i, at in zip(own, module.locate([places[i].address for i in own]), strict=True):
                    if at and at[1] and at[1][2]:
                        places[i] = places[i]._replace(symbol=at[1][1])
        return places


def _samples(rows: "Sequence[EventRow]") -> list[Samples]:
    longest, samples = max(ran for *_, ran in rows) or 1, []
    for packed, made_up, ran in rows:
        stacks, threads, cpus, times, weights = map(array, COLUMN_TYPES.values(), packed)
        throttled = made_up and made_up / sum(weights)
        running = ran / longest if 0 < ran / longest < _ALWAYS_RUNNING else 1.0
        samples.append(Samples("", stacks, threads, cpus, times, weights, throttled, running))
    return samples
