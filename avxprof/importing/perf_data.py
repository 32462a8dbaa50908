"""Reads perf.data, from a file or as perf writes it, through the native reader."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Literal

from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import warn
from avxkit.host.workload import LAUNCHER_NAME
from avxprof.importing.assemble import Collected
from avxprof.importing.binaries import VDSO, Binaries, NotScannable, is_file
from avxprof.importing.header import Header
from avxprof.importing.memory_names import JitNames, KernelNames, is_running_kernel
from avxprof.importing.records import KERNEL_HALF, MappedFile, Place
from avxprof.native import BurstWatcher, Module, read_perf_data
from avxprof.profile.model import JIT, UNKNOWN, is_made_at_run_time

if TYPE_CHECKING:
    from avxprof.native import FileRow, PlaceRow, Source

KERNEL = "[kernel.kallsyms]"
# The event that holds a burst watcher's hits. A sample's weight is the number of its hit.
BURST_HITS = "burst hits"
_JITDUMP = re.compile(r"/jit-(\d+)\.dump$")


class PerfData:
    """One recording. The native reader calls `begin`, `declare` and `open` on it as it goes.

    `identify` may correct a file that perf found by its path in a running process.
    """

    def __init__(
        self,
        binaries: Binaries,
        identify: Callable[[int, MappedFile], MappedFile] = lambda _pid, file: file,
    ) -> None:
        self.binaries, self._identify, self._header = binaries, identify, Header()
        self.watcher: BurstWatcher | None = None
        self.only_pids: list[int] | None = None
        """Records of all but these processes and their descendants are dropped."""
        self._is_live = binaries.recorded_at_ns is not None
        self._hides_kernel = binaries.wanted == "wide stacks"
        self._file = cache(self._new_file)

    def read(self, name: str, sources: "Sequence[Source]") -> Collected:
        options = LAUNCHER_NAME, self._is_live, self._hides_kernel, self.watcher, self.only_pids
        try:
            files, places, rest, anchor, is_cut = read_perf_data(sources, self, *options)
        except ValueError as error:
            raise AvxkitError(
                f"cannot read {name}: it is damaged or cut short ({error}). Copy it again."
            ) from None
        if is_cut:
            warn(
                f"{name} ends in the middle of a record, so the rest of the recording is missing. "
                "The figures cover only what came before."
            )
        if self.watcher:
            self._header.declare(BURST_HITS)
        found = self._places(places, [self._file(row) for row, _ in files], anchor)
        return Collected(self._header, [self._file(f) for f, used in files if used], found, *rest)

    def begin(self, fields: list[tuple[str, str]], build_ids: list[tuple[str, str]]) -> None:
        self._header.fields.update(fields)
        is_local = self._is_live or self._header.is_local
        self.binaries = replace(self.binaries, build_ids=dict(build_ids), is_local=is_local)

    def declare(
        self, names: tuple[str | None, str], is_software: bool, config: int, user_only: bool
    ) -> bool:
        """Takes in the next event. Returns whether its branch records are of use."""
        # An event that its recording does not name gets the name that perf would give it.
        words = "-".join(re.findall("[A-Z][a-z]*", names[1])).lower()
        name = names[0] or {"cpu-cycles": "cycles", "": f"r{config:x}"}.get(words, words)
        return self._header.declare(name, is_software, config, user_only).name == "throttle"

    def open(self, row: "FileRow") -> Module | Literal["in memory"] | None:
        file = self._file(row)
        if is_made_at_run_time(file.path):
            return "in memory"
        try:
            is_code = is_file(file.path) or file.path == VDSO
            return self.binaries.open(file).module if is_code else None
        except NotScannable:
            return self.binaries.presume(file)

    def _new_file(self, row: "FileRow") -> MappedFile:
        file, found_in = MappedFile(*row[:3]), row[3]
        return self.binaries.identify(self._identify(found_in, file) if found_in else file)

    def _places(
        self, rows: "list[PlaceRow]", files: list[MappedFile], anchor: tuple[bytes, int] | None
    ) -> list[Place]:
        kernel = next((f for f in files if f.path == KERNEL), MappedFile(KERNEL))
        is_known = is_running_kernel(kernel.build_id) if kernel.build_id else self.binaries.is_local
        kernel_names = KernelNames(anchor) if is_known and not self._hides_kernel else None
        dumps = {int(found[1]): f.path for f in files if (found := _JITDUMP.search(f.path))}
        jit_names = JitNames(dumps) if self.binaries.is_local else None
        places: list[Place] = []
        in_files = defaultdict(list)
        for index, offset, address, pid, time, block, _ in rows:
            file, name = MappedFile(UNKNOWN) if index is None else files[index], None
            if address is None:
                in_files[file].append(len(places))
            elif address >= KERNEL_HALF:
                file = kernel if index is None else file
                name = kernel_names.at(address) if kernel_names else None
            elif index is not None:
                file, name = (
                    MappedFile(JIT),
                    jit_names.at(pid, address, time) if jit_names else None,
                )
            places.append(Place(file, offset, address or offset or 0, name, block))
        for file, own in in_files.items():
            if module := self.binaries.presume(file):
                for i, at in zip(own, module.locate([places[i].address for i in own]), strict=True):
                    if at and at[1] and at[1][2]:
                        places[i] = places[i]._replace(symbol=at[1][1])
        return places
