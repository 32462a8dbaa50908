"""Holds `estimated_loss` against the slowdown that zmm bursts really cause a scalar loop.

It needs a quiet machine with AVX-512. On a CPU that loses no frequency, both are near zero.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import Spread, interleaved, print_table, wall_time
from fixtures.toolchain import build_text

AVXPROF = Path(sys.executable).with_name("avxprof")
ROUNDS = 9
# The scalar work between bursts, in multiplications of three cycles each.
DISTANCES = (300_000, 2_000_000, 8_000_000)
# The same scalar work with bursts, or (with a second argument) without.
_SOURCE = """
#include <stdlib.h>
__attribute__((noinline)) void sip(void) {
    __asm__ volatile("vpaddd %zmm1, %zmm2, %zmm3; vzeroupper");
}
int main(int argc, char **argv) {
    long distance = atol(argv[1]);
    for (long done = 0; done < 2000000000; done += distance) {
        long left = distance;
        if (argc == 2) sip();
        __asm__ volatile("1: imul %%rax, %%rax; dec %0; jnz 1b" : "+r"(left) : : "rax", "cc");
    }
}
"""


def row(program: Path, distance: int) -> list[str]:
    command, profile = [str(program), str(distance)], program.with_suffix(".profile")
    trials = {"scalar": wall_time([*command, "without"]), "bursts": wall_time(command)}
    scalar, bursts = interleaved(trials, ROUNDS).values()
    losses = Spread([100 * (1 - a / b) for a, b in zip(scalar.values, bursts.values, strict=True)])
    subprocess.run([AVXPROF, "record", "-o", profile, *command], check=True)
    report = subprocess.check_output([AVXPROF, "report", "-i", profile, "--format", "json"])
    found = json.loads(report)["bursts"]
    if not found:
        sys.exit("This machine has no hardware breakpoints.")
    loss = found["estimated_loss"]
    return [
        f"{sum(function['per_second'] for function in found['functions']):,.0f}",
        f"{100 * found['exposed']:.0f}",
        "unknown" if loss is None else f"{100 * loss:.1f}",
        f"{losses:.1f}",
    ]


def main() -> None:
    subprocess.run([AVXPROF, "clock"], check=True, stdout=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        program = build_text(Path(scratch, "bursts"), _SOURCE, "-O1")
        rows = [row(program, distance) for distance in DISTANCES]
    print(f"Measured: median (least-most) of {ROUNDS} pairs of runs.\n")
    print_table(["Bursts a second", "Exposed, %", "Estimated loss, %", "Measured loss, %"], rows)


if __name__ == "__main__":
    main()
