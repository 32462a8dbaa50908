"""Who descends from whom, according to /proc."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from avxscan._errors import AvxkitError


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
        # The name before the last parenthesis may hold anything.
        state, parent, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        # A process whose first thread has ended shows as a zombie while the others run.
        if state != b"Z" or len(threads_of(pid)) > 1:
            return int(parent)
    return None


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
