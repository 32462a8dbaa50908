"""Reads perf.data, from a file or as perf writes it, through the native reader."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Literal, Protocol

from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import warn
from avxkit.host.workload import LAUNCHER_NAME
from avxprof.importing.assemble import Collected, collected_from, file_of
from avxprof.importing.binaries import VDSO, Binaries, NotScannable, is_file
from avxprof.importing.header import Attributes, Header
from avxprof.importing.memory_names import JitNames, KernelNames, is_running_kernel
from avxprof.importing.records import KERNEL_HALF, FileOffset, MappedFile, Place
from avxprof.native import BurstWatcher, Module, read_perf_data
from avxprof.profile.model import JIT, UNKNOWN, is_made_at_run_time

if TYPE_CHECKING:
    from avxprof.native import EventRow, FileRow, PlaceRow

KERNEL = "[kernel.kallsyms]"
# The event that holds a burst watcher's hits. A sample's weight is the number of its hit.
BURST_HITS = "burst hits"
_JITDUMP = re.compile(r"/jit-(\d+)\.dump$")


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class PerfData:
    """One recording. The native reader calls `begin` and `open` on it as it goes.

    `identify` may correct a file that perf found by its path in a running process.
    """

    def __init__(
        self,
        binaries: Binaries,
        identify: Callable[[int, MappedFile], MappedFile] = lambda _pid, file: file,
    ) -> None:
        self.binaries = binaries
        self.watcher: BurstWatcher | None = None
        self.only_pids: list[int] | None = None
        """Records of all but these processes and their descendants are dropped."""
        self._identify = identify
        self._header = Header()
        self._event_names: list[str] = []
        self._is_live = binaries.recorded_at_ns is not None
        self._file = cache(self._new_file)

    def read(self, name: str, sources: Sequence[int | Readable]) -> Collected:
        """A source may be a descriptor, of a file that can be mapped."""
        try:
            tables = read_perf_data(
                sources, self, LAUNCHER_NAME.encode(), self._is_live, self.watcher, self.only_pids
            )
        except ValueError as error:
            raise AvxkitError(
                f"cannot read {name}: it is damaged or cut short ({error}). Copy it again."
            ) from None
        file_rows, place_rows, *_, (_, _, _, anchor, is_cut) = tables
        if is_cut:
            warn(
                f"{name} ends in the middle of a record, so the rest of the recording is missing. "
                "The figures cover only what came before."
            )
        files = [self._file(row) for row, _ in file_rows]
        self._event_names += [BURST_HITS] if self.watcher else []
        places = self._places(place_rows, files, anchor)
        return collected_from(tables, self._header, self._event_names, files, places)

    def begin(
        self,
        fields: list[tuple[str, str]],
        events: "list[EventRow]",
        build_ids: list[tuple[bytes, bytes]],
    ) -> list[bool]:
        """Takes in the header. Returns for each event whether its branch records are of use."""
        for field in fields:
            self._header.add(*field)
        for (name, generic), is_software, config, excludes_kernel in events:
            name = name or _name_of(generic, config)
            self._header.declare(name, Attributes(is_software, config, excludes_kernel))
            self._event_names.append(name)
        self.binaries = replace(
            self.binaries,
            build_ids={os.fsdecode(path): digits.hex() for path, digits in build_ids},
            is_local=self._is_live or self._header.is_local,
        )
        return [self._header.event(name).name == "throttle" for name in self._event_names]

    def open(self, row: "FileRow") -> Module | Literal["in memory"] | None:
        file = self._file(row)
        if is_made_at_run_time(file.path):
            return "in memory"
        if not (is_file(file.path) or file.path == VDSO):
            return None
        try:
            return self.binaries.open(file).module
        except NotScannable:
            return self.binaries.presume(file)

    def _new_file(self, row: "FileRow") -> MappedFile:
        file, found_in = file_of(row), row[-1]
        return self.binaries.identify(self._identify(found_in, file) if found_in else file)

    def _places(
        self,
        rows: "Sequence[PlaceRow]",
        files: Sequence[MappedFile],
        anchor: tuple[bytes, int] | None,
    ) -> list[Place]:
        kernel = next((f for f in files if f.path == KERNEL), MappedFile(KERNEL))
        is_known = is_running_kernel(kernel.build_id) if kernel.build_id else self.binaries.is_local
        kernel_names = KernelNames(anchor) if is_known else None
        dumps = {int(found[1]): f.path for f in files if (found := _JITDUMP.search(f.path))}
        jit_names = JitNames(dumps) if self.binaries.is_local else None
        presumed = self._presumed_names(rows, files)
        jit, unknown = MappedFile(JIT), MappedFile(UNKNOWN)
        places = []
        for index, offset, address, pid, time, block in rows:
            file, name = unknown if index is None else files[index], None
            if address is None:
                name = presumed.get((index, offset))
            elif address >= KERNEL_HALF:
                file = kernel if index is None else file
                name = kernel_names.at(address) if kernel_names else None
            elif index is not None:
                file, name = jit, jit_names.at(pid, address, time) if jit_names else None
            in_file = None if offset is None else FileOffset(offset)
            places.append(Place(file, in_file, address or offset or 0, name, block))
        return places

    def _presumed_names(
        self, rows: "Sequence[PlaceRow]", files: Sequence[MappedFile]
    ) -> dict[tuple[int | None, int | None], str | None]:
        """By file and offset, in the files that are too doubtful to scan but have not changed."""
        offsets = defaultdict(list)
        for index, offset, *_ in rows:
            if index is not None and offset is not None:
                offsets[index].append(offset)
        return {
            (index, offset): location[1][1]
            for index, some in offsets.items()
            if (module := self.binaries.presume(files[index]))
            for offset, location in zip(some, module.locate(some), strict=True)
            if location and location[1] and location[1][2]
        }


def _name_of(generic: str, config: int) -> str:
    """What perf calls an event that its recording does not name."""
    words = "-".join(re.findall("[A-Z][a-z]*", generic)).lower()
    return {"cpu-cycles": "cycles", "": f"r{config:x}"}.get(words, words)
