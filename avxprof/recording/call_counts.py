"""Counts calls to named functions exactly, with uprobes."""

import errno
import os
import shlex
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from avxkit.binary.code_map import CodeMap
from avxkit.binary.loader import program_files
from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import warn
from avxkit.host import syscalls
from avxkit.host.processes import all_processes, threads_of
from avxprof.native import Module
from avxprof.recording.mapped_files import file_mappings
from avxprof.recording.survey import open_counters, total_of
from avxprof.recording.uprobes import Uprobes

_NEEDS = "It takes root (in a container, CAP_SYS_ADMIN) and a kernel with CONFIG_UPROBE_EVENTS."
_TOO_MANY = "Count fewer functions, or raise `ulimit -Hn`."
_MAY_BE_LOW = (
    "--count has no result. A thread or process that began during the recording started another, "
    "and before Linux 6.12 the kernel can then lose calls. Attach with -p once the workers run, "
    "or record the program itself and not a script that starts it."
)


# A function's name, its file, and the file offset of a uprobe.
Probe = tuple[str, Path, int]


def files_to_search(command: Sequence[str], pids: list[int] | None) -> Iterator[Path]:
    """The programs named anywhere in a command, as after `env` or `sh -c`, and their libraries.

    With no command, the files that the processes have mapped.
    """
    words = dict.fromkeys(word for argument in command for word in (argument, *argument.split()))
    for program in filter(None, map(shutil.which, words)):
        with suppress(OSError):
            yield from map(Path, program_files(program))
    mappings = () if command else file_mappings(pids or all_processes())
    yield from (Path(route) for mapping in mappings if (route := mapping.reach()))


def find_probes(requests: Sequence[str], files: Iterable[Path]) -> list[Probe]:
    """Each request is NAME, to look in `files`, or NAME@PATH."""
    distinct = {(status.st_dev, status.st_ino): path for path in files if (status := path.stat())}
    code_maps = []
    for path in distinct.values():
        with suppress(AvxkitError):
            code_maps.append(CodeMap(path))
    probes: list[Probe] = []
    for request in dict.fromkeys(requests):
        name, _, named_file = request.partition("@")
        found = [
            (name, code_map.path, offset)
            for code_map in ([CodeMap(Path(named_file))] if named_file else code_maps)
            for offset in probe_offsets(code_map, name)
        ]
        if not found:
            raise AvxkitError(
                f"--count: no function {name} in {named_file or 'the workload or its libraries'}. "
                "It needs a symbol. For a library that is loaded later, or a program that a "
                f"script starts, name the file: --count {shlex.quote(name)}@PATH"
            )
        probes += found
    return probes


def probe_offsets(code_map: CodeMap, name: str) -> set[int]:
    """File offsets whose hits add up to the calls of all functions of that name in a file."""
    module = Module(code_map.path, code_map.debug_file)
    offsets = list(map(module.probe_offsets, module.entry_offsets(name)))
    if not all(offsets):
        raise AvxkitError(
            f"--count cannot count {name} in {code_map.path}: it starts with a loop, or with an "
            "instruction that a uprobe may corrupt, and no other is sure to run once for each "
            "call. Count the function that calls it."
        )
    return set[int]().union(*offsets)


class CallCounter:
    """Counts from `start`, or from their next exec, in the processes or (None) the whole system."""

    def __init__(
        self, probes: Sequence[Probe], pids: list[int] | None, cleanup: ExitStack, from_exec: bool
    ) -> None:
        targets = [(thread, -1) for pid in pids or () for thread in threads_of(pid)]
        if pids is None:
            targets = [(-1, cpu) for cpu in range(os.sysconf("SC_NPROCESSORS_CONF"))]

        def count(event_id: int, *, inherited: bool = True) -> list[int]:
            options = {"from_exec": from_exec, "inherited": inherited}
            open_one = partial(syscalls.open_tracepoint_counter, event_id, **options)
            return open_counters(open_one, targets, cleanup)

        self._calls: dict[str, list[int]] = {name: [] for name, *_ in probes}
        self._own_starts: list[int] = []
        self._all_starts: list[int] = []
        try:
            uprobes = Uprobes(cleanup)
            self.helper = uprobes.remover
            if pids is not None and syscalls.trades_counters():
                # This kernel can lose calls when a parent and its child swap their counters. A
                # counter that is not inherited stops the first threads from swapping. Their
                # children still may, so count the threads and processes that those start.
                new_task = uprobes.id_of("task/task_newtask")
                self._all_starts = count(new_task)
                self._own_starts = count(new_task, inherited=False)
            for name, file, offset in probes:
                self._calls[name] += count(uprobes.define(file, offset))
        except OSError as error:
            remedy = _TOO_MANY if error.errno == errno.EMFILE else _NEEDS
            message = f"--count cannot set its uprobes: {error.strerror}. {remedy}"
            raise AvxkitError(message) from None

    def start(self) -> None:
        self._before = {name: total_of(counters) for name, counters in self._calls.items()}

    def calls(self) -> dict[str, int]:
        """Since `start`. Empty, with a warning, if some may have been lost."""
        calls = {name: total_of(some) - self._before[name] for name, some in self._calls.items()}
        if total_of(self._all_starts) > total_of(self._own_starts):
            warn(_MAY_BE_LOW)
            return {}
        return calls
