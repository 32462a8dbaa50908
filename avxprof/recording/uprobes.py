"""Uprobes that are defined in tracefs for as long as this process needs them, however it ends.

A probe opened directly with perf_event_open would go with its descriptor. But it keeps a pointer
to its path, which the kernel reads again in each process that forks: the fork fails with EFAULT.
"""

import errno
import fcntl
import os
import re
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from avxkit.console.files import path_of_descriptor
from avxkit.console.terminal import warn
from avxkit.host import syscalls

_TRACEFS = Path("/sys/kernel/tracing")
_REMOVAL_SECONDS = 5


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
