"""Writes perf's pipe format, as perf_event_open(2) and perf.data-file-format.txt describe it."""

import struct
from pathlib import Path

import avxprof

MS = 10**6
# An event is its name, its type and its config.
CPU_CLOCK, PAGE_FAULTS = ("cpu-clock", 1, 0), ("page-faults", 1, 2)
KERNEL_CODE = 0xFFFFFFFF81000000
KERNEL_FRAMES, USER_FRAMES, DEFERRED = (marker % 2**64 for marker in (-128, -512, -640))

# IP, TID, TIME, CALLCHAIN, ID, CPU, PERIOD and BRANCH_STACK.
_FIELDS, _READ = 0x9E7, 0x10
_BOTH_TIMES, _IDS_OF_GROUP = 3, 12
_INHERIT, _SAMPLE_ID_ALL = 1 << 1, 1 << 18


def _words(*values):
    return struct.pack(f"<{len(values)}Q", *values)


class PerfStream:
    """The counter of event N on CPU C has the id 10 N + C. Each thread is its own process."""

    def __init__(self, *events, group=False, inherit=False):
        self.bytes = b"PERFILE2" + _words(16)
        formats = (_FIELDS | _READ, _IDS_OF_GROUP) if group else (_FIELDS, _BOTH_TIMES)
        flags = _SAMPLE_ID_ALL | _INHERIT * inherit
        described = struct.pack("<QII", 12, len(events), 96)
        for index, (name, kind, config) in enumerate(events):
            attribute = struct.pack("<II5Q48x", kind, 96, config, MS, *formats, flags)
            ids = _words(*range(10 * index, 10 * index + 4))
            self.add(64, attribute + ids)
            described += attribute + struct.pack("<II64s", 4, 64, name.encode()) + ids
        self.add(80, described)

    def add(self, kind, body=b"", misc=0):
        self.bytes += struct.pack("<IHH", kind, misc, 8 + len(body)) + body

    def sample(self, time, chain=(KERNEL_CODE,), *, period=MS, counts=(), branches=(), **whose):
        """`counts` has the value so far of each event of a group."""
        ip = next(address for address in chain if address < DEFERRED)
        body = _words(ip) + _whose(time, **whose) + _words(period)
        if counts:
            ids = range(whose.get("cpu", 0), 100, 10)
            body += _words(len(counts)) + b"".join(map(_words, counts, ids))
        body += _words(len(chain), *chain, len(branches))
        self.add(9, body + b"".join(_words(*branch, 0) for branch in branches))

    def map(self, path, start, build_id="", *, tid=7):
        """All of a file, as code, from the start of the recording."""
        digits, name = bytes.fromhex(build_id), str(path).encode()
        fields = struct.pack(
            "<IIQQQB3x20sII", tid, tid, start, 1 << 24, 0, len(digits), digits, 5, 0
        )
        self.add(10, fields + name + bytes(8 - len(name) % 8) + _whose(1, tid=tid), 2 | 1 << 14)

    def throttle(self, start, end, *, tid, cpu):
        for kind, time in ((5, start), (6, end)):
            self.add(kind, _words(time, cpu, cpu) + _whose(time, tid=tid, cpu=cpu))

    def user_frames(self, time, cookie, chain):
        self.add(22, _words(cookie, len(chain), *chain) + _whose(time))

    def counter_ran(self, time, nanoseconds, *, event):
        self.add(8, _words(0, 0, time, nanoseconds) + _whose(time, event=event))

    def finish_round(self):
        self.add(68)

    def load(self, size=None):
        Path("stream").write_bytes(self.bytes[:size])
        return avxprof.load("stream")


def _whose(time, *, tid=7, cpu=0, event=0):
    return struct.pack("<II", tid, tid) + _words(time, 10 * event + cpu, cpu)
