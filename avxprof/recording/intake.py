"""Takes in perf's stream while it records, and unwinds it on a thread of its own."""

import fcntl
import os
import struct
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from queue import Queue
from threading import Thread
from typing import BinaryIO, TypeVar

from avxprof.importing.assemble import Collected
from avxprof.importing.perf_data import PerfData

T = TypeVar("T")

_PIPE_BYTES, _CHUNK_BYTES = 1 << 20, 256 << 10
# The reader pauses to scan a file that has no unwind data. Past this much, perf loses samples.
_MOST_CHUNKS_WAITING = 512
_PIPE_HEADER_BYTES, _RECORD_SIZE = 16, struct.Struct("<6xH")


class Intake:
    """perf writes to `inlet`. At most `limit` bytes are copied to `kept`."""

    def __init__(self, recording: PerfData, kept: Path | None, limit: int) -> None:
        self.copy_is_cut = False
        outlet, inlet = os.pipe()
        self.inlet = open(inlet, "wb")  # noqa: SIM115
        with suppress(OSError):
            fcntl.fcntl(outlet, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._chunks: Queue[bytes] = Queue(_MOST_CHUNKS_WAITING)
        self._has_ended = False
        self._pumping = _in_background(lambda: self._pump(outlet, kept, limit))
        self._reading = _in_background(lambda: self._unwind(recording))

    def __enter__(self) -> "Intake":
        return self

    def __exit__(self, failure: object, *_details: object) -> None:
        """perf must have ended. After a failure this waits for the reader, because Python must not
        exit while that thread is in native code."""
        self.inlet.close()
        if failure:
            wait([self._reading])

    @property
    def has_failed(self) -> bool:
        return any(work.done() and work.exception() for work in (self._pumping, self._reading))

    def read(self, _size: int) -> bytes:
        chunk = b"" if self._has_ended else self._chunks.get()
        self._has_ended = not chunk
        return chunk

    def finish(self) -> Collected:
        collected = self._reading.result()
        self._pumping.result()
        return collected

    def _unwind(self, recording: PerfData) -> Collected:
        try:
            return recording.read("perf's output", [self])
        except BaseException:
            # Keep emptying the pipe, or perf would block on it and never stop.
            _in_background(lambda: all(iter(lambda: self.read(0), b"")))
            raise

    def _pump(self, outlet: int, kept: Path | None, limit: int) -> None:
        try:
            with open(outlet, "rb", buffering=0) as pipe, open(kept or os.devnull, "r+b") as copy:
                while chunk := pipe.read(_CHUNK_BYTES):
                    self._chunks.put(chunk)
                    if kept and not self.copy_is_cut:
                        copy.write(chunk[: limit - copy.tell()])
                        self.copy_is_cut = copy.tell() == limit
                if self.copy_is_cut:
                    _drop_last_part(copy, limit)
        finally:
            self._chunks.put(b"")


def _drop_last_part(copy: BinaryIO, size: int) -> None:
    """perf refuses a file that ends in the middle of a record."""
    end = _PIPE_HEADER_BYTES
    while end + _RECORD_SIZE.size <= size:
        copy.seek(end)
        (length,) = _RECORD_SIZE.unpack(copy.read(_RECORD_SIZE.size))
        if not 0 < length <= size - end:
            break
        end += length
    copy.truncate(end)


def _in_background(work: Callable[[], T]) -> "Future[T]":
    """Uses a daemon thread. An executor's would keep an interrupted command from ending."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future
