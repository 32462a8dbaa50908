"""Tells the forms of perf's output apart, and names a file of any other kind."""

import gc
import gzip
import re
import shutil
import struct
import tempfile
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from io import BufferedReader
from pathlib import Path
from typing import cast

from avxkit.console.errors import AvxkitError
from avxkit.host.sysroot import Sysroot
from avxprof.importing.assemble import assemble
from avxprof.importing.binaries import Binaries
from avxprof.importing.perf_data import PerfData, Readable
from avxprof.profile.file import PERF_DATA_MAGIC
from avxprof.profile.model import Profile

_GZIP_MAGIC = b"\x1f\x8b"
_PIPE_FORMAT = PERF_DATA_MAGIC + struct.pack("<Q", 16)
_HEAD_BYTES = 512
# `perf record --threads` writes a folder: this file, and data.N with each CPU's records.
_HEADER_FILE = "data"
_OTHER_KINDS = (
    (rb"PK\x03\x04", "a zip archive, such as a profile. Save or unpack it first"),
    (rb"\x7fELF", "a program or a core dump. `avxscan` reads programs"),
    (rb"\xfd7zXZ|\x28\xb5\x2f\xfd|BZh[1-9]|\x1f\x8b", "compressed. Unpack it first"),
    (rb".{257}ustar", "a tar archive. Unpack it first"),
    (rb"PERFFILE|2ELIFREP", "perf.data from before 2012, or from a big-endian machine"),
    (rb"DTiJ", "a jitdump, which holds code and no samples"),
    (rb"FLR\0", "a Java Flight Recorder file"),
    (rb"\n.{1,3}\x08.{1,2}\x10", "a pprof profile"),
    (rb"\s*<(\?xml|svg|!DOCTYPE|html)", "an SVG or a web page"),
    (rb'\s*\[?\s*\{\s*"', "JSON"),
    (rb"\xff\xfe|\xfe\xff", "UTF-16 text. Save it as UTF-8"),
    (rb"[^\n]*;[^\n]* \d+\r?\n", "folded stacks, which have no addresses"),
    (rb".*# Samples: .*# +(Overhead|Children) ", "the output of `perf report`"),
)


def read_perf_file(path: Path, sysroot: Sysroot | None, inspected: bool) -> Profile:
    written_at_ns = path.stat().st_mtime_ns * path.is_file()
    binaries = Binaries(sysroot, written_at_ns=written_at_ns, are_inspected=inspected)
    try:
        with ExitStack() as cleanup:
            # Reading makes a great many objects and no cycles, so collecting only wastes time.
            if gc.isenabled():
                gc.disable()
                cleanup.callback(gc.enable)
            if not path.is_dir():
                return _read_file(path, binaries, cleanup)
            if not (path / _HEADER_FILE).is_file():
                raise AvxkitError(
                    f"{path} is a folder. Name a profile, a perf.data file or a text file."
                )
            parts = [path / _HEADER_FILE, *sorted(path.glob(f"{_HEADER_FILE}.*"))]
            files = [cleanup.enter_context(part.open("rb")).fileno() for part in parts]
            return _read_perf_data(path, files, binaries)
    except (gzip.BadGzipFile, zlib.error, EOFError, ValueError) as error:
        raise AvxkitError(f"{path} is damaged or cut short ({error}). Copy it again.") from None


def _read_file(path: Path, binaries: Binaries, cleanup: ExitStack) -> Profile:
    file = cleanup.enter_context(path.open("rb"))
    seekable, descriptor = file.seekable(), file.fileno() if path.is_file() else None
    if file.peek().startswith(_GZIP_MAGIC):
        descriptor = None
        file = cast(BufferedReader, cleanup.enter_context(gzip.GzipFile(fileobj=file)))
    head = file.peek(_HEAD_BYTES)
    if not head.startswith(PERF_DATA_MAGIC):
        # Imported late, because its patterns take a while to compile.
        from avxprof.importing.text_file import read_text

        kinds = (kind for magic, kind in _OTHER_KINDS if re.match(magic, head, re.DOTALL))
        return read_text(path, file, binaries, next(kinds, None))
    if not (seekable or head.startswith(_PIPE_FORMAT)):
        # Its description of the events comes after the samples.
        copy = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(file, copy)
        copy.flush()
        descriptor = copy.fileno()
    return _read_perf_data(path, [file if descriptor is None else descriptor], binaries)


def _read_perf_data(path: Path, sources: Sequence[int | Readable], binaries: Binaries) -> Profile:
    recording = PerfData(binaries)
    collected = recording.read(str(path), sources)
    if not collected.stacks:
        raise AvxkitError(f"{path} holds no samples. Record again, while the workload is busy.")
    return assemble(collected, recording.binaries)
