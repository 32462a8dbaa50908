"""Every measurement that needs a CPU whose frequency drops for wide code.

Usage: python -m benchmarks.dropping_cpu [ROUNDS]

A lone thread runs a scalar loop, with a short burst of wide code at a set distance. For each
distance, this holds the report's loss against the slowdown that the loop really suffers, and
measures what narrowing the burst and moving it to another core win back. Run it on an idle machine
with two cores or more. It takes six minutes, and leaves the kept `avxprof clock` result alone.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measure import print_table
from fixtures.toolchain import build_text

# The same multiply-adds at two widths. Without AVX-512, the wide ones are ymm.
BURST = r"""
#define WORK(rounds, r) for (int i = 0; i < rounds; i++) __asm__ volatile( \
    ".irp n,2,3,4,5,6,7,8,9; vfmadd231ps %%" r "0, %%" r "1, %%" r "\\n; .endr" ::: "memory")
void burst(int is_narrow) {
    __asm__ volatile("vzeroall");
    int has_zmm = __builtin_cpu_supports("avx512f");
    if (is_narrow) WORK(4000, "xmm");
    else if (has_zmm) WORK(1000, "zmm");
    else WORK(2000, "ymm");
    __asm__ volatile("vzeroupper");
}
"""
# Prints the scalar steps in a microsecond: of the scalar loop alone, and with the bursts' time.
# With NONE set, it makes no bursts.
LOOP = r"""
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
void burst(int is_narrow);
static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}
int main(int count, char **words) {
    if (count != 3) return 2;
    int is_bursting = !getenv("NONE"), is_narrow = !!getenv("NARROW");
    double distance = atof(words[1]), start = microseconds(), steps = 0, scalar = 0;
    for (long value = 3; microseconds() < start + atof(words[2]) * 1e6;) {
        if (is_bursting) burst(is_narrow);
        double began = microseconds(), now = began;
        for (; now < began + distance; now = microseconds(), steps++)
            for (int i = 0; i < 1000; i++) __asm__ volatile("imul %0, %0" : "+r"(value));
        scalar += now - began;
    }
    printf("scalar %f overall %f\n", steps / scalar, steps / (microseconds() - start));
}
"""
DISTANCES_US = ("400", "1000", "2720", "10000")


def avxprof(command: str, *words: str) -> Any:
    return json.loads(subprocess.check_output(["avxprof", command, "--format=json", *words]))


def cell(figure: float, low: float, high: float) -> str:
    return f"{figure:.1%} ({low:.1%} to {high:.1%})"


def reported_loss(distance: str, clock: str) -> str:
    record = ["avxprof", "record", clock, "--", "./loop", distance, "8"]
    subprocess.run(record, check=True, stdout=subprocess.DEVNULL)
    verdict = avxprof("report")["verdict"]
    if verdict["loss"] is None:
        return "unknown"
    if verdict["loss_high"] is None:
        return f"{verdict['loss']:.1%}, {verdict['loss_origin']}"
    figures = (verdict[key] for key in ("loss", "loss_low", "loss_high"))
    return f"{cell(*figures)}, {verdict['loss_origin']}"


def gains(distance: str, rounds: str, metric: str, *prefixes: str) -> list[list[float]]:
    """For each prefix, the change in that figure of the loop, and its interval."""
    options = [f"--try={prefix}" for prefix in prefixes]
    options += [rf"--metric={metric} (\S+)", "--higher-is-better", f"--rounds={rounds}"]
    _, *variants = avxprof("compare", *options, "--", "./loop", distance, "0.4")["variants"]
    return [[variant[key] for key in ("change", "low", "high")] for variant in variants]


def row(distance: str, rounds: str) -> list[str]:
    (without_bursts,) = gains(distance, rounds, "scalar", "env NONE=1")
    real = cell(*(1 - 1 / (1 + gain) for gain in without_bursts))
    reported = (reported_loss(distance, clock) for clock in ("--clock", "--no-clock"))
    marks = f"avxsched run --no-adaptive --avx-cpus {max(os.sched_getaffinity(0))} --wrap burst --"
    remedies = gains(distance, rounds, "overall", "env NARROW=1", marks)
    return [distance, real, *reported, *(cell(*gain) for gain in remedies)]


def main() -> None:
    rounds = sys.argv[1] if sys.argv[1:] else "24"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        os.environ["XDG_STATE_HOME"] = folder
        library = build_text(Path(folder, "libburst.so"), BURST, "-O2", "-shared", "-fPIC")
        build_text(Path(folder, "loop"), LOOP, "-O2", "-Wl,--no-as-needed", str(library))
        clock = avxprof("clock")
        rows = [row(distance, rounds) for distance in DISTANCES_US]
    losses = ("Real loss", "Reported", "Reported with --no-clock")
    print_table(("A burst every, us", *losses, "Gain from narrowing", "Gain from marks"), rows)
    print(clock["conclusion"])
    if "heavy zmm" not in clock["loads"]:
        print("This CPU has no AVX-512, so the bursts were 256 bits wide.")
    if not any(load["drop"] for load in clock["loads"].values()):
        print("With no drop, the table can show only that no loss is reported where there is none.")


if __name__ == "__main__":
    main()
