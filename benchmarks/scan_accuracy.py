"""avxscan's wide counts on stripped files, against binutils, function by function.

Where a file keeps no data in its code, the truth is objdump's sweep of that same file. Otherwise
it is objdump's sweep inside the function symbols of a build that has them. Exits 1 on a difference.
"""

import itertools
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from avxkit.binary.native import FEATURES, CodeFile, Function
from benchmarks.measure import print_table
from fixtures import go, objdump
from fixtures.cache import cached
from fixtures.objdump import WideCode
from fixtures.reshape import linked_whole, stripped, without_section_headers, without_unwind_data
from fixtures.toolchain import build_text

LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")
NUMPY = "numpy==2.2.6"
SWEPT = {
    "libc": "libc.so.6",
    "OpenBLAS": "openblas-pthread/libopenblas.so.0",
    "x265": "libx265.so",
    "dav1d": "libdav1d.so",
    "ISA-L": "libisal.so",
    "libLLVM": "libLLVM*.so*",
    "x264": "libx264.so",
    "libaom": "libaom.so",
    "libvpx": "libvpx.so",
    "libjpeg-turbo": "libjpeg.so",
    "libsodium": "libsodium.so",
}
WITH_DATA_IN_CODE = ("libcrypto.a", "libgcrypt.a")
WITHOUT_UNWIND_DATA = ("libx265.a", "libx264.a")
STATIC = """
#include <math.h>
#include <stdio.h>
int main(int count, char **words) { printf("%s %f", words[0], pow(sin(count), count)); }
"""


class Case(NamedTuple):
    name: str
    method: str
    files: Sequence[tuple[Path, WideCode]]


def swept(name: str, *paths: Path) -> Case:
    return Case(name, "objdump", [(path, objdump.wide_code(path)) for path in paths])


def numpy_libraries() -> list[Path]:
    def fetch(folder: Path) -> None:
        wanted = ["--python-version=3.11", "--platform=manylinux2014_x86_64", NUMPY]
        download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
        subprocess.run([*download, *wanted], check=True)
        with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
            wheel.extractall(folder, [name for name in wheel.namelist() if ".so" in name])

    return sorted(cached(NUMPY.replace("==", "-"), fetch).rglob("*.so*"))


def cases(folder: Path) -> Iterator[Case]:
    for archive in WITH_DATA_IN_CODE:
        full = linked_whole(LIBRARIES / archive, folder / "full")
        truth = objdump.wide_code(full).in_functions_of(full)
        yield Case(Path(archive).stem, "symbols", [(stripped(full, folder / "copy"), truth)])
    for name, pattern in SWEPT.items():
        yield swept(name, max(LIBRARIES.glob(pattern), key=lambda path: path.stat().st_size))
    yield swept("numpy's wheel", *numpy_libraries())
    program = go.build(folder, imports=("crypto/tls", "compress/gzip"))
    files = [(stripped(program, folder / "copy"), objdump.wide_code(program))]
    yield Case("Go program", "symbols", files)
    program = build_text(folder / "static", STATIC, "-O2", "-static", "-lm")
    yield swept("static C program", stripped(program, folder / "copy"))


def wide_functions(path: Path) -> list[Function]:
    return [found for found in CodeFile(path).scan().functions if found.width != "scalar"]


def errors(functions: list[Function], truth: WideCode) -> int:
    """How many instructions are missed, made up, or put in the wrong function or width."""
    pairs = [
        pair
        for found in functions
        for pair in zip((found.ymm, found.zmm), truth.count(found.address, found.size), strict=True)
    ]
    outside = sum(map(len, truth)) - sum(true for _, true in pairs)
    return outside + sum(abs(ours - true) for ours, true in pairs)


def measure(case: Case, folder: Path) -> tuple[int, ...]:
    figures = []
    for path, truth in case.files:
        functions = wide_functions(path)
        bare = without_section_headers(without_unwind_data(path, folder / "bare"), folder / "bare")
        wrong = errors(functions, truth), errors(wide_functions(bare), truth)
        figures.append(
            (len(functions), *map(len, truth), CodeFile(path).scan().undecoded_bytes, *wrong)
        )
    return tuple(map(sum, zip(*figures, strict=True)))


def recovered_starts(archive: str, folder: Path) -> tuple[object, ...]:
    """Counts can be exact while bounds are not: recovery has to guess where functions start."""
    full = linked_whole(LIBRARIES / archive, folder / "full")
    truth, symbols = objdump.wide_code(full), objdump.function_symbols(full)
    starts = [*symbols, 2**64]
    wide = [at for at, end in itertools.pairwise(starts) if any(truth.count(at, end - at))]
    listed = CodeFile(stripped(full, folder / "copy")).scan(watch=list(FEATURES)).functions
    found = {function.address for function in listed}.intersection(wide)
    split = [f for f in listed if f.width != "scalar" and f.address not in symbols]
    return archive, len(wide), len(found), len(split)


def main() -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rows = [(case.name, case.method, *measure(case, folder)) for case in cases(folder)]
        starts = [recovered_starts(archive, folder) for archive in WITHOUT_UNWIND_DATA]
    header = ("Wide functions", "ymm", "zmm", "Undecoded bytes", "Errors", "Errors when bare")
    print_table(("File", "Truth", *header), rows)
    print_table(("Linked whole, stripped", "Wide symbols", "Starts found", "Other starts"), starts)
    return not any(row[-2] for row in rows)


if __name__ == "__main__":
    sys.exit(not main())
