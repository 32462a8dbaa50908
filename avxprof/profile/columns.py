"""Builds Profiles: numbers their distinct values, collects their samples, and merges several."""

from array import array
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import TypeVar

from avxkit.console.errors import AvxkitError
from avxprof.profile.model import SOURCES, Process, Profile, Samples, Stack

T = TypeVar("T", bound=Hashable)

# The array type of each column of Samples. The profile file stores them as they are.
COLUMN_TYPES = {"stacks": "I", "processes": "I", "cpus": "h", "times": "Q", "weights": "Q"}


class Numbering(dict[T, int]):
    """Gives each distinct value the next index when it is first looked up."""

    def __missing__(self, value: T) -> int:
        index = self[value] = len(self)
        return index


class SampleColumns:
    """One event's samples while they are being collected."""

    def __init__(self, unit: str) -> None:
        self.unit = unit
        self.stacks, self.processes, self.cpus, self.times, self.weights = (
            array(code) for code in COLUMN_TYPES.values()
        )

    def append(self, stack: int, process: int, cpu: int, time: int, weight: int) -> None:
        self.stacks.append(stack)
        self.processes.append(process)
        self.cpus.append(cpu)
        self.times.append(time)
        self.weights.append(weight)

    def finish(self) -> Samples:
        return Samples(self.unit, self.stacks, self.processes, self.cpus, self.times, self.weights)


def merge(profiles: Sequence[Profile]) -> Profile:
    if len(profiles) == 1:
        return profiles[0]
    stacks, processes = Numbering[Stack](), Numbering[Process]()
    events: dict[str, SampleColumns] = {}
    call_counts: Counter[str] = Counter()
    for profile in profiles:
        new_stack = [stacks[stack] for stack in profile.stacks]
        new_process = [processes[process] for process in profile.processes]
        for name, samples in profile.events.items():
            columns = events.setdefault(name, SampleColumns(samples.unit))
            if columns.unit != samples.unit:
                raise AvxkitError(
                    f"the event {name} is weighed in {columns.unit} in one input and in "
                    f"{samples.unit} in another, so they do not add up. Save `perf script` text "
                    "with its periods (-F +period), or read the inputs one at a time."
                )
            columns.stacks.extend(map(new_stack.__getitem__, samples.stacks))
            columns.processes.extend(map(new_process.__getitem__, samples.processes))
            columns.cpus.extend(samples.cpus)
            columns.times.extend(samples.times)
            columns.weights.extend(samples.weights)
        call_counts.update(profile.call_counts)
    return Profile(
        source=min((profile.source for profile in profiles), key=SOURCES.index),
        simulated=any(profile.simulated for profile in profiles),
        lost=sum(profile.lost for profile in profiles),
        seconds=sum(profile.seconds for profile in profiles),
        events={name: columns.finish() for name, columns in events.items()},
        stacks=list(stacks),
        processes=list(processes),
        wide_functions=list(dict.fromkeys(f for p in profiles for f in p.wide_functions)),
        call_counts=dict(call_counts),
        user_only=any(profile.user_only for profile in profiles),
    )
