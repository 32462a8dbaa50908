"""Starts commands with the tracer attached.

Each command is our own child, so its streams, signals and status stay its own. The tracer is a
further child, in a session of its own, where job control and Ctrl-C do not reach it. One tracer
follows every run, so that it scans each file once.
"""

import os
import pickle
import re
import signal
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from avxkit.binary.native import Cpu
from avxkit.console import signals
from avxkit.console.errors import AvxkitError
from avxkit.host import syscalls
from avxkit.host.processes import raise_file_limit
from avxkit.host.workload import Workload
from avxprof import native

# Linux lists these beside the feature that they belong to.
_COMPANIONS = {"xsave": ("xgetbv1", "xsaveerptr"), "pku": ("ospke",), "avx512f": ("avx10",)}


class Traced(NamedTuple):
    status: int
    was_interrupted: bool
    findings: dict[str, Any]


# multiprocessing has these two, but is slow to import.
def _send(end: socket.socket, value: object) -> None:
    with suppress(OSError):  # `_receive` reports that the other end is gone.
        end.sendall(pickle.dumps(value))


def _receive(end: socket.socket) -> Any:
    """The two ends take turns, so the buffer never reads into a further message."""
    with suppress(EOFError, OSError, pickle.UnpicklingError), end.makefile("rb") as stream:
        return pickle.load(stream)
    raise AvxkitError("the tracer was killed, or ran out of memory, and the command ended with it.")


class Tracer:
    def __init__(self, host: Cpu, *, wants_sha256: bool) -> None:
        self._host, self._parent = host, os.getpid()
        self._end, theirs = socket.socketpair()
        with theirs, signals.deferred():
            if os.fork() == 0:
                try:
                    _serve(self._parent, theirs, native.Tracer(wants_sha256))
                finally:
                    os._exit(0)

    def trace(self, command: Sequence[str], cpu: Cpu) -> Traced:
        with signals.deferred():
            workload = Workload(command, None, prepare=lambda: self._submit(cpu))
            workload.start()
            status = workload.wait()
            was_interrupted = workload.was_interrupted or bool(signals.next_stop_signal(0))
            return Traced(status, was_interrupted, _receive(self._end))

    def _submit(self, cpu: Cpu) -> None:
        """In the command's process, before exec: has the tracer attach, then sets the filter."""
        syscalls.allow_tracing_by_children_of(self._parent)
        cpuinfo = _cpuinfo_of(cpu, self._host).encode()
        _send(self._end, (os.getpid(), (cpu.name, cpu.vendor, cpu.signature, cpu.flags), cpuinfo))
        if refusal := _receive(self._end):
            raise AvxkitError(f"cannot trace the command: {_why_barred(refusal)}")
        try:
            native.Tracer.install_filter()
        except OSError as error:
            raise AvxkitError(
                f"the kernel refused a seccomp filter: {error}. Run this outside the sandbox or "
                "emulator that it is in."
            ) from None


def _serve(parent: int, end: socket.socket, tracer: native.Tracer) -> None:
    """In the tracer's process: follows each command that asks, until the parent has exited."""
    os.setsid()
    # The tracer may outlive the parent, and must not hold open a pipe that someone waits on.
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {end.fileno()}:
        os.dup2(null, descriptor)
    os.chdir("/")
    raise_file_limit()  # It holds each process's memory open.
    with suppress(AvxkitError):
        while True:
            pid, cpu, cpuinfo = _receive(end)
            # The kernel kills the command when the tracer ends, so no trap outlives `run`.
            syscalls.signal_when_orphaned(signal.SIGKILL)
            if os.getppid() != parent:
                return
            try:
                tracer.attach(pid, cpu, cpuinfo)
            except OSError as error:
                return _send(end, error)
            _send(end, None)
            findings = tracer.follow(pid)
            syscalls.signal_when_orphaned(0)
            _send(end, findings)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    tracer.linger()


def _why_barred(error: OSError) -> str:
    if "\nTracerPid:\t0\n" not in Path("/proc/self/status").read_text(errors="replace"):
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
    if scope == "2" and isinstance(error, PermissionError):
        return (
            "kernel.yama.ptrace_scope is 2, which leaves ptrace to root. Use sudo, or "
            "`sudo sysctl kernel.yama.ptrace_scope=1`."
        )
    return (
        f"a seccomp profile or a security module bars ptrace here: {error}. In a container, add "
        "--cap-add SYS_PTRACE."
    )


def _cpuinfo_of(cpu: Cpu, host: Cpu) -> str:
    """/proc/cpuinfo as that CPU would have it."""
    # Linux leaves out a feature that it has not turned on, though `cpuid` still shows it.
    hidden = {*cpu.lacks, *(set(host.flags) - set(cpu.flags))}
    hidden.update(name for feature in cpu.lacks for name in _COMPANIONS.get(feature, ()))
    fields = {}
    if (cpu.vendor, cpu.signature) != (host.vendor, host.signature):
        family, model = cpu.signature >> 8 & 0xF, cpu.signature >> 4 & 0xF
        fields = {
            "vendor_id": cpu.vendor,
            "cpu family": str(family + (cpu.signature >> 20 & 0xFF)),
            "model": str(model + (cpu.signature >> 12 & 0xF0)),
            "model name": cpu.name,
            "stepping": str(cpu.signature & 0xF),
        }

    def line(found: re.Match[str]) -> str:
        label, separator, value = found.groups()
        if label == "flags":
            value = " ".join(flag for flag in value.split() if flag not in hidden)
        return f"{label}{separator}{fields.get(label, value)}"

    return re.sub(r"(?m)^(.*?)(\t+: )(.*)$", line, Path("/proc/cpuinfo").read_text())
