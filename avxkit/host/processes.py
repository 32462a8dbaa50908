"""What /proc says of processes: who descends from whom, and what code each has mapped."""

import os
import resource
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from avxkit.console.errors import AvxkitError


class Mapping(NamedTuple):
    """A range of executable memory."""

    pid: int
    tid: int
    """A thread that lives. The first may have ended, and then shows no memory."""
    start: int
    end: int
    offset: int
    device: str
    inode: int
    """0 for memory that is in no file."""
    path: str
    """As the kernel spells it: from the process's root, and with a suffix once it is deleted."""

    def reach(self) -> str | None:
        """A path by which we can read the very file that is mapped, even in a container."""
        # map_files leads even to a deleted library, but only for root.
        inside = (f"root{self.path}", f"map_files/{self.start:x}-{self.end:x}", "exe")
        for route in (self.path, *(f"/proc/{self.tid}/{route}" for route in inside)):
            with suppress(OSError):
                is_exact = "/map_files/" in route
                if (os.stat(route).st_ino == self.inode or is_exact) and os.access(route, os.R_OK):
                    return route
        return None


def code_mappings(pid: int) -> list[Mapping]:
    """Raises OSError if the process is gone, or is not ours to inspect."""
    return _mappings_of(pid, pid) or _mappings_of(pid, (threads_of(pid) or [pid])[-1])


def _mappings_of(pid: int, tid: int) -> list[Mapping]:
    mappings = []
    with open(f"/proc/{tid}/maps", "rb") as maps:
        for line in maps:
            span, permissions, offset, device, inode, *name = line.rstrip(b"\n").split(maxsplit=5)
            if b"x" in permissions:
                start, end = (int(bound, 16) for bound in span.split(b"-"))
                path = os.fsdecode(b"".join(name)).replace("\\012", "\n")
                file = (int(offset, 16), device.decode(), int(inode), path)
                mappings.append(Mapping(pid, tid, start, end, *file))
    return mappings


def raise_file_limit() -> None:
    """Lets this process, and those that it starts from now on, open all the files that they may."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def all_processes() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def children_by_parent() -> dict[int, list[int]]:
    """Living processes only."""
    children = defaultdict(list)
    for pid in all_processes():
        if (parent := _parent_if_alive(pid)) is not None:
            children[parent].append(pid)
    return children


def any_alive(pids: Iterable[int]) -> bool:
    return any(_parent_if_alive(pid) is not None for pid in pids)


def _parent_if_alive(pid: int) -> int | None:
    with suppress(OSError, ValueError):
        state, parent, *_ = _status_fields(pid)
        # A process whose first thread has ended shows as a zombie while the others run.
        if state != b"Z" or len(threads_of(pid)) > 1:
            return int(parent)
    return None


def cpu_ticks(pid: int) -> tuple[int, int] | None:
    """Its clock ticks so far in user mode and in the kernel. None if it is gone."""
    with suppress(OSError, ValueError):
        user, system = _status_fields(pid)[11:13]
        return int(user), int(system)
    return None


def _status_fields(pid: int) -> list[bytes]:
    # The name before the last parenthesis may hold anything.
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def threads_of(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def descendants(*roots: int) -> list[int]:
    """Leaves out this process and what it started, unless it is one of the roots."""
    children = children_by_parent()
    found = list(roots)
    for pid in found:
        found += (child for child in children.pop(pid, ()) if child not in (os.getpid(), *roots))
    return found[len(roots) :]


def process_tree(pid: int) -> list[int]:
    """A running process and its descendants. perf's own -p misses the children that exist."""
    if not threads_of(pid):
        raise AvxkitError(f"there is no process {pid}. Look its id up with `pgrep -o NAME`.")
    return [pid, *descendants(pid)]
