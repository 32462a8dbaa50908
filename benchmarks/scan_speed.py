"""avxscan's wall time beside objdump's and bin-cpuflags-x86's, its growth, and its peak memory.

avxscan keeps no cache. Every tool reads from the page cache, which a first run fills.
Exits 1 if a target is missed. Arguments name the parts to run, such as side_by_side.
"""

import compileall
import json
import shlex
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.measure import interleaved, print_table, wall_time
from fixtures.cache import CHECKOUT, cached
from fixtures.releases import wheel
from fixtures.toolchain import build_text

AVXSCAN = Path(sys.executable).with_name("avxscan")
PEER, PEER_VERSION = "bin-cpuflags-x86", "1.0.10"
AWK = "/>:$/ { name = $2 } /%[yz]mm/ { wide[name]++ } END { for (n in wide) print wide[n], n }"
MB = 1e6


def install_peer() -> Path:
    def install(folder: Path) -> None:
        command = ["cargo", "install", "-q", "--locked", f"{PEER}@{PEER_VERSION}", "--root"]
        subprocess.run([*command, folder], check=True)

    return cached(f"{PEER}-{PEER_VERSION}", install) / "bin" / PEER


def scanned_files(*arguments: str | Path) -> list[str]:
    report = subprocess.check_output(
        [AVXSCAN, "--format", "json", *arguments], stderr=subprocess.DEVNULL
    )
    return [entry["path"] for entry in json.loads(report)["objects"]]


def objdump(files: list[str]) -> str:
    return f"objdump -d {shlex.join(files)} | awk {shlex.quote(AWK)}"


def side_by_side() -> bool:
    libraries = Path("/usr/lib/x86_64-linux-gnu").glob("libLLVM*.so*")
    llvm = max((path.resolve() for path in libraries), key=lambda path: path.stat().st_size)
    nginx, alone = ["/usr/sbin/nginx"], ["--no-deps", llvm]
    cases = [
        ("nginx's tree", nginx, "objdump into awk", objdump(scanned_files(*nginx)), 9, 25),
        (llvm.name, alone, "objdump into awk", objdump(scanned_files(*alone)), 3, 45),
        (llvm.name, alone, PEER, [install_peer(), llvm], 21, 2),
    ]
    rows = []
    for name, arguments, rival, command, rounds, target in cases:
        trials = {"ours": wall_time([AVXSCAN, *arguments]), "theirs": wall_time(command)}
        ours, theirs = interleaved(trials, rounds).values()
        factor = theirs.median / ours.median
        verdict = "met" if factor >= target else "MISSED"
        rows.append((name, f"{ours:.3f}", rival, f"{theirs:.3f}", f"{factor:.1f}", target, verdict))
    print_table(("Files", "avxscan, s", "Against", "Its time, s", "Factor", "Target", ""), rows)
    return all(row[-1] == "met" for row in rows)


def start_up() -> bool:
    """What a scan pays before it reads any code, and how much of that is avxscan's own."""
    with tempfile.TemporaryDirectory() as folder:
        empty = build_text(Path(folder, "empty.so"), "void f(void) {}", "-shared", "-nostdlib")
        commands: dict[str, list[str | Path]] = {
            "python -c 'import click'": [sys.executable, "-c", "import click"],
            "avxscan on one empty function": [AVXSCAN, empty],
            "avxscan on nginx's tree": [AVXSCAN, "/usr/sbin/nginx"],
        }
        times = interleaved({name: wall_time(command) for name, command in commands.items()}, 31)
    click = next(iter(times.values())).median
    rows = ((name, f"{time:.3f}", f"{time.median - click:.3f}") for name, time in times.items())
    print_table(("Command", "Time, s", "Beyond Click, s"), rows)
    return True


def gate() -> bool:
    """What the verdicts and a long allow file add. Any finding is allowed, so that it exits 0."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        short, long = Path(folder, "short"), Path(folder, "long")
        short.write_text(everything := "* *\n* * code-from-data\n")
        long.write_text("".join(f"lib{n % 50}*.so* f{n}*\n" for n in range(10_000)) + everything)
        faiss = wheel("faiss-cpu", "1.14.2")
        for name, target in (("nginx's tree", "/usr/sbin/nginx"), ("faiss-cpu 1.14.2", faiss)):
            gated = [AVXSCAN, target, "--cpu=x86-64-v2", "--allow"]
            commands = {"scan": [AVXSCAN, target], "gate": [*gated, short], "long": [*gated, long]}
            trials = {kind: wall_time(command) for kind, command in commands.items()}
            plain, judged, allowed = interleaved(trials, 5).values()
            factor = judged.median / plain.median
            times = (f"{time:.2f}" for time in (plain, judged, allowed))
            rows.append((name, *times, f"{factor:.1f}", "met" if factor <= 3 else "MISSED"))
    print_table(("Files", "Scan, s", "--cpu, s", "With 10,000 allow lines, s", "Factor", ""), rows)
    return all(row[-1] == "met" for row in rows)


def synthetic_library(folder: Path, megabytes: int, unwound: bool) -> Path:
    """Stripped functions of 4,000 bytes, each with a loop. One in 16 is wide."""
    start, end = (".cfi_startproc", ".cfi_endproc") if unwound else ("", "")
    (folder / "scalar").write_bytes(bytes.fromhex("488d440701") * 797)  # lea
    (folder / "wide").write_bytes(bytes.fromhex("c5f5fe4020") * 797)  # vpaddd on ymm
    source = f"""
        .macro function body
        .p2align 4; {start}; 1: .incbin "\\body"; dec %esi; jnz 1b; ret; {end}
        .endm
        .rept {megabytes * 250 // 16}
        function {folder}/wide
        .rept 15; function {folder}/scalar; .endr
        .endr
    """
    flags = ["-shared", "-nostdlib", "-s", "-Wa,--noexecstack"]
    return build_text(folder / f"{megabytes}-{unwound}.so", source, *flags, suffix=".s")


def checking_library(folder: Path, megabytes: int) -> Path:
    """Each function tests a flag that `cpuid` has set, and calls a wide one if it is."""
    (folder / "scalar").write_bytes(bytes.fromhex("488d440701") * 197)
    source = f"""
        .lcomm flag, 4
        .section .init_array, "aw"; .quad detect; .text
        detect: .cfi_startproc; push %rbx; mov $1, %eax; cpuid; mov %ecx, flag(%rip); pop %rbx; ret
        .cfi_endproc
        .macro function
        .p2align 4; .cfi_startproc; 1: vxorps %ymm0, %ymm1, %ymm2; ret; .cfi_endproc
        .p2align 4; .globl f\\@; .type f\\@, @function; f\\@: .cfi_startproc
        .incbin "{folder}/scalar"; testl $1 << 28, flag(%rip); jnz 1b; ret; .cfi_endproc
        .endm
        .rept {megabytes * 1000}; function; .endr
    """
    flags = ["-shared", "-nostdlib", "-s", "-Wa,--noexecstack"]
    return build_text(folder / f"{megabytes}.so", source, *flags, suffix=".s")


def growth() -> bool:
    """Linear growth means that each further megabyte costs as much as the earlier ones."""
    sizes, rows = (4, 16, 64), []
    for bounds, build, options in (
        ("unwind data", partial(synthetic_library, unwound=True), []),
        ("recovered", partial(synthetic_library, unwound=False), []),
        ("unwind data, with checks and --cpu", checking_library, ["--cpu=v2", "--unguarded"]),
    ):
        with tempfile.TemporaryDirectory() as folder:
            files = {str(size): build(Path(folder), size) for size in sizes}
            trials = {size: wall_time([AVXSCAN, file, *options]) for size, file in files.items()}
            times = [spread.median for spread in interleaved(trials, 5).values()]
        early, late = (1000 * (times[i + 1] - times[i]) / (sizes[i + 1] - sizes[i]) for i in (0, 1))
        verdict = "met" if late < 2 * early else "MISSED"
        rows.append((bounds, *(f"{t:.3f}" for t in times), f"{early:.1f}, {late:.1f}", verdict))
    header = ("Synthetic code, bounds", *(f"{size} MB, s" for size in sizes), "ms per added MB", "")
    print_table(header, rows)
    return all(row[-1] == "met" for row in rows)


def peak_of(*arguments: str | Path) -> tuple[bytes, str, float]:
    """A scan's output, its seconds, and its peak RSS in MB."""
    with tempfile.NamedTemporaryFile("r") as usage:
        command = ["/usr/bin/time", "-f", "%e %M", "-o", usage.name, AVXSCAN, *arguments]
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL)
        seconds, kibibytes = usage.read().split()
    return output, seconds, int(kibibytes) * 1024 / MB


def peak_memory() -> bool:
    output, seconds, peak = peak_of("--format", "json", "/usr/lib")
    report = json.loads(output)
    paths = [Path(entry["path"]) for entry in report["objects"]]
    sizes = [path.stat().st_size / MB for path in paths if path.is_file()]
    limit = max(max(sizes) / 2, 160)
    figures = (f"{value:.0f}" for value in (sum(sizes), max(sizes), peak, limit))
    print_table(
        ("Tree", "Files", "Time, s", "All, MB", "Largest, MB", "Peak RSS, MB", "Limit, MB", ""),
        [("/usr/lib", len(paths), seconds, *figures, "met" if peak < limit else "MISSED")],
    )
    return peak < limit


def memory_growth() -> bool:
    """Many small files, and then many rows."""
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["-shared", "-nostdlib", "-Wa,--noexecstack"]
        body = ".type f\\@, @function; f\\@: vpaddd %ymm0, %ymm1, %ymm2; ret; .size f\\@, . - f\\@"
        for files, functions in ((500, 1), (5000, 1), (1, 100_000)):
            source = f".macro f; {body}; .endm; .rept {functions}; f; .endr\n"
            code = build_text(Path(scratch, "lib.so"), source, *flags, suffix=".s").read_bytes()
            (folder := Path(scratch, str(files))).mkdir()
            for number in range(files):
                (folder / f"{number}.so").write_bytes(code)
            peaks = (peak_of("--format", form, folder)[2] for form in ("table", "json"))
            rows.append((files, files * functions, *(f"{peak:.0f}" for peak in peaks)))
    print_table(("Files", "Wide functions", "Peak RSS with a table, MB", "With JSON, MB"), rows)
    return True


if __name__ == "__main__":
    # pip does this when it installs, but not for a checkout.
    for package in ("avxkit", "avxscan"):
        compileall.compile_dir(CHECKOUT / package, quiet=1)
    everything = side_by_side, start_up, gate, growth, peak_memory, memory_growth
    parts = {part.__name__: part for part in everything}
    verdicts = [parts[name]() for name in sys.argv[1:] or parts]
    sys.exit(not all(verdicts))
