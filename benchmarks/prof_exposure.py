"""The exposed share and its range, against a program that times itself, and from run to run.

Usage: python -m benchmarks.prof_exposure [RUNS [NAME...]]

Each recording takes eight seconds. Real programs have no truth, so their runs are compared.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measure import print_table
from fixtures import nginx
from fixtures.cache import cached
from fixtures.profiling import build_sipping
from fixtures.releases import wheel

AVXPROF = Path(sys.executable).with_name("avxprof")
SECONDS = 8
# The distance between bursts in microseconds, then the options of fixtures/profiling/sipping.c.
SELF_TIMED = {
    "one place": "2000",
    "four places": "900 places=4 rounds=100000",
    "clustered calls": "5000 calls=3000 rounds=300",
    "JIT code": "2500 rounds=100000 jit=1",
    "one second of eight": "300 from=4 until=5",
    "sixteen places": "1500 places=16",
    "sixteen, all exposed": "400 places=16",
}
POLARS = """
import polars as pl
frame = pl.select(a=pl.int_range(1_000_000)).select(a=pl.col("a") % 997, x=pl.col("a") * 0.37)
while True:
    frame.filter(pl.col("x") > 9).group_by("a").agg((pl.col("x") * 1.5 + 2).sum()).sort("a")
    frame.select((pl.col("x") * pl.col("x") / 3).sqrt().mean())
"""
HNSWLIB = """
import hnswlib, numpy
points = numpy.random.default_rng(1).random((5000, 128), dtype="float32")
while True:
    index = hnswlib.Index("l2", 128)
    index.init_index(len(points))
    index.add_items(points, num_threads=1)
"""
FFMPEG = (
    "ffmpeg -nostdin -v quiet -f lavfi -i testsrc2=1280x720 -c:v libx264 -preset fast -f null -"
)


class Run(NamedTuple):
    exposed: float
    low: float
    high: float
    main_function: str


def last_run() -> Run:
    report: Any = json.loads(subprocess.check_output([AVXPROF, "report", "--format=json"]))
    bursts = report["bursts"]
    found = re.search(
        r"The main .*? is (.*?)(, (perhaps|under|with) |\.( |$))", report["conclusion"]
    )
    main = found[1] if found else "none"
    return Run(bursts["exposed"] or 0, bursts["exposed_low"], bursts["exposed_high"], main)


def self_timed(arguments: str, runs: int) -> list[str]:
    distance, *options = arguments.split()
    results = []
    for _ in range(runs):
        command = [AVXPROF, "record", "--", "./sipping", distance, str(SECONDS), *options]
        truth = float(subprocess.check_output(command, stderr=subprocess.DEVNULL).split()[0])
        results.append((truth, last_run()))
    return [
        f"{results[0][0]:.0%}",
        f"{sum(run.low <= truth <= run.high for truth, run in results)} of {runs}",
        f"{100 * max(abs(run.exposed - truth) for truth, run in results):.1f}",
        f"{100 * max(run.high - run.low for _, run in results):.1f}",
    ]


def recorded(*target: str | Path) -> Run:
    command = [AVXPROF, "record", "--duration", str(SECONDS), *target]
    subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
    return last_run()


def recorded_nginx() -> Run:
    site = nginx.make_site(Path(tempfile.mkdtemp(dir=".")), workers=1)
    with (
        nginx.serving(site, site.command()) as master,
        subprocess.Popen(site.load_command(SECONDS + 2), stdout=subprocess.DEVNULL),
    ):
        return recorded("-p", str(master.pid))


def recorded_python(source: str, *packages: Path) -> Run:
    path = os.pathsep.join(map(str, packages))
    return recorded("--", "env", f"PYTHONPATH={path}", sys.executable, "-c", source)


def built_hnswlib() -> Path:
    """Its wheels have no wide code, and its source is built for this CPU."""
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "hnswlib==0.8.0", "--target"]
    return cached("hnswlib-0.8.0", lambda folder: subprocess.run([*pip, str(folder)], check=True))


REAL = {
    "nginx": recorded_nginx,
    "ffmpeg": lambda: recorded("--", *FFMPEG.split()),
    "polars": lambda: recorded_python(POLARS, wheel("polars", "1.31.0")),
    "hnswlib": lambda: recorded_python(HNSWLIB, built_hnswlib(), wheel("numpy", "2.2.6")),
}


def agreement(runs: Sequence[Run]) -> list[str]:
    ranges = ", ".join(
        f"{100 * r.exposed:.0f} ({100 * r.low:.0f}-{100 * r.high:.0f})" for r in runs
    )
    overlap = max(run.low for run in runs) <= min(run.high for run in runs)
    name, count = Counter(run.main_function for run in runs).most_common(1)[0]
    return [ranges, "yes" if overlap else "no", f"{name}, {count} of {len(runs)}"]


def main() -> None:
    runs, names = int(sys.argv[1]) if sys.argv[1:] else 5, sys.argv[2:] or [*SELF_TIMED, *REAL]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        build_sipping(Path(scratch, "sipping"))
        print_table(
            ["Program", "Truth", "In the range", "Largest error, points", "Widest range"],
            ([name, *self_timed(SELF_TIMED[name], runs)] for name in names if name in SELF_TIMED),
        )
        print_table(
            ["Program", "Exposed, %", "Ranges overlap", "Main function"],
            ([n, *agreement([REAL[n]() for _ in range(runs)])] for n in names if n in REAL),
        )


if __name__ == "__main__":
    main()
