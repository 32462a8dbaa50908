"""The few x86-64 Linux system calls that Python does not wrap."""

import ctypes
import errno
import os
import struct
from contextlib import suppress
from functools import cache

_PRCTL, _PERF_EVENT_OPEN, _FSOPEN, _FSCONFIG, _FSMOUNT = 157, 298, 430, 431, 432
_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_PR_SET_PTRACER = 0x59616D61
_FS_CLOEXEC, _FSCONFIG_CMD_CREATE = 1, 6
_PERF_TYPE_SOFTWARE, _PERF_TYPE_TRACEPOINT, _TASK_CLOCK, _PERF_FLAG_FD_CLOEXEC = 1, 2, 1, 8
_DISABLED, _INHERIT, _EXCLUDE_KERNEL, _ENABLE_ON_EXEC = 1 << 0, 1 << 1, 1 << 5, 1 << 12
_FROM_EXEC = _DISABLED | _ENABLE_ON_EXEC
# The first version of perf_event_attr: type, size, config, sample_type, flags.
_EVENT_ATTRIBUTES = struct.Struct("IIQ8xQ8xQ16x")
_SAMPLE_TID_AND_READ = 1 << 1 | 1 << 4

_libc = ctypes.CDLL(None, use_errno=True)


def name_this_process(name: str) -> None:
    _syscall(_PRCTL, _PR_SET_NAME, name.encode())


def adopt_orphans() -> None:
    """Descendants whose parents exit become children of this process, not of init."""
    _syscall(_PRCTL, _PR_SET_CHILD_SUBREAPER, 1)


def signal_when_orphaned(number: int) -> None:
    """This process gets the signal when the thread that forked it ends."""
    _syscall(_PRCTL, _PR_SET_PDEATHSIG, number)


def allow_tracing_by_children_of(pid: int) -> None:
    """Yama would let only this process's ancestors trace it. A kernel without Yama refuses."""
    with suppress(OSError):
        _syscall(_PRCTL, _PR_SET_PTRACER, pid)


def mount_unattached(file_system: str) -> int:
    """Mount a file system at no path. It lasts as long as the returned descriptor."""
    context = _syscall(_FSOPEN, file_system.encode(), _FS_CLOEXEC)
    try:
        _syscall(_FSCONFIG, context, _FSCONFIG_CMD_CREATE, 0, 0, 0)
        return _syscall(_FSMOUNT, context, _FS_CLOEXEC, 0)
    finally:
        os.close(context)


@cache
def trades_counters() -> bool:
    """Whether the kernel may switch between related tasks by trading their inherited counters.

    When one of the two then exits, it takes the other's uprobe with it. From Linux 6.12, asking
    for a sample's thread and count stops the trading. Older kernels refuse that request.
    """
    try:
        os.close(open_task_clock(0, from_exec=False, fields=_SAMPLE_TID_AND_READ))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return True
    return False


def open_tracepoint_counter(
    event_id: int, thread: int, cpu: int, *, from_exec: bool, inherited: bool = True
) -> int:
    """Count a trace event in a thread and all it goes on to start, or (thread -1) on a CPU."""
    flags = _INHERIT * inherited | _FROM_EXEC * from_exec
    fields = 0 if trades_counters() else _SAMPLE_TID_AND_READ
    return _open_counter(_PERF_TYPE_TRACEPOINT, event_id, flags, thread, cpu, fields)


def open_task_clock(thread: int, *, from_exec: bool, fields: int = 0) -> int:
    """Count the nanoseconds that a thread and all it goes on to start spend on a CPU."""
    # With _EXCLUDE_KERNEL any user may open it, and it counts the kernel's time all the same.
    flags = _INHERIT | _EXCLUDE_KERNEL | _FROM_EXEC * from_exec
    return _open_counter(_PERF_TYPE_SOFTWARE, _TASK_CLOCK, flags, thread, -1, fields)


def _open_counter(kind: int, config: int, flags: int, thread: int, cpu: int, fields: int) -> int:
    attributes = _EVENT_ATTRIBUTES.pack(kind, _EVENT_ATTRIBUTES.size, config, fields, flags)
    return _syscall(_PERF_EVENT_OPEN, attributes, thread, cpu, -1, _PERF_FLAG_FD_CLOEXEC)


def _syscall(*arguments: int | bytes) -> int:
    result = _libc.syscall(*(a if isinstance(a, bytes) else ctypes.c_long(a) for a in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)
