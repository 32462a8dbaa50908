"""Tells the forms of perf's output apart, and names a file of any other kind."""

import gzip
import re
import shutil
import zlib
from contextlib import ExitStack
from io import BufferedReader
from pathlib import Path
from typing import cast

from avxkit.console.errors import AvxkitError
from avxkit.host.sysroot import Sysroot
from avxprof.importing.assemble import assemble
from avxprof.importing.binaries import Binaries
from avxprof.importing.header import FILE_HEADER_SIZE
from avxprof.importing.perf_data import PerfData
from avxprof.importing.records import Wanted
from avxprof.profile.file import PERF_DATA_MAGIC
from avxprof.profile.model import Profile

_GZIP_MAGIC = b"\x1f\x8b"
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


def read_perf_file(path: Path, sysroot: Sysroot | None, wanted: Wanted) -> Profile:
    binaries = Binaries(sysroot, wanted)
    binaries.written_at_ns = path.stat().st_mtime_ns * path.is_file()
    parts = [path / _HEADER_FILE, *sorted(path.glob(f"{_HEADER_FILE}.*"))] if path.is_dir() else []
    if parts and not parts[0].is_file():
        raise AvxkitError(f"{path} is a folder. Name a profile, a perf.data file or a text file.")
    try:
        with ExitStack() as cleanup:
            file, *others = (cleanup.enter_context(part.open("rb")) for part in parts or [path])
            can_map = bool(parts) or path.is_file()
            if file.peek().startswith(_GZIP_MAGIC):
                file, can_map = cast(BufferedReader, gzip.GzipFile(fileobj=file)), False
            if not (head := file.peek(_HEAD_BYTES)).startswith(PERF_DATA_MAGIC):
                # Imported late, because its patterns take a while to compile.
                from avxprof.importing.text_file import read_text

                kinds = (kind for magic, kind in _OTHER_KINDS if re.match(magic, head, re.DOTALL))
                return read_text(path, file, binaries, next(kinds, None))
            if not can_map and head[8:9] == bytes([FILE_HEADER_SIZE]):
                from tempfile import TemporaryFile  # Slow to import, and seldom needed.

                # In this format, the description of the events comes after the samples.
                copy = cleanup.enter_context(TemporaryFile())
                shutil.copyfileobj(file, copy)
                copy.flush()
                file, can_map = cast(BufferedReader, copy), True
            files, stream = ([file, *others], None) if can_map else ([], file)
            collected = PerfData(binaries).read(str(path), files, stream)
    except (gzip.BadGzipFile, zlib.error, EOFError, ValueError) as error:
        raise AvxkitError(f"{path} is damaged or cut short ({error}). Copy it again.") from None
    if not collected.stacks:
        raise AvxkitError(f"{path} holds no samples. Record again, while the workload is busy.")
    return assemble(collected, binaries)
