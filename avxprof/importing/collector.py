"""Takes in a stream of records, and keeps each distinct stack once and a row per sample."""

from collections import defaultdict
from typing import NamedTuple

from avxkit.host.workload import LAUNCHER_NAME
from avxprof.importing.address_space import AddressSpace, MappedAddress
from avxprof.importing.header import Event, Header
from avxprof.importing.records import (
    Executed,
    Forked,
    HeaderField,
    Lost,
    Mapped,
    MappedFile,
    PrintedFrame,
    Record,
    RuntimeAddress,
    Sample,
)
from avxprof.profile.columns import Numbering, SampleColumns
from avxprof.profile.model import UNKNOWN


class RawStack(NamedTuple):
    """Indexes into Collector.places."""

    chain: tuple[int, ...]
    """Leaf first."""
    by_function: bool
    """License samples land late, so their basic block says nothing."""
    branches: tuple[tuple[int, int], ...] = ()
    """The source and target of the branches before a throttle sample, newest first."""


class _Process(dict[PrintedFrame, int]):
    """An address space, which remembers the place of each chain frame seen in it."""

    def __init__(self, places: Numbering[MappedAddress], parent: "_Process | None" = None) -> None:
        self._places = places
        self.space: AddressSpace = AddressSpace(parent.space if parent is not None else None)

    def __missing__(self, frame: PrintedFrame) -> int:
        index = self[frame] = self._places[self.space.place_of_frame(frame, in_chain=True)]
        return index

    def at(self, address: RuntimeAddress) -> int:
        return self._places[self.space.place_of_address(address)]

    def map(self, mapping: Mapped) -> None:
        self.space.add(mapping)
        if not mapping.file.path.startswith("//"):
            self.clear()


class Collector:
    def __init__(self) -> None:
        self.header = Header()
        self.places = Numbering[MappedAddress]()
        self.stacks = Numbering[RawStack]()
        # Each is (pid, tid, name).
        self.threads = Numbering[tuple[int, int, str]]()
        self.columns: dict[str, SampleColumns] = {}
        self.lost = 0
        self._events: dict[str, Event] = {}
        self._processes: dict[int, _Process] = defaultdict(lambda: _Process(self.places))
        self._sampled_spaces: dict[AddressSpace, None] = {}

    @property
    def events(self) -> list[Event]:
        """Those with samples, and the license events, where having none is an answer too."""
        declared = map(self.header.event, self.header.event_names)
        found = {event.name: event for event in declared if event.is_license}
        return list((found | {event.name: event for event in self._events.values()}).values())

    @property
    def user_only(self) -> bool:
        return any(map(self.header.leaves_out_kernel, self._events))

    @property
    def mapped_files(self) -> list[MappedFile]:
        """All code that the sampled processes had loaded, whether or not it ran."""
        return list(dict.fromkeys(file for space in self._sampled_spaces for file in space.files))

    def add(self, record: Record) -> None:
        match record:
            case Sample() if record.name != LAUNCHER_NAME:
                self._add_sample(record)
            case Mapped():
                self._processes[record.pid].map(record)
            case Forked(pid, parent) if pid != parent:
                self._processes[pid] = _Process(self.places, self._processes[parent])
            case Executed(pid):
                self._processes.pop(pid, None)
            case Lost(samples):
                self.lost += samples
            case HeaderField():
                self.header.add(record)

    def _add_sample(self, sample: Sample) -> None:
        event = self._events.get(sample.event) or self._add_event(sample)
        process = self._processes[sample.pid]
        self._sampled_spaces[process.space] = None
        branches = dict.fromkeys(sample.branches) if event.name == "throttle" else ()
        stack = RawStack(
            self._chain(sample, process),
            event.is_license,
            tuple((process.at(source), process.at(target)) for source, target in branches),
        )
        self.columns[event.name].append(
            self.stacks[stack],
            self.threads[sample.pid, sample.tid, sample.name],
            sample.cpu,
            sample.time,
            1 if sample.period is None else sample.period,
        )

    def _add_event(self, sample: Sample) -> Event:
        event = self.header.event(sample.event)
        # A second timer beside the first would count the same time twice.
        name = sample.event if event.name in self.columns else event.name
        unit = "events" if sample.period is None else event.unit
        event = self._events[sample.event] = Event(name, unit, event.simulated)
        self.columns.setdefault(name, SampleColumns(unit))
        return event

    def _chain(self, sample: Sample, process: _Process) -> tuple[int, ...]:
        if sample.chain:
            return tuple(map(process.__getitem__, sample.chain))
        if sample.leaf:
            return (self.places[process.space.place_of_frame(sample.leaf, in_chain=False)],)
        # When the kernel copied no stack, perf prints no frame at all, not even the leaf.
        if sample.user_ip is not None:
            return (process.at(sample.user_ip),)
        return (process[PrintedFrame(0, None, None, UNKNOWN)],)
