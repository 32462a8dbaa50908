"""Starts a command with the tracer attached.

The command is our own child, so its streams, signals and status stay its own. The tracer is a
second child, in a session of its own, where job control and Ctrl-C do not reach it.
"""

import errno
import os
import pickle
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, NoReturn

from avxkit.binary.native import Cpu
from avxkit.console import signals
from avxkit.console.errors import WRAPPER_FAILED, AvxkitError
from avxkit.host import syscalls
from avxkit.host.processes import raise_file_limit
from avxkit.host.workload import Workload
from avxprof import native
from avxprof.running.cpuinfo import rewritten

if TYPE_CHECKING:
    from avxprof.native import Findings


class Traced(NamedTuple):
    status: int
    seconds: float
    """From the command's start to its end."""
    was_interrupted: bool
    findings: "Findings"


def trace(command: Sequence[str], cpu: Cpu, host: Cpu, *, hashes_files: bool) -> Traced:
    parent = os.getpid()
    of_command, of_tracer = socket.socketpair()
    with signals.deferred():
        workload = Workload(command, None, prepare=lambda: _submit(parent, of_command, of_tracer))
        of_command.close()
        reader, writer = os.pipe()
        if os.fork() == 0:
            _be_tracer(parent, workload.pid, (cpu, host), hashes_files, of_tracer, writer)
        of_tracer.close()
        os.close(writer)
        with open(reader, "rb") as results:
            workload.start()
            started = time.monotonic()
            status = workload.wait()
            seconds = time.monotonic() - started
            was_interrupted = workload.was_interrupted or bool(signals.next_stop_signal(0))
            return Traced(status, seconds, was_interrupted, _findings(results))


def _findings(results: BinaryIO) -> "Findings":
    try:
        result: Findings | str = pickle.load(results)
    except (EOFError, pickle.UnpicklingError):
        result = "the tracer was killed, or ran out of memory, and the command ended with it."
    if isinstance(result, str):
        raise AvxkitError(result)
    return result


def _submit(parent: int, own: socket.socket, others: socket.socket) -> None:
    """In the command's process, before exec: wait for the tracer, then set the filter."""
    others.close()
    syscalls.allow_tracing_by_children_of(parent)
    try:
        own.send(b"ready")
        if not own.recv(1):
            os._exit(WRAPPER_FAILED)
        native.Tracer.install_filter()
    except OSError as error:
        own.send(b"%d" % (error.errno or 0))
        os._exit(WRAPPER_FAILED)


def _be_tracer(
    parent: int,
    pid: int,
    cpus: tuple[Cpu, Cpu],
    hashes_files: bool,
    command: socket.socket,
    results: int,
) -> NoReturn:
    try:
        # The kernel kills the command when the tracer ends, so no trap outlives `run`.
        syscalls.signal_when_orphaned(signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(0)
        os.setsid()
        _keep_only(command.fileno(), results)
        tracer, result = _follow(pid, *cpus, hashes_files, command)
        syscalls.signal_when_orphaned(0)
        command.close()
        with open(results, "wb") as file:
            pickle.dump(result, file)
        if tracer:
            os.chdir("/")
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            tracer.linger()
    finally:
        os._exit(0)


def _keep_only(*kept: int) -> None:
    """The tracer may outlive us, and must not hold a pipe open whose reader waits for its end."""
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor not in kept:
            os.dup2(null, descriptor)
    # It holds each process's memory open.
    raise_file_limit()


def _follow(
    pid: int, cpu: Cpu, host: Cpu, hashes_files: bool, command: socket.socket
) -> tuple[native.Tracer | None, "Findings | str"]:
    cpuinfo = rewritten(Path("/proc/cpuinfo").read_text(), cpu, host).encode()
    command.recv(16)
    try:
        identity = (cpu.name, cpu.vendor, cpu.signature, cpu.flags)
        tracer = native.Tracer(pid, identity, cpuinfo, hashes_files)
    except OSError as error:
        return None, f"cannot trace the command: {_why_barred(error, pid)}"
    command.send(b"x")
    findings = tracer.follow()
    if failure := command.recv(16):
        return tracer, (
            f"the kernel refused a seccomp filter ({os.strerror(int(failure))}). Run this outside "
            "the sandbox or emulator that it is in."
        )
    return tracer, findings


def _why_barred(error: OSError, pid: int) -> str:
    if "\nTracerPid:\t0\n" not in Path(f"/proc/{pid}/status").read_text(errors="replace"):
        return (
            "a process can have only one tracer, and it has one. Start `avxprof run` outside the "
            "debugger, strace or other `avxprof run` that it is in."
        )
    scope = "0"
    with suppress(OSError):
        scope = Path("/proc/sys/kernel/yama/ptrace_scope").read_text().strip()
    if scope == "3":
        return (
            "kernel.yama.ptrace_scope is 3, which bars ptrace until the next boot. Use another "
            "machine, or qemu-x86_64 -cpu MODEL."
        )
    if scope == "2" and error.errno == errno.EPERM:
        return (
            "kernel.yama.ptrace_scope is 2, which leaves ptrace to root. Use sudo, or "
            "`sudo sysctl kernel.yama.ptrace_scope=1`."
        )
    return (
        f"ptrace is barred here ({os.strerror(error.errno or 0)}), by a seccomp profile or a "
        "security module. In a container, add --cap-add SYS_PTRACE."
    )
