"""Takes in `perf script` text's records, and keeps each distinct stack once and a row a sample."""

from collections import defaultdict

from avxkit.host.workload import LAUNCHER_NAME
from avxprof.importing.address_space import AddressSpace, MappedAddress
from avxprof.importing.assemble import Collected, EventSamples
from avxprof.importing.header import Event, Header
from avxprof.importing.records import (
    Executed,
    Forked,
    HeaderField,
    Lost,
    Mapped,
    PrintedFrame,
    Record,
    RuntimeAddress,
    Sample,
)
from avxprof.importing.stacks import RawStack
from avxprof.profile.columns import Numbering, SampleColumns
from avxprof.profile.model import UNKNOWN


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

    def finish(self) -> Collected:
        declared = {
            name: SampleColumns(self.header.event(name).unit) for name in self.header.event_names
        }
        return Collected(
            header=self.header,
            places=list(self.places),
            loaded=list(dict.fromkeys(f for space in self._sampled_spaces for f in space.files)),
            stacks=list(self.stacks),
            threads=list(self.threads),
            events=[
                EventSamples(name, columns.finish())
                for name, columns in (declared | self.columns).items()
            ],
            lost=self.lost,
        )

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
        self.columns[sample.event].append(
            self.stacks[stack],
            self.threads[sample.pid, sample.tid, sample.name],
            sample.cpu,
            sample.time,
            1 if sample.period is None else sample.period,
        )

    def _add_event(self, sample: Sample) -> Event:
        event = self._events[sample.event] = self.header.event(sample.event)
        self.columns[sample.event] = SampleColumns(
            "events" if sample.period is None else event.unit
        )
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
