"""What a recording's header says: its host, and what its events mean."""

import os
import re
import struct
from io import BytesIO
from itertools import zip_longest
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from avxkit.host.cpu_models import CORE_POWER, LICENSE_UMASKS, cpu_model
from avxkit.host.machine import PERF_TYPE_SOFTWARE, Host

if TYPE_CHECKING:
    from avxprof.native import Readable

_EDGE_DETECT = 1 << 18
_HYBRID = re.compile(r"cpu_(?:core|atom|lowpower)/(.*)/(\w*)")
# `record` switches from the first to the second, so each has a part of the time.
FAST_TIMER, SLOW_TIMER = "cpu-clock-fast", "cpu-clock-slow"
_NAMES = {
    **dict.fromkeys(("cpu-clock", "task-clock", FAST_TIMER, SLOW_TIMER), "time"),
    **{name: name for name in LICENSE_UMASKS},
    "core_power.throttle": "throttle",
    **{f"core_power.lvl{level}_turbo_license": f"lvl{level}" for level in range(3)},
}
PIPE_HEADER_SIZE, FILE_HEADER_SIZE = 16, 104
# A record's kind, and its size with these eight bytes.
RECORD_HEAD = struct.Struct("<I2xH")
_ATTRIBUTE, _FEATURE = 64, 80
_BUILD_IDS, _EVENT_NAMES = 2, 12
# The features that are one string, under the names that `perf script --header` gives them.
_FIELDS = {3: "hostname", 4: "os release", 8: "cpudesc", 9: "cpuid"}
_EXCLUDE_KERNEL, _BUILD_ID_HAS_SIZE = 1 << 5, 1 << 15
# A damaged header may state any size.
_LARGEST_SECTION = 64 << 20
# By type and config, for a recording that does not name its events.
_HARDWARE = "cycles instructions cache-references cache-misses branch-instructions branch-misses"
_SOFTWARE = "cpu-clock task-clock page-faults context-switches cpu-migrations"
_GENERIC_NAMES = {0: dict(enumerate(_HARDWARE.split())), 1: dict(enumerate(_SOFTWARE.split()))}


class Event(NamedTuple):
    perf_name: str
    name: str
    unit: str
    """Of its period."""
    user_only: bool
    is_license: bool
    simulated: bool
    counts_phases: bool
    is_part: bool
    """Of the event: that of one kind of core, or of one of `record`'s timers."""


class Header:
    """Text saved without `--header` has none, and then events go by their names alone."""

    def __init__(self) -> None:
        self.fields: dict[str, str] = {}
        self.events: list[Event] = []

    @property
    def host(self) -> Host:
        cpu_id = self.fields.get("cpuid", "")
        if numbers := re.fullmatch(r"(\w+),(\d+),(\d+),(\d+)", cpu_id):
            vendor, family, model, stepping = numbers.groups()
            cpu_id = f"{vendor}-{family}-{int(model):X}-{int(stepping):X}"
        return Host(self.fields.get("hostname", "unknown"), self.fields.get("cpudesc", ""), cpu_id)

    @property
    def is_local(self) -> bool:
        here = os.uname()
        return (self.host.name, self.fields.get("os release")) == (here.nodename, here.release)

    def declare(
        self, perf_name: str, kind: int = 0, config: int = 0, user_only: bool = False
    ) -> None:
        terms = re.split("[/:]", perf_name.lower().removeprefix("cpu/"))[0]
        name = _NAMES.get(terms.split(",")[0]) or self._license_encoded_by(terms)
        is_license = name in LICENSE_UMASKS
        phases = is_license and bool(config & _EDGE_DETECT)
        is_cycles = (is_license or "cycles" in perf_name) and not phases
        unit = "ns" if name == "time" else "cycles" if is_cycles else "events"
        if hybrid := _HYBRID.fullmatch(perf_name):
            name = ":".join(filter(None, hybrid.groups()))
        is_part = bool(hybrid) or terms in (FAST_TIMER, SLOW_TIMER)
        flags = user_only, is_license, is_license and kind == PERF_TYPE_SOFTWARE, phases, is_part
        self.events.append(Event(perf_name, name or perf_name or "samples", unit, *flags))

    def _license_encoded_by(self, terms: str) -> str | None:
        """A raw encoding, r4028 or event=0x28,umask=0x40, counts only on a CPU that has it."""
        for name, umask in cpu_model(self.host.cpu_id).umasks.items():
            raw = rf"r0*{umask:x}{CORE_POWER:x}"
            spelled = rf"event=0x{CORE_POWER:x},umask=0x0*{umask:x}(,(period|freq)=\d+)?"
            if re.fullmatch(f"{raw}|{spelled}", terms):
                return name
        return None


class PerfHeader(Header):
    """See perf.data-file-format.txt. Damage raises ValueError or struct.error."""

    def __init__(self) -> None:
        super().__init__()
        self.attributes: list[tuple[bytes, bytes]] = []
        """Each event's perf_event_attr, and the ids of its counters."""
        self.build_ids: dict[str, str] = {}
        """By path."""
        self._names: list[str] = []
        self.is_pipe = True

    def read_file(self, file: BinaryIO) -> tuple[int, int]:
        """In either format. Returns where the records start and end."""
        file_size = os.fstat(file.fileno()).st_size
        self.is_pipe = os.pread(file.fileno(), 8, 8) != FILE_HEADER_SIZE.to_bytes(8, "little")
        if self.is_pipe:
            read_ahead = self.read_pipe(file)
            return file.tell() - len(read_ahead), file_size

        def section(start: int, size: int) -> bytes:
            if size > _LARGEST_SECTION or start + size > file_size:
                raise ValueError("a section is missing")
            return os.pread(file.fileno(), size, start)

        head = section(0, FILE_HEADER_SIZE)
        stride, *events, start, size, flags = struct.unpack("<16x5Q16x32s", head)
        if not size:
            raise ValueError("perf did not finish it")
        for attribute, *ids in struct.iter_unpack(f"<{stride - 16}sQQ", section(*events)):
            self.attributes.append((attribute, section(*ids)))
        features = [bit for bit in range(256) if int.from_bytes(flags, "little") >> bit & 1]
        places = struct.iter_unpack("<QQ", section(start + size, 16 * len(features)))
        for feature, place in zip(features, places, strict=True):
            self._add_feature(feature, section(*place))
        self._declare_events()
        return start, start + size

    def read_pipe(self, stream: "Readable") -> bytes:
        """The header is the first records here. Returns what was read of the next one."""
        if _take(stream, PIPE_HEADER_SIZE)[8:] != PIPE_HEADER_SIZE.to_bytes(8, "little"):
            raise ValueError("no header")
        while len(head := _take(stream, RECORD_HEAD.size)) == RECORD_HEAD.size:
            kind, size = RECORD_HEAD.unpack(head)
            if kind not in (_ATTRIBUTE, _FEATURE):
                break
            body = _take(stream, size - len(head))
            feature, attribute_size = struct.unpack_from("<II", body)
            if kind == _FEATURE:
                self._add_feature(feature, body[8:])
            elif attribute_size > len(body):
                raise ValueError("a wrong event")
            else:
                self.attributes.append((body[:attribute_size], body[attribute_size:]))
        self._declare_events()
        return head

    def _add_feature(self, feature: int, content: bytes) -> None:
        rest = BytesIO(content)
        # perf writes an empty section for what it could not find out.
        if feature in _FIELDS and content:
            self.fields[_FIELDS[feature]] = _string(rest)
        elif feature == _EVENT_NAMES and content:
            count, attribute_size = struct.unpack("<II", rest.read(8))
            for _ in range(min(count, len(self.attributes))):
                (ids,) = struct.unpack(f"<{attribute_size}xI", rest.read(attribute_size + 4))
                self._names.append(_string(rest))
                _exactly(rest, 8 * ids)
        while feature == _BUILD_IDS and (entry := rest.read(36)):
            flags, size, build_id, length = struct.unpack("<4xHH4x20sB3x", entry)
            path = os.fsdecode(_exactly(rest, size - len(entry)).partition(b"\0")[0])
            self.build_ids[path] = build_id[: length if flags & _BUILD_ID_HAS_SIZE else 20].hex()

    def _declare_events(self) -> None:
        if not self.attributes:
            raise ValueError("it names no event")
        for (attribute, _), name in zip_longest(self.attributes, self._names):
            kind, config, flags = struct.unpack_from("<I4xQ24xQ", attribute)
            name = name or _GENERIC_NAMES.get(kind, {}).get(config & 0xFF, f"r{config:x}")
            self.declare(name, kind, config, bool(flags & _EXCLUDE_KERNEL))


def _take(stream: "Readable", size: int) -> bytes:
    taken = b""
    while len(taken) < size and (more := stream.read(size - len(taken))):
        taken += more
    return taken


def _string(rest: BytesIO) -> str:
    (size,) = struct.unpack("<I", rest.read(4))
    return _exactly(rest, size).partition(b"\0")[0].decode(errors="replace")


def _exactly(rest: BytesIO, size: int) -> bytes:
    if len(content := rest.read(size)) != size:
        raise ValueError("a wrong header")
    return content
