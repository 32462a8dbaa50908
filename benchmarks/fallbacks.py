"""Is a forced fallback found in real libraries, and is none found in their normal runs?

Usage: python -m benchmarks.fallbacks FOLDER [NAME]...

It needs AVX2, Go and fallbacks.packages, and installs numpy into FOLDER.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import avxprof
from avxprof.analysis.missed import Missed, missed_in
from benchmarks.measure import print_table

REPEAT = "\nimport time\nend = time.process_time() + 1\nwhile time.process_time() < end: work()"
CALL = f"""import ctypes as c
library, size = c.CDLL("{{}}"), 1 << 20
a, b = c.create_string_buffer(size), c.create_string_buffer(size)
{{}}
work = lambda: library.{{}}{REPEAT}"""
SOURCES = {
    "matmul.py": "import numpy; a = numpy.ones((400, 400)); work = lambda: a @ a" + REPEAT,
    "tanh.py": "import numpy; a = numpy.random.rand(4000); work = lambda: numpy.tanh(a)" + REPEAT,
    "strchr.py": "a = bytes(200000); work = lambda: a.find(b'x')" + REPEAT,
    "blas.py": CALL.format(
        "libopenblas.so.0",
        "n, one, none = 256, c.c_float(1), c.c_float(0)",
        "cblas_sgemm(101, 111, 111, n, n, n, one, a, n, a, n, none, b, n)",
    ),
    "sodium.py": CALL.format(
        "libsodium.so.23", "library.sodium_init()", "crypto_stream_chacha20(b, size, a, a)"
    ),
    "isal.py": CALL.format("libisal.so.2", "", "isal_adler32(1, a, size)"),
    "gcrypt.py": CALL.format(
        "libgcrypt.so.20", "library.gcry_check_version(None)", "gcry_md_hash_buffer(10, b, a, size)"
    ),
    "sum.go": """package main
import "crypto/sha512"
func main() {
    data := make([]byte, 1<<20)
    for n := 0; n < 500; n++ { sha512.Sum512(data) }
}""",
}
SETUP = """
test -d python || { python3 -m venv python && python/bin/pip -q install numpy; }
go build -ldflags=-s -o sum sum.go
ffmpeg -v error -y -f lavfi -i testsrc2=s=640x360:d=2 -pix_fmt yuv420p in.y4m
ffmpeg -v error -y -f lavfi -i testsrc2=s=4000x3000 -frames:v 1 in.ppm
test -f in.ivf || aomenc -q --rt --cpu-used=9 --ivf -o in.ivf in.y4m
test -f in.mp4 || ffmpeg -v error -i in.y4m -c:v libx265 -preset ultrafast in.mp4
"""
OLD_CPU = "avxprof run --cpu nehalem --"
FFMPEG = "ffmpeg -v error {} -threads 1 -filter_threads 1 "
PYTHON = "{} python/bin/python "


class Case(NamedTuple):
    command: str
    switch: str
    """Takes the place of the braces in the command."""


# The search was developed on these. docs/benchmarks.md says which of the others improved it later.
KNOWN = {
    "OpenBLAS in numpy": Case(PYTHON + "matmul.py", "OPENBLAS_CORETYPE=Prescott"),
    "glibc": Case(PYTHON + "strchr.py", "GLIBC_TUNABLES=glibc.cpu.hwcaps=-AVX2,-AVX512VL"),
    "OpenSSL": Case("{} openssl speed -seconds 1 -bytes 16384 -evp chacha20", "OPENSSL_ia32cap=:0"),
    "Go": Case("{} ./sum", "GODEBUG=cpu.avx2=off"),
    "ffmpeg, HEVC": Case(FFMPEG + "-stream_loop 15 -i in.mp4 -f null -", "-cpuflags 0"),
    "x264": Case(
        FFMPEG.format("") + "-i in.y4m -threads 1 -c:v libx264 {} -f null -",
        "-x264-params asm=sse4.2",
    ),
}
OTHERS = {
    "numpy": Case(PYTHON + "tanh.py", "NPY_DISABLE_CPU_FEATURES=X86_V3"),
    "OpenBLAS in Debian": Case(PYTHON + "blas.py", "OPENBLAS_CORETYPE=Nehalem"),
    "x265": Case(
        "x265 {} --pools none -F 1 --preset fast -f 30 -o /dev/null in.y4m", "--asm sse4.2"
    ),
    "dav1d": Case(
        "sh -c 'for n in $(seq 20); do dav1d -q {} --threads 1 --muxer null -i in.ivf; done'",
        "--cpumask sse41",
    ),
    "libaom": Case("{} aomenc -q --rt --cpu-used=6 -o /dev/null in.y4m", OLD_CPU),
    "libvpx": Case(
        "{} "
        + FFMPEG.format("")
        + "-stream_loop 5 -i in.y4m -threads 1 -c:v libvpx-vp9 "
        + "-deadline realtime -cpu-used 5 -f null -",
        OLD_CPU,
    ),
    "libjpeg-turbo": Case(
        "{} sh -c 'for n in $(seq 20); do cjpeg in.ppm; done'", "JSIMD_FORCESSE2=1"
    ),
    "libswscale": Case(FFMPEG + "-stream_loop 3 -i in.y4m -s 1920x1080 -f null -", "-cpuflags 0"),
    "libsodium": Case(PYTHON + "sodium.py", OLD_CPU),
    "ISA-L": Case(PYTHON + "isal.py", OLD_CPU),
    "libgcrypt": Case(PYTHON + "gcrypt.py", OLD_CPU),
    "ripgrep": Case("{} rg -c -j1 -a needle" + " in.ppm" * 100, OLD_CPU),
}


def fallbacks(command: str, folder: Path, profile: str) -> list[Missed]:
    record = f"avxprof record --no-bursts -o '{profile}' -- env {command}"
    ran = subprocess.run(record, shell=True, cwd=folder, capture_output=True)
    if ran.returncode > 1:  # 1 is ripgrep's "no match".
        sys.exit(f"{record} failed: {ran.stderr.decode(errors='replace')}")
    return [m for m in missed_in(avxprof.load(folder / profile)) or () if m.kind == "fallback"]


def described(found: list[Missed]) -> str:
    return "; ".join(f"{m.share:.0%}, {m.function.name} for {m.instead}" for m in found) or "none"


def main(folder: Path, names: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    for name, text in SOURCES.items():
        (folder / name).write_text(text)
    subprocess.run(["sh", "-ec", SETUP], cwd=folder, check=True)
    for cases in (KNOWN, OTHERS):
        rows = [
            (
                name,
                case.switch,
                described(fallbacks(case.command.format(case.switch), folder, f"{name}.forced")),
                described(fallbacks(case.command.format(""), folder, f"{name}.normal")),
            )
            for name, case in cases.items()
            if name in names or not names
        ]
        print_table(("Library", "Forced by", "Found when forced", "Found in a normal run"), rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
