"""Counts calls to named functions exactly, with uprobes.

They are defined in tracefs for as long as this process needs them, however it ends. A probe opened
directly with perf_event_open would go with its descriptor. But it keeps a pointer to its path,
which the kernel reads again in each process that forks: the fork fails with EFAULT.
"""

import errno
import fcntl
import os
import re
import shlex
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from avxkit.binary.code_map import CodeMap
from avxkit.binary.loader import program_files
from avxkit.console.errors import AvxkitError
from avxkit.console.files import path_of_descriptor
from avxkit.console.terminal import warn
from avxkit.host import syscalls
from avxkit.host.processes import all_processes, threads_of
from avxprof.native import Module
from avxprof.recording.cpu_time import open_counters, total_of
from avxprof.recording.survey import file_mappings

_NEEDS = "It takes root (in a container, CAP_SYS_ADMIN) and a kernel with CONFIG_UPROBE_EVENTS."
_TOO_MANY = "Count fewer functions, or raise `ulimit -Hn`."
_MAY_BE_LOW = (
    "--count has no result. A thread or process that began during the recording started another, "
    "and before Linux 6.12 the kernel can then lose calls. Attach with -p once the workers run, "
    "or record the program itself and not a script that starts it."
)


# A function's name, its file, and the file offset of a uprobe.
Probe = tuple[str, Path, int]
_TRACEFS = Path("/sys/kernel/tracing")
_REMOVAL_SECONDS = 5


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


class Uprobes:
    """A definition outlives its maker, so a child process removes them all, even after SIGKILL.

    Use it inside `signals.deferred()`.
    """

    def __init__(self, cleanup: ExitStack) -> None:
        if os.path.exists(_TRACEFS / "uprobe_events"):
            self._tracefs = _TRACEFS
        else:
            mount = syscalls.mount_unattached("tracefs")
            cleanup.callback(os.close, mount)
            self._tracefs = Path(f"/proc/self/fd/{mount}")
        # Remove the probes of earlier runs whose remover was killed too. That is safe only if no
        # other run is alive, so each run holds a shared lock.
        lock = cleanup.enter_context((self._tracefs / "uprobe_events").open("rb"))
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._remove_groups("avxprof_[0-9a-f]{8}")
        fcntl.flock(lock, fcntl.LOCK_SH)
        self._group = f"avxprof_{os.urandom(4).hex()}"
        self._defined = 0
        released, hold = os.pipe()
        self.remover = os.fork()
        if self.remover == 0:
            try:
                # Out of reach of a signal to our process group, or to all that have our name.
                os.setsid()
                syscalls.name_this_process("uprobe-remover")
                os.close(hold)
                os.read(released, 1)
                self._remove_groups(self._group)
            finally:
                os._exit(0)
        os.close(released)
        cleanup.callback(os.waitpid, self.remover, 0)
        cleanup.callback(os.close, hold)

    def define(self, path: Path, offset: int) -> int:
        """Returns the id of its trace event."""
        event = f"{self._group}/p{self._defined}"
        self._defined += 1
        # By descriptor, because this syntax has no way to quote a path.
        with path.open("rb") as file:
            place = f"{path_of_descriptor(file.fileno())}:{offset:#x}"
            _tell_kernel(self._tracefs, f"p:{event} {place}")
        return self.id_of(event)

    def id_of(self, event: str) -> int:
        """Of any trace event, given as GROUP/NAME."""
        return int((self._tracefs / "events" / event / "id").read_text())

    def _remove_groups(self, pattern: str) -> None:
        with suppress(OSError):
            definitions = (self._tracefs / "uprobe_events").read_text(errors="replace")
            for event in re.findall(rf"^p:({pattern}/\w+)", definitions, re.M):
                _remove(self._tracefs, event)


def _remove(tracefs: Path, event: str) -> None:
    """A process that is just exiting may still hold a counter, and with it the probe."""
    deadline = time.monotonic() + _REMOVAL_SECONDS
    while True:
        try:
            return _tell_kernel(tracefs, f"-:{event}")
        except OSError as error:
            if error.errno != errno.EBUSY or time.monotonic() > deadline:
                return warn(f"the uprobe {event} is still defined in tracefs: {error.strerror}")
        time.sleep(0.02)


def _tell_kernel(tracefs: Path, definition: str) -> None:
    # Opening with O_TRUNC would delete everyone else's probes, and Python's "a" mode seeks.
    with open(os.open(tracefs / "uprobe_events", os.O_WRONLY | os.O_APPEND), "wb", 0) as events:
        events.write(f"{definition}\n".encode())
