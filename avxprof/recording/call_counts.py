"""Counts calls to named functions exactly, with uprobes."""

import errno
import os
import shlex
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from avxkit.binary.code_map import CodeMap
from avxkit.binary.loader import program_files
from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import warn
from avxkit.host import syscalls
from avxkit.host.processes import all_processes, threads_of
from avxprof.native import Module
from avxprof.recording.mapped_files import file_mappings
from avxprof.recording.survey import total_of
from avxprof.recording.uprobes import Uprobes

_NEEDS = "It takes root (in a container, CAP_SYS_ADMIN) and a kernel with CONFIG_UPROBE_EVENTS."
_TOO_MANY = "Count fewer functions, or raise `ulimit -Hn`."
_MAY_BE_LOW = (
    "--count has no result. A thread or process that began during the recording started another, "
    "and before Linux 6.12 the kernel can then lose calls. Attach with -p once the workers run, "
    "or record the program itself and not a script that starts it."
)


@dataclass(frozen=True)
class Probe:
    name: str
    file: Path
    offset: int


def probes_for(
    requests: Sequence[str], command: Sequence[str], pids: list[int] | None
) -> list[Probe]:
    """In the command's files or, with no command, in those that the processes have mapped."""
    if command:
        return find_probes(requests, _files_of_command(command))
    routes = (mapping.reach() for mapping in file_mappings(pids or all_processes()))
    return find_probes(requests, map(Path, filter(None, routes)))


def _files_of_command(command: Sequence[str]) -> Iterator[Path]:
    """The programs named anywhere in a command, as after `env` or `sh -c`, and their libraries."""
    words = dict.fromkeys(word for argument in command for word in (argument, *argument.split()))
    for program in filter(None, map(shutil.which, words)):
        with suppress(OSError):
            yield from map(Path, program_files(program))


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
            Probe(name, code_map.path, offset)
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
    """Counts from now, or from their next exec, in the processes or (None) the whole system."""

    def __init__(
        self, probes: Sequence[Probe], pids: list[int] | None, cleanup: ExitStack, from_exec: bool
    ) -> None:
        self._cleanup, self._from_exec = cleanup, from_exec
        if pids is None:
            self._targets = [(-1, cpu) for cpu in range(os.sysconf("SC_NPROCESSORS_CONF"))]
        else:
            self._targets = [(thread, -1) for pid in pids for thread in threads_of(pid)]
        self._calls: dict[str, list[int]] = {probe.name: [] for probe in probes}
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
                self._all_starts = self._open(new_task)
                self._own_starts = self._open(new_task, inherited=False)
            for probe in probes:
                self._calls[probe.name] += self._open(uprobes.define(probe.file, probe.offset))
        except OSError as error:
            remedy = _TOO_MANY if error.errno == errno.EMFILE else _NEEDS
            raise AvxkitError(
                f"--count cannot set its uprobes: {error.strerror}. {remedy}"
            ) from None
        self.restart()

    def restart(self) -> None:
        self._before = {name: total_of(counters) for name, counters in self._calls.items()}

    def calls(self) -> dict[str, int]:
        """Since `restart`. Empty, with a warning, if some may have been lost."""
        calls = {name: total_of(some) - self._before[name] for name, some in self._calls.items()}
        if total_of(self._all_starts) > total_of(self._own_starts):
            warn(_MAY_BE_LOW)
            return {}
        return calls

    def _open(self, event_id: int, *, inherited: bool = True) -> list[int]:
        counters = []
        for thread, cpu in self._targets:
            try:
                counter = syscalls.open_tracepoint_counter(
                    event_id, thread, cpu, from_exec=self._from_exec, inherited=inherited
                )
            except OSError as error:
                # The thread has exited, or the CPU is offline.
                if error.errno not in (errno.ESRCH, errno.ENODEV):
                    raise
            else:
                self._cleanup.callback(os.close, counter)
                counters.append(counter)
        return counters
