"""avxscan's wide counts on real wheels for Windows and macOS, against llvm-objdump's sweep.

The sweep also reads tables in the code as instructions, so what it finds outside avxscan's wide
functions is counted apart.
"""

import subprocess
import sys
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import avxscan
from benchmarks.measure import print_table
from fixtures.cache import cached
from fixtures.objdump import WideCode

WHEELS = [
    (package, platform)
    for package in ("numpy==2.2.6", "pillow==11.2.1", "cryptography==45.0.5")
    for platform in ("win_amd64", "macosx_10_13_x86_64")
]


def fetch(package: str, platform: str, folder: Path) -> None:
    wanted = ["--python-version=3.12", f"--platform={platform}", package]
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", str(folder)]
    subprocess.run([*download, *wanted], check=True)


def sweep(path: str) -> WideCode:
    command = 'llvm-objdump -d --arch=x86_64 --no-show-raw-insn "$0" | LC_ALL=C grep "%[yz]mm"'
    if Path(path).read_bytes().startswith(b"MZ"):
        command = command.replace("--arch=x86_64", "")
    lines = subprocess.run(["sh", "-c", command, path], capture_output=True, text=True).stdout
    found = WideCode([], [])
    for line in lines.splitlines():
        (found.zmm if "%zmm" in line else found.ymm).append(int(line.partition(":")[0], 16))
    return found


def measure(wheel: Path) -> tuple[object, ...]:
    scan = avxscan.scan(wheel)
    linked = [each for each in scan.objects if not each.path.endswith((".a", ".lib"))]
    ymm = zmm = differing = outside = 0
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(wheel) as archive:
        for each in linked:
            truth = sweep(archive.extract(each.path.removeprefix(f"{wheel}/"), folder))
            outside += sum(map(len, truth))
            for function in (f for f in scan.functions if f.object == each.path):
                true_ymm, true_zmm = truth.count(function.address, function.size)
                ymm, zmm, outside = (
                    ymm + function.ymm,
                    zmm + function.zmm,
                    outside - true_ymm - true_zmm,
                )
                differing += abs(function.ymm - true_ymm) + abs(function.zmm - true_zmm)
    gaps = len(scan.missing) + len(scan.unscanned) + len(scan.undecoded)
    return len(linked), ymm, zmm, differing, outside, gaps


if __name__ == "__main__":
    rows = []
    for package, platform in WHEELS:
        folder = cached(
            f"{package}-{platform}".replace("==", "-"), partial(fetch, package, platform)
        )
        rows.append((package, platform, *measure(next(folder.glob("*.whl")))))
    header = ("Files", "ymm", "zmm", "Differences in them", "Only in the sweep", "Not scanned")
    print_table(("Wheel", "Platform", *header), rows)
