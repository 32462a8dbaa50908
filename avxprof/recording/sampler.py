"""One run of `perf record`."""

import os
import signal
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import BinaryIO

from avxkit.console.errors import AvxkitError
from avxkit.host.perf import perf_failure, running_perf

# Each CPU's buffer. perf's default of 512 KB overflows at the first hiccup of its reader.
_BUFFER_KILOBYTES = (4096, 2048, 1024, 512, 128)
_ATTACH_ATTEMPTS = 3


class Sampler:
    """Is sampling by the time its constructor returns.

    `find_pids` gives the processes to attach to, or None for the whole system.
    """

    def __init__(
        self,
        options: Sequence[str],
        output: BinaryIO,
        find_pids: Callable[[], list[int] | None],
    ) -> None:
        fixed = [*options, "--output", "-"]
        self._output = output
        self._cleanup = ExitStack()
        choices = _choices()
        attempts, pids = _ATTACH_ATTEMPTS, find_pids()
        while True:
            target = ["--all-cpus"] if pids is None else ["--pid", ",".join(map(str, pids))]
            best = [option for ranked in choices.values() for option in ranked[0]]
            if self._launch([*fixed, *best, *target]):
                return
            message = self._messages()
            self.close()
            if ranked := next((r for c, r in choices.items() if c in message and r[1:]), None):
                del ranked[0]
            # One process of the tree may have exited just then.
            elif not (attempts := attempts - 1) or pids == (pids := find_pids()):
                raise _refusal(message, system_wide=pids is None)

    @property
    def pid(self) -> int:
        return self._perf.pid

    @property
    def running(self) -> bool:
        """It stops by itself when all that it watched has exited."""
        return self._perf.poll() is None

    def flush(self) -> None:
        """Have perf empty its buffers now, so that JIT code is read while it is still there."""
        with suppress(BlockingIOError, BrokenPipeError):
            # Not again until it has answered.
            if os.read(self._answers, 16):
                os.write(self._commands, b"ping\n")

    def stop(self) -> None:
        """Have perf finish its stream. Raises if it failed."""
        self._perf.send_signal(signal.SIGINT)
        # Once the stream is whole, perf ends by the signal that stopped it.
        if self._perf.wait() not in (0, -signal.SIGINT):
            raise perf_failure(self._messages())

    def close(self) -> None:
        self._cleanup.close()

    def _launch(self, arguments: Sequence[str]) -> bool:
        control, self._commands = os.pipe()
        self._cleanup.callback(os.close, self._commands)
        self._answers, acknowledge = os.pipe()
        self._cleanup.callback(os.close, self._answers)
        # perf reads this only once its events are open and counting.
        os.write(self._commands, b"ping\n")
        self._log = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._perf = self._cleanup.enter_context(
            running_perf(
                *("record", "--control", f"fd:{control},{acknowledge}", *arguments),
                stdout=self._output,
                stderr=self._log,
                pass_fds=(control, acknowledge),
            )
        )
        os.close(control)
        os.close(acknowledge)
        if os.read(self._answers, 16):
            os.set_blocking(self._answers, False)
            with suppress(BrokenPipeError):
                os.write(self._commands, b"ping\n")
            return True
        return self._perf.wait() == 0

    def _messages(self) -> str:
        log = self._log.fileno()
        return os.pread(log, os.fstat(log).st_size, 0).decode(errors="backslashreplace")


def _choices() -> dict[str, list[list[str]]]:
    """Options to try, best first, under the complaint with which perf turns one down."""
    return {
        "error mapping pages": [["--mmap-pages", f"{size}K"] for size in _BUFFER_KILOBYTES],
        # Before Linux 5.12, files are known by their inodes alone.
        "no support to record build id": [["--buildid-mmap"], []],
        # Newer kernels refuse an ordinary user who so much as asks for kernel frames.
        "perf_event_paranoid": [[], ["--user-callchains"]],
    }


def _refusal(message: str, *, system_wide: bool) -> AvxkitError:
    if "unknown option" in message:
        return AvxkitError("this perf is too old. avxprof record needs perf 5.12 or later.")
    return perf_failure(message, system_wide=system_wide)
