"""Profiles built from a few lines, for tests of all that reads one.

profile(
    sample(MAIN, WRITE, CHACHA, count=30),
    sample(MAIN, PARSE, count=70, cpu=1),
)
"""

import zlib
from collections import Counter
from dataclasses import dataclass, replace

from avxkit.host.machine import Host
from avxprof.profile.file import save_profile
from avxprof.profile.model import (
    WIDE_CLASSES,
    BurstFunction,
    Bursts,
    Exposure,
    Frame,
    Function,
    Inspection,
    Object,
    Process,
    Profile,
    Samples,
    Stack,
)

MILLISECOND = 1_000_000
HOST = Host("web1", "Intel(R) Xeon(R) Gold 6130 CPU @ 2.10GHz", "GenuineIntel-6-55-4")
SERVER = Process(HOST, 100, 100, "server")


def function(name, path="/srv/server", code_class="scalar", *, license=None, address=None):
    """A name that starts with sub_ makes a nameless function at that address."""
    nameless = name.startswith("sub_")
    if address is None:
        address = int(name[4:], 16) if nameless else zlib.crc32(name.encode()) & 0xFFFFF0
    scanned = code_class != "unscanned"
    build_id = f"{zlib.crc32(path.encode()):040x}" if scanned else None
    return Function(
        Object(path, build_id, scanned),
        name,
        None if nameless else name,
        address if scanned else None,
        code_class,
        int(code_class == "zmm") if license is None else license,
    )


LIBCRYPTO = "/usr/lib/libcrypto.so.3"
MAIN = function("main")
PARSE = function("parse")
WRITE = function("SSL_write", "/usr/lib/libssl.so.3")
CHACHA = function("sub_1000", LIBCRYPTO, "zmm")
POLY = function("sub_2000", LIBCRYPTO, "zmm", license=2)
MEMMOVE = function("__memmove_evex_unaligned_erms", "/usr/lib/libc.so.6", "ymm")
KERNEL = function("tcp_sendmsg", "[kernel.kallsyms]", "unscanned")


@dataclass(frozen=True)
class Sample:
    stack: Stack
    event: str
    count: int
    weight: int
    cpu: int
    time: int | None
    process: Process


def sample(
    *calls,
    event="time",
    count=1,
    weight=MILLISECOND,
    cpu=0,
    time=None,
    process=SERVER,
    code_class=None,
    uncertain=False,
    block=None,
    is_packed=False,
):
    """`count` samples, a millisecond apart. `calls` are Functions or Frames, outermost first.

    They start at `time`, or else follow the event's previous sample.
    """
    frames = [c if isinstance(c, Frame) else Frame(c, (c.address or 0) + 4) for c in calls]
    code_class = code_class or frames[-1].function.code_class
    stack = Stack(tuple(reversed(frames)), code_class, uncertain, block, is_packed)
    return Sample(stack, event, count, weight, cpu, time, process)


def profile(*samples, unsampled=(), simulated=False, lost=0, seconds=1.0, call_counts=None):
    """`unsampled` lists further wide functions of the scan."""
    stacks, processes, events = {}, {}, {}
    for s in samples:
        unit = "ns" if s.event == "time" else "cycles"
        columns = events.setdefault(s.event, Samples(unit, [], [], [], [], []))
        start = (columns.times or [0])[-1] + MILLISECOND if s.time is None else s.time
        columns.stacks.extend([stacks.setdefault(s.stack, len(stacks))] * s.count)
        columns.processes.extend([processes.setdefault(s.process, len(processes))] * s.count)
        columns.cpus.extend([s.cpu] * s.count)
        columns.times.extend(start + i * MILLISECOND for i in range(s.count))
        columns.weights.extend([s.weight] * s.count)
    functions = dict.fromkeys([*(f.function for s in stacks for f in s.frames), *unsampled])
    return Profile(
        source=_source(events),
        simulated=simulated,
        lost=lost,
        seconds=seconds,
        events=events,
        stacks=list(stacks),
        processes=list(processes),
        wide_functions=[f for f in functions if f.code_class in WIDE_CLASSES],
        call_counts=call_counts or {},
    )


def with_bursts(constructed, exposed, at_license_2=0.0, **fields):
    """Makes bursts of the samples of the event "bursts", each of which stands for its weight.

    The exposed shares hold at 680 us of recovery, and are in proportion below that.
    """
    events = dict(constructed.events)
    samples = replace(events.pop("bursts", Samples("", [], [], [], [], [])), unit="events")
    counts = Counter()
    for stack, weight in zip(samples.stacks, samples.weights, strict=True):
        counts[constructed.stacks[stack].frames[0].function] += weight
    rows = [
        BurstFunction(f, f.license, n, n / constructed.seconds) for f, n in counts.most_common()
    ]
    bursts = Bursts(
        rows, samples, [Exposure(680, exposed, at_license_2)], **{"watched": 40, **fields}
    )
    return replace(constructed, events=events, bursts=bursts)


def inspected(constructed, *hot, dirty=(), cpu=("avx", "avx2", "vaes"), variables=()):
    """Adds what the binaries would have said about the HotFunctions."""
    inspection = Inspection(hot, dirty, cpu and frozenset(cpu), frozenset(variables))
    return replace(constructed, inspection=inspection)


def _source(events):
    if events.keys() & {"throttle", "lvl0", "lvl1", "lvl2"}:
        return "license"
    return "timer" if "time" in events else "other"


def saved(folder, constructed, name="avxprof.profile"):
    save_profile(constructed, folder / name)
    return folder / name
