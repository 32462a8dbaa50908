"""From perf.data, and from a saved profile, to an SVG: against samply, and perf with inferno.

All read the same two recordings of nginx under TLS load. They take 2 GB of disk. samply must be on
the PATH: conda-forge has it.
"""

import compileall
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import avxprof
from avxkit.host.perf import find_perf
from avxkit.host.processes import process_tree
from avxprof.profile.file import save_profile
from avxprof.recording.events import LicenseCounters
from avxprof.recording.plan import DEFAULT_STACK_BYTES, Plan, RecordRequest
from benchmarks.measure import interleaved, print_table, wall_time
from fixtures import nginx
from fixtures.cache import CHECKOUT
from fixtures.profiling.inferno import VERSION, inferno_commands

AVXPROF = Path(sys.executable).with_name("avxprof")
ROUNDS_BY_SAMPLES = {10_000: 9, 100_000: 3}
# Registers, the kernel's call chain and the sample's own fields.
_BYTES_BESIDE_STACK = 400
# ru_maxrss would start from its parent's size.
_PEAK_MEMORY = """
import avxprof, sys
avxprof.load(sys.argv[1], sysroot="/")
print(open("/proc/self/status").read())
"""


def record_nginx(site: nginx.Site, samples: int, output: Path) -> None:
    """With record's own options, but at a rate that takes about ten CPU seconds."""
    options = Plan(RecordRequest(output, rate=samples / 10), LicenseCounters({})).perf_options()
    size = samples * (DEFAULT_STACK_BYTES + _BYTES_BESIDE_STACK)
    with (
        nginx.serving(site, site.command()) as master,
        subprocess.Popen(site.load_command(60), stdout=subprocess.DEVNULL) as load,
    ):
        pids = ",".join(map(str, process_tree(master.pid)))
        limits = ("--max-size", f"{size}B", "--buildid-mmap", "-o", str(output), "-p", pids)
        # perf exits with the status of the sleep that it cuts short.
        subprocess.run(
            [find_perf(), "record", *options, *limits, "sleep", "60"], capture_output=True
        )
        load.terminate()


def peak_megabytes(path: Path) -> float:
    status = subprocess.check_output([sys.executable, "-c", _PEAK_MEMORY, path], text=True)
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def cpu_time(command: Sequence[str | Path]) -> Callable[[], float]:
    def trial() -> float:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run(command, check=True, capture_output=True)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    return trial


def against_samply(data: Path, samples: int) -> list[object]:
    output = data.with_suffix(".json")
    trials = {
        "samply": cpu_time(["samply", "import", "--save-only", "-o", output, data]),
        "ours": cpu_time([AVXPROF, "flame", "-i", data]),
        "all": cpu_time([AVXPROF, "flame", "--keep", "all", "-i", data]),
    }
    theirs, ours, unfiltered = interleaved(trials, 5).values()
    return [
        f"{samples:,}",
        f"{theirs:.2f}",
        f"{ours:.2f}",
        f"{ours.median / theirs.median:.2f}",
        f"{unfiltered:.2f}",
        f"{samples / unfiltered.median:,.0f}",
    ]


def compare(data: Path, rounds: int) -> tuple[list[object], list[object]]:
    inferno, saved = inferno_commands(), data.with_suffix(".profile")
    profile = avxprof.load(data)
    save_profile(profile, saved)
    samples = len(profile.events["time"].stacks)
    pipeline = (
        f"{find_perf()} script --no-inline -i {data} | {inferno}/inferno-collapse-perf"
        f" | {inferno}/inferno-flamegraph"
    )
    trials = {
        "pipeline": wall_time(pipeline),
        "data": wall_time([AVXPROF, "flame", "-i", data]),
        "saved": wall_time([AVXPROF, "flame", "-i", saved]),
    }
    theirs, ours, from_saved = interleaved(trials, rounds).values()
    speed = [
        *(f"{samples:,}", f"{theirs:.2f}", f"{ours:.2f}", f"{ours.median / theirs.median:.2f}"),
        *(f"{from_saved:.2f}", f"{theirs.median / from_saved.median:.1f}"),
    ]
    growth = [
        *(f"{samples:,}", f"{len(profile.stacks):,}", f"{ours.median / samples * 1e6:.0f}"),
        *(f"{peak_megabytes(data):.0f}", f"{saved.stat().st_size / samples:.0f}"),
    ]
    return list(speed), list(growth)


def bytes_per_repeated_sample(data: Path) -> float:
    """Ten times the samples on the very same stacks, by repeating a recording's text."""
    text = subprocess.check_output([find_perf(), "script", "--no-inline", "-i", data])
    once, repeated = data.with_suffix(".once"), data.with_suffix(".repeated")
    once.write_bytes(text)
    repeated.write_bytes(text * 10)
    extra = peak_megabytes(repeated) - peak_megabytes(once)
    return extra * (1 << 20) / (9 * text.count(b"cpu-clock"))


def main() -> None:
    if not shutil.which("samply"):
        sys.exit("samply is not on the PATH.")
    # As pip does when it installs them.
    for package in ("avxprof", "avxscan"):
        compileall.compile_dir(CHECKOUT / package, quiet=2)
    inferno_commands()
    with tempfile.TemporaryDirectory() as scratch:
        site = nginx.make_site(Path(scratch, "site"), workers=1)
        recordings = {Path(scratch, f"{n}.data"): n for n in ROUNDS_BY_SAMPLES}
        for data, samples in recordings.items():
            record_nginx(site, samples, data)
        os.sync()
        cpu_rows = [against_samply(data, n) for data, n in recordings.items()]
        rows = [compare(data, ROUNDS_BY_SAMPLES[n]) for data, n in recordings.items()]
        per_sample = bytes_per_repeated_sample(next(iter(recordings)))
    print("CPU seconds, median (least-most).\n")
    columns = ["Samples", "samply import", "flame -i perf.data", "Times as long"]
    print_table([*columns, "With --keep all", "Samples a CPU second"], cpu_rows)
    print(f"Wall seconds to an SVG, median (least-most). inferno {VERSION}.\n")
    speed = ["Samples", "perf script and inferno", "flame -i perf.data", "Times as long"]
    print_table([*speed, "flame -i PROFILE", "Times as fast"], (row for row, _ in rows))
    growth = ["Samples", "Distinct stacks", "us a sample", "Peak MB"]
    print_table([*growth, "Profile bytes a sample"], (row for _, row in rows))
    print(f"Ten times the samples on the same stacks: {per_sample:.0f} more bytes a sample.")


if __name__ == "__main__":
    main()
