"""Timer shares from `avxprof record`, against a program that times itself. Needs AVX-512."""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import avxprof
from benchmarks.measure import print_table
from fixtures.profiling import SELF_TIMING_SHAPES, build_self_timing

AVXPROF = Path(sys.executable).with_name("avxprof")
CLASSES = ("zmm", "ymm", "scalar")
# Of CPU time: 10,000 samples.
SECONDS = "10.05"


def compare(program: Path, shape: str) -> list[str]:
    output = program.with_name(f"{shape}.profile")
    command = [
        AVXPROF,
        "record",
        "--source=timer",
        "--rate=997",
        "-o",
        output,
        program,
        shape,
        SECONDS,
    ]
    seconds = json.loads(subprocess.check_output(command))
    profile = avxprof.load(output)
    counts = Counter(profile.stacks[index].code_class for index in profile.events["time"].stacks)
    pairs = [
        (100 * seconds[name] / sum(seconds.values()), 100 * counts[name] / counts.total())
        for name in CLASSES
    ]
    worst = max(abs(timed - sampled) for timed, sampled in pairs)
    cells = (f"{timed:.1f} / {sampled:.1f}" for timed, sampled in pairs)
    return [shape, f"{counts.total():,}", *cells, f"{worst:.1f}"]


def main() -> None:
    if "avx512f" not in Path("/proc/cpuinfo").read_text().split():
        sys.exit("This CPU lacks AVX-512.")
    with tempfile.TemporaryDirectory() as scratch:
        program = build_self_timing(Path(scratch, "self_timing"))
        rows = [compare(program, shape) for shape in SELF_TIMING_SHAPES]
    print("Percent of CPU time, self-timed / sampled.\n")
    print_table(["Shape", "Samples", *CLASSES, "Largest error, points"], rows)


if __name__ == "__main__":
    main()
