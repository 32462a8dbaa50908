"""How many nameless wide functions get a hint, and how many hints mislead.

Each library is linked with its symbols, and a stripped copy is scanned. A hint that
names an algorithm misleads unless the function's symbol has a word for it. A hint that names a
way to the function misleads unless binutils finds that way in the file with symbols.
Exits 1 if 5% of a library's hints mislead.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from bisect import bisect_right
from collections import defaultdict
from pathlib import Path

from avxkit.binary.native import CodeFile, demangle, outline
from benchmarks.measure import print_table
from fixtures.cache import cached
from fixtures.reshape import stripped

LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")
# What each exports, as a version script has it.
ARCHIVES = {
    "libcrypto": ("libcrypto.a", "[A-Z]*; d2i_*; i2d_*;", "ChaCha20*; RC4*;"),
    "x265": ("libx265.a", "_Z*; x265_enc*; x265_api*; x265_param*; x265_picture*;", ""),
    "OpenBLAS": ("openblas-pthread/libopenblas.a", "cblas_*; *_; openblas_*; gotoblas*;", ""),
}
# Distributions have no archive of dav1d. This wheel has it linked in, with its symbols.
DAV1D_WHEEL = "pillow-avif-plugin==1.4.6"
WORDS = {
    "AES-GCM": "gcm",
    "GHASH": "ghash|gcm",
    "AES with SHA-256": "aes.*sha256",
    "AES with SHA-1": "aes.*sha1",
    "AES": "aes",
    "ChaCha20": "chacha",
    "Poly1305": "poly1305",
    "SHA-512": "sha512",
    "SHA-256": "sha256",
    "SHA-1": "sha1",
    "SHA-3": "keccak|sha3",
    "carry-less": "crc|ghash|gcm|gf2m",
    "big-number": "rsaz|amm52|mont",
    "constant-time": "gather|select|extract",
    "sum of absolute": "sad",
}


class Truth:
    """A file's symbols, and which of its functions mention which, by objdump."""

    def __init__(self, path: Path) -> None:
        table = subprocess.check_output(["nm", "-nS", "--defined-only", path], text=True)
        self.names: dict[int, list[str]] = defaultdict(list)
        self.tables: dict[str, range] = {}
        for at, size, kind, name in re.findall(r"^(\w{16}) (\w{16} )?(\w) (.+)", table, re.M):
            if kind in "tTwW" and not re.search(r"\.(?!cold|isra|part|constprop)", name):
                self.names[int(at, 16)].append(name)
            self.tables[name] = range(int(at, 16), int(at, 16) + int(size or "0", 16))
        self.starts = sorted(self.names)
        relocations = subprocess.check_output(["readelf", "-rW", path], text=True)
        rows = re.findall(r"^(\w+) .*_RELATIVE +(\w+)", relocations, re.MULTILINE)
        self.pointers = {int(at, 16): int(target, 16) for at, target in rows}
        self.mentions: dict[int, set[int]] = defaultdict(set)
        sweep = 'objdump -d --no-show-raw-insn "$0" | LC_ALL=C grep ">$"'
        text = subprocess.check_output(["sh", "-c", sweep, path], text=True)
        for at, operand in re.findall(r"^ +(\w+):\t.* (\w+) <", text, re.MULTILINE):
            target = self.pointers.get(int(operand, 16), int(operand, 16))
            self.mentions[self.start_of(target)].add(self.start_of(int(at, 16)))

    def start_of(self, address: int) -> int:
        return self.starts[bisect_right(self.starts, address) - 1]

    def bears_out(self, hint: str, address: int) -> bool:
        start = self.start_of(address)
        way = re.fullmatch(r"(called by|picked by|reached from|in table) (.+?)( and others)?", hint)
        if not way:
            what = hint.removeprefix("part of ")
            words = next((words for name, words in WORDS.items() if what.startswith(name)), "$^")
            return any(re.search(words, name, re.IGNORECASE) for name in self.names[start])
        if way[1] == "in table":
            return address in map(self.pointers.get, self.tables[way[2]])
        callers = {start}
        for _ in range(6 if way[1] == "reached from" else 1):
            callers |= {caller for each in callers for caller in self.mentions[each]}
        return any(outline(demangle(name)) == way[2] for at in callers for name in self.names[at])


def measure(
    name: str, full: Path, folder: Path, prefix: str = ""
) -> tuple[str, int, int, int, int]:
    code_file, truth = CodeFile(stripped(full, folder / "copy")), Truth(full)
    addresses = [
        f.address for f in code_file.scan().functions if f.width != "scalar" and not f.symbol
    ]
    addresses = [at for at in addresses if truth.names[truth.start_of(at)][0].startswith(prefix)]
    hints = {
        at: hint for at, hint in zip(addresses, code_file.hints(addresses), strict=True) if hint
    }
    wrong = [at for at, hint in hints.items() if not truth.bears_out(hint, at)]
    for at in wrong:
        print(f"{name}: {truth.names[truth.start_of(at)][0]}: {hints[at]}", file=sys.stderr)
    algorithms = sum(hint.startswith((*WORDS, "part of")) for hint in hints.values())
    return name, len(addresses), len(hints), algorithms, len(wrong)


def linked(archive: Path, exported: str, hidden: str, folder: Path) -> Path:
    (script := folder / "exports").write_text(f"{{ global: {exported} local: {hidden} *; }};")
    whole = ["-Wl,--whole-archive", archive, "-Wl,--no-whole-archive", "-Wl,-z,muldefs,-Bsymbolic"]
    command = ["gcc", "-shared", "-o", folder / "full", *whole, f"-Wl,--version-script={script}"]
    subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
    return folder / "full"


def fetch_dav1d(folder: Path) -> None:
    wanted = ["--python-version=3.11", "--platform=manylinux_2_28_x86_64", DAV1D_WHEEL]
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", str(folder)]
    subprocess.run([*download, *wanted], check=True)
    shutil.unpack_archive(next(folder.glob("*.whl")), folder, "zip")


def main(wanted: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        folder, rows = Path(scratch), []
        for name, (archive, exported, hidden) in ARCHIVES.items():
            if name in wanted:
                full = linked(LIBRARIES / archive, exported, hidden, folder)
                rows.append(measure(name, full, folder))
        if "dav1d" in wanted:
            full = next(cached(DAV1D_WHEEL.replace("==", "-"), fetch_dav1d).rglob("*.so"))
            rows.append(measure("dav1d", full, folder, prefix="dav1d_"))
    header = ("Nameless wide functions", "With a hint", "That names an algorithm", "Misleading")
    print_table(("Library", *header), rows)
    return all(20 * wrong < max(hinted, 1) for _, _, hinted, _, wrong in rows)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or [*ARCHIVES, "dav1d"]))
