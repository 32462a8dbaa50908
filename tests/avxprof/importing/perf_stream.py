"""Writes perf's pipe format, as perf_event_open(2) and perf.data-file-format.txt describe it."""

import struct

MS = 10**6
CPU_CLOCK, PAGE_FAULTS = 0, 2
KERNEL_CODE = 0xFFFFFFFF81000000
KERNEL_FRAMES, USER_FRAMES, DEFERRED = (marker % 2**64 for marker in (-128, -512, -640))

_IP, _TID, _TIME, _READ, _CALLCHAIN, _ID, _CPU = 1, 2, 4, 16, 32, 64, 128
_WITH_IDS, _OF_GROUP, _INHERIT, _SAMPLE_ID_ALL = 4, 8, 1 << 1, 1 << 18


def words(*values):
    return struct.pack(f"<{len(values)}Q", *values)


class PerfStream:
    """Of software events with a period of 1 ms. Event N's counter on CPU C has the id 10 N + C."""

    def __init__(self, events=(CPU_CLOCK,), *, group=False, inherit=False):
        self._group = group
        self.bytes = b"PERFILE2" + words(16)
        fields = _IP | _TID | _TIME | _ID | _CPU | _CALLCHAIN | _READ * group
        for index, config in enumerate(events):
            attribute = struct.pack("<II", 1, 96) + words(
                *(config, MS, fields, _WITH_IDS | _OF_GROUP * group),
                _SAMPLE_ID_ALL | _INHERIT * inherit,
            )
            self._add(64, attribute.ljust(96, b"\0") + words(*range(10 * index, 10 * index + 4)))

    def sample(self, time, chain, *, tid=7, cpu=0, counts=()):
        """`counts` has each event's value so far."""
        ip = next(address for address in chain if address < DEFERRED)
        values = [word for index, count in enumerate(counts) for word in (count, 10 * index + cpu)]
        read = words(len(counts), *values) if self._group else b""
        self._add(9, words(ip) + _whose(tid, time, cpu) + read + words(len(chain), *chain))

    def map(self, time, path, start, *, tid=7):
        """All of a file from its start, as code."""
        name = str(path).encode()
        body = struct.pack("<II", tid, tid) + words(start, 1 << 24, 0)
        self._add(1, body + name.ljust(len(name) // 8 * 8 + 8, b"\0") + _whose(tid, time, 0), 2)

    def throttle(self, start, end, *, tid, cpu):
        for kind, time in ((5, start), (6, end)):
            self._add(kind, words(time, cpu, cpu) + _whose(tid, time, cpu))

    def user_frames(self, time, cookie, chain, *, tid=7):
        self._add(22, words(cookie, len(chain), *chain) + _whose(tid, time, 0))

    def save(self, path):
        path.write_bytes(self.bytes)
        return path

    def _add(self, kind, body, misc=0):
        self.bytes += struct.pack("<IHH", kind, misc, 8 + len(body)) + body


def _whose(tid, time, cpu):
    return struct.pack("<II", tid, tid) + words(time, cpu, cpu)
