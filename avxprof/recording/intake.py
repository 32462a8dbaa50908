"""Takes in perf's stream while it runs, and has it unwound."""

import fcntl
import os
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from queue import Queue
from threading import Thread
from typing import BinaryIO, TypeVar

from avxkit.console.terminal import warn
from avxprof.importing.assemble import Collected
from avxprof.importing.header import PIPE_HEADER_SIZE, RECORD_HEAD
from avxprof.importing.perf_data import PerfData

T = TypeVar("T")

_PIPE_BYTES, _CHUNK_BYTES = 1 << 20, 256 << 10
# The reader pauses to scan a file that has no unwind data. Past this much, perf loses samples.
_MOST_CHUNKS_WAITING = 512


class Intake:
    """Unwinds what perf writes to `inlet`, on a thread. Up to `limit` bytes also go to `kept`."""

    def __init__(self, recording: PerfData, kept: Path | None, limit: int) -> None:
        self._limit = limit
        outlet, inlet = os.pipe()
        self.inlet = open(inlet, "wb")  # noqa: SIM115
        with suppress(OSError):
            fcntl.fcntl(outlet, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._chunks: Queue[bytes] = Queue(_MOST_CHUNKS_WAITING)
        self._rest: bytes | None = None
        self._pumping = _in_background(lambda: self._pump(outlet, kept))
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

    def read(self, size: int) -> bytes:
        chunk = self._chunks.get() if self._rest is None else self._rest
        # The empty chunk that ends the stream stays, for all later calls.
        self._rest = chunk[size:] or (None if chunk else b"")
        return chunk[:size]

    def finish(self) -> Collected:
        collected = self._reading.result()
        if self._pumping.result():
            limit = self._limit >> 20
            warn(
                f"the file of --keep-perf-data ends early, at its size limit of {limit} MB: "
                "--max-size, or half of the free disk space. The profile has the whole recording."
            )
        return collected

    def _unwind(self, recording: PerfData) -> Collected:
        try:
            return recording.read("perf's output", [], self)
        except BaseException:
            # Keep emptying the pipe, or perf would block on it and never stop.
            _in_background(lambda: all(iter(lambda: self.read(_CHUNK_BYTES), b"")))
            raise

    def _pump(self, outlet: int, kept: Path | None) -> bool:
        """Returns whether the copy is cut short."""
        try:
            with open(outlet, "rb", buffering=0) as pipe, open(kept or os.devnull, "r+b") as copy:
                while chunk := pipe.read(_CHUNK_BYTES):
                    self._chunks.put(chunk)
                    copy.write(chunk[: self._limit - copy.tell()])
                if is_full := copy.tell() == self._limit > 0:
                    _drop_last_part(copy, self._limit)
                return is_full
        finally:
            self._chunks.put(b"")


def _drop_last_part(copy: BinaryIO, size: int) -> None:
    """perf refuses a file that ends in the middle of a record."""
    end = copy.seek(PIPE_HEADER_SIZE)
    while len(head := copy.read(RECORD_HEAD.size)) == RECORD_HEAD.size:
        if not end < (next_end := end + RECORD_HEAD.unpack(head)[1]) <= size:
            break
        end = copy.seek(next_end)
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
