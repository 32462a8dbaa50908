"""Drives one run of `perf record`."""

import fcntl
import mmap
import os
import signal
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from threading import Event, Thread
from typing import BinaryIO

from avxkit.console.errors import AvxkitError
from avxkit.host.perf import perf_failure, running_perf
from avxprof.importing.header import FAST_TIMER, SLOW_TIMER
from avxprof.recording.plan import Plan

# Each CPU's buffer. perf's default of 512 KB overflows at the first hiccup of its reader.
_BUFFER_KILOBYTES = (4096, 2048, 1024, 512, 128)
_THREAD_BUFFER_KILOBYTES = (128, 64, 32)
# perf opens an event for each thread on each CPU, and lists them all in a record of at most 64 KB.
MOST_EVENTS = 8000
_ATTACH_ATTEMPTS = 3
# perf empties its buffers this often or more, so that JIT code is read while it is still there.
_LONGEST_PAUSE = 0.03
_PING, _PINGS_AHEAD = b"ping\n", 3


class Sampler:
    """perf is sampling by the time that the constructor returns.

    `find_pids` gives the processes to attach to, or None for the whole system. With
    `is_per_thread`, each thread gets one event for all CPUs, which new threads cannot inherit.
    """

    def __init__(
        self,
        plan: Plan,
        output: BinaryIO,
        find_pids: Callable[[], list[int] | None],
        is_per_thread: bool,
    ) -> None:
        self.is_per_thread, self._can_slow_down = is_per_thread, plan.has_two_timers
        self._cleanup, self._stopping = ExitStack(), Event()
        self._waiting: deque[bytes] = deque()
        """Commands for perf, which the pacer sends in place of pings."""
        fixed = [*plan.perf_options(), "--output", "-"]
        fixed += ["--per-thread", "--timestamp"] * is_per_thread
        sizes = _THREAD_BUFFER_KILOBYTES if is_per_thread else _BUFFER_KILOBYTES
        # By a complaint of perf's: the options to try in turn for as long as perf makes it.
        choices = {
            "error mapping pages": [[f"--mmap-pages={size}K"] for size in sizes],
            # Before Linux 5.12, files are known by their inodes alone.
            "no support to record build id": [["--buildid-mmap"], []],
            # Newer kernels refuse an ordinary user who so much as asks for kernel frames.
            "perf_event_paranoid": [[], ["--user-callchains"]],
        }
        attempts, pids = _ATTACH_ATTEMPTS, find_pids()
        while True:
            target = ["--all-cpus"] if pids is None else ["--pid", ",".join(map(str, pids))]
            best = [option for ranked in choices.values() for option in ranked[0]]
            if self._launch([*fixed, *best, *target], output):
                break
            message = self._messages()
            self._cleanup.close()
            if ranked := next((r for c, r in choices.items() if c in message and r[1:]), None):
                del ranked[0]
            # A process may have exited just as perf attached, so try again if the list has changed.
            elif not (attempts := attempts - 1) or pids == (pids := find_pids()):
                raise _refusal(message, system_wide=pids is None)
        buffer_bytes = sizes[-len(choices["error mapping pages"])] << 10
        self._pause = min(buffer_bytes / plan.flow / 8, _LONGEST_PAUSE)
        if plan.has_two_timers:
            for command in _commands("disable", SLOW_TIMER):
                os.write(self._commands, command)
                os.read(self._answers, 16)
        self._pacer = Thread(target=self._pace, daemon=True)
        self._pacer.start()

    def slow_down(self) -> None:
        """Switch to the slow timer, if there is one and it does not run yet."""
        if self._can_slow_down:
            self._waiting += [*_commands("enable", SLOW_TIMER), *_commands("disable", FAST_TIMER)]
            self._can_slow_down = False

    def stop(self) -> None:
        """Have perf finish its stream. Raises if it failed."""
        self._stopping.set()
        self.perf.send_signal(signal.SIGINT)
        # Once the stream is whole, perf ends by the signal that stopped it.
        if self.perf.wait() not in (0, -signal.SIGINT):
            raise perf_failure(self._messages())

    def close(self) -> None:
        self._stopping.set()
        self.perf.kill()
        self._pacer.join()
        self._cleanup.close()

    def _pace(self) -> None:
        """Let perf go round its main loop once after each pause, and no more often.

        Once a thread that perf attached to has exited, perf's poll(2) returns at once, forever, and
        perf would keep a CPU busy. But in each round it also answers one command, such as a ping,
        and the pipe for answers holds only one. So as long as commands are waiting, perf blocks
        until we take an answer.
        """
        with suppress(BrokenPipeError):
            os.write(self._commands, _PINGS_AHEAD * _PING)
            rounds_to_hurry = 0
            while os.read(self._answers, 16):
                if self._waiting:
                    # Both timers run between two of these commands, so get through them at once.
                    os.write(self._commands, self._waiting.popleft())
                    rounds_to_hurry = _PINGS_AHEAD
                elif not self._stopping.wait(0 if rounds_to_hurry > 0 else self._pause):
                    os.write(self._commands, _PING)
                    rounds_to_hurry -= 1

    def _launch(self, arguments: Sequence[str], output: BinaryIO) -> bool:
        control, self._commands = os.pipe()
        self._cleanup.callback(os.close, self._commands)
        # With O_DIRECT each answer takes a whole page, so a pipe of one page holds only one.
        self._answers, acknowledge = os.pipe2(os.O_DIRECT | os.O_CLOEXEC)
        fcntl.fcntl(acknowledge, fcntl.F_SETPIPE_SZ, mmap.PAGESIZE)
        self._cleanup.callback(os.close, self._answers)
        # perf reads this only once its events are open and counting.
        os.write(self._commands, _PING)
        self._log = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self.perf = self._cleanup.enter_context(
            running_perf(
                *("record", "--control", f"fd:{control},{acknowledge}", *arguments),
                stdout=output,
                stderr=self._log,
                pass_fds=(control, acknowledge),
            )
        )
        os.close(control)
        os.close(acknowledge)
        return bool(os.read(self._answers, 16)) or self.perf.wait() == 0

    def _messages(self) -> str:
        log = self._log.fileno()
        return os.pread(log, os.fstat(log).st_size, 0).decode(errors="backslashreplace")


def _commands(verb: str, event: str) -> list[bytes]:
    """perf adds :u to the name if it may sample only user mode. It ignores an unknown name."""
    return [f"{verb} {name}\n".encode() for name in (event, f"{event}:u")]


def _refusal(message: str, *, system_wide: bool) -> AvxkitError:
    if "unknown option" in message:
        return AvxkitError("this perf is too old. avxprof record needs perf 5.12 or later.")
    if "synthesize attrs" in message:
        return AvxkitError(f"perf cannot attach to over {MOST_EVENTS:,} threads. Record with -a.")
    return perf_failure(message, system_wide=system_wide)
