"""The command under measurement: a child of ours and not of perf, so that its streams, signals
and exit status stay its own."""

import math
import os
import pickle
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from avxkit.console import signals
from avxkit.console.errors import WRAPPER_FAILED, AvxkitError
from avxkit.console.terminal import warn
from avxkit.host import syscalls
from avxkit.host.launch import become, cannot_run, find_program, inherited_environment
from avxkit.host.processes import children_by_parent

# As long as `docker stop` waits.
_GRACE_SECONDS = 10
_PARTING_SECONDS = 2
# The name of the process that `record` starts, until it becomes the workload.
LAUNCHER_NAME = "avxprof-launch"


class Workload:
    """Forked at once, but held until `start`, so that perf can attach before it runs.

    Use it inside `signals.deferred()`. `prepare` runs in the new process, just before its exec.
    If it raises AvxkitError, so does `start`.
    """

    def __init__(
        self,
        command: Sequence[str],
        duration: float | None,
        *,
        prepare: Callable[[], object] = lambda: None,
    ) -> None:
        self.helpers: set[int] = set()
        """Our other children, such as perf, which are no part of the workload."""
        self.deadline = math.inf
        self.was_interrupted = False
        program, self._duration = find_program(command[0]), duration
        self._started = self._timed_out = False
        self._status: int | None = None
        syscalls.adopt_orphans()
        gate, self._gate = os.pipe()
        self._exec_failure, exec_failure = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.close(self._gate)
                environment = inherited_environment()
                syscalls.name_this_process(LAUNCHER_NAME)
                if os.read(gate, 1):
                    prepare()
                    become(program, command, environment)
            except OSError as error:
                os.write(exec_failure, pickle.dumps(cannot_run(program, error.errno)))
            except AvxkitError as error:
                os.write(exec_failure, pickle.dumps(error))
            finally:
                os._exit(WRAPPER_FAILED)
        os.close(gate)
        os.close(exec_failure)

    def start(self) -> None:
        self.deadline = time.monotonic() + (self._duration or math.inf)
        os.write(self._gate, b"x")
        if failure := os.read(self._exec_failure, 1 << 16):
            raise pickle.loads(failure)
        self._started = True

    def is_over(self) -> bool:
        # With a time limit it is safe to stay for a daemon, which perf follows by itself.
        if self._poll() == 0 and self._duration is not None:
            return not self._survivors()
        return self._status is not None

    def release(self, arrived: signal.struct_siginfo | None) -> None:
        """Deal with what is still running, once perf has stopped for this signal or for none."""
        if self._duration is not None and not arrived:
            # perf may have stopped early, and the command has a right to all of its time.
            arrived = signals.wait_until(self.is_over, self.deadline)
        if self._poll() is None and arrived:
            self._pass_on(arrived)
            # A JVM writes the names of its compiled code only as it exits.
            deadline = time.monotonic() + _PARTING_SECONDS
            while self._poll() is None and time.monotonic() < deadline:
                time.sleep(0.01)
        elif self._duration is not None:
            self._timed_out = self._status is None
            self._terminate()
        elif self._status is not None and not arrived and (left := self._survivors()):
            warn(
                f"the command exited but left process {', '.join(map(str, left))} running, "
                "unmeasured from here on. To measure a daemon, give --duration, keep it in the "
                f"foreground, or attach with -p {left[0]}."
            )

    def wait(self) -> int:
        """The status as a shell would report it, or 0 if its time ran out or it never ran."""
        if self._timed_out or not self._started:
            return 0
        while (status := self._poll()) is None:
            if arrived := signals.next_stop_signal(timeout=1):
                self._pass_on(arrived)
        return status

    def _poll(self) -> int | None:
        """The command's status, if it has exited. Also collects any orphans that have."""
        with suppress(ChildProcessError):
            while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if child.si_pid in self.helpers:
                    break
                status = os.waitstatus_to_exitcode(os.waitpid(child.si_pid, 0)[1])
                if child.si_pid == self.pid:
                    self._status = status if status >= 0 else 128 - status
        return self._status

    def _survivors(self) -> list[int]:
        """The command while it runs, and the processes it has left behind."""
        children = children_by_parent().get(os.getpid(), ())
        return [pid for pid in children if pid not in self.helpers]

    def _pass_on(self, arrived: signal.struct_siginfo) -> None:
        self.was_interrupted = True
        # The terminal, which has no pid, signals the whole foreground group by itself.
        if self._status is None and (arrived.si_pid or os.getpgid(self.pid) != os.getpgrp()):
            os.kill(self.pid, arrived.si_signo)

    def _terminate(self) -> None:
        """End the command, and then whatever it leaves behind, with SIGTERM."""
        deadline = time.monotonic() + _GRACE_SECONDS
        asked: set[int] = set()
        while survivors := self._survivors():
            for pid in survivors:
                if time.monotonic() > deadline:
                    warn(f"process {pid} outlived SIGTERM by {_GRACE_SECONDS} s, and was killed")
                    os.kill(pid, signal.SIGKILL)
                    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
                elif pid not in asked:
                    asked.add(pid)
                    os.kill(pid, signal.SIGTERM)
            signals.next_stop_signal(timeout=0.1)
        self._poll()
