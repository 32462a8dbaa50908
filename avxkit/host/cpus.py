"""CPU lists as the kernel writes them, and the cores that CPUs belong to."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path

import click

SYSFS_CPUS = Path("/sys/devices/system/cpu")
# The largest NR_CPUS that an x86-64 kernel can be built with.
MAX_CPUS = 8192
_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")


def parse_cpus(text: str) -> frozenset[int]:
    """Read a list such as `0,4-7`. Raises ValueError with the reason."""
    cpus: set[int] = set()
    for part in text.split(","):
        if not (match := _RANGE.fullmatch(part)):
            raise ValueError(f"{text!r} is not a CPU list; write it like 3 or 10-11,22-23")
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise ValueError(f"the range {first}-{last} runs backwards; write {last}-{first}")
        if last >= MAX_CPUS:
            raise ValueError(f"there is no CPU {last}; Linux numbers them below {MAX_CPUS}")
        cpus.update(range(first, last + 1))
    return frozenset(cpus)


def format_cpus(cpus: Iterable[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(cpus)), lambda pair: pair[1] - pair[0])
    ranges = ([cpu for _, cpu in run] for _, run in runs)
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in ranges)


class CpuList(click.ParamType[frozenset[int]]):
    name = "list"

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> frozenset[int]:
        try:
            return parse_cpus(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


def online_cpus() -> frozenset[int]:
    return parse_cpus((SYSFS_CPUS / "online").read_text())


def core_of(cpu: int) -> frozenset[int]:
    """The hardware threads of the physical core that an online CPU belongs to."""
    return parse_cpus((SYSFS_CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text())


def whole_cores(cpus: frozenset[int]) -> frozenset[int]:
    return frozenset().union(*map(core_of, cpus))
