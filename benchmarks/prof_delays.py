"""The longest that `avxprof record` keeps a request waiting.

Usage: python -m benchmarks.prof_delays [ROUNDS]

A program times its own requests of about 20 us by the wall clock, for four seconds. The machine
causes delays too, so runs with no recording take turns with the others. Use an idle machine.
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import print_table
from fixtures.toolchain import build_text

AVXPROF = Path(sys.executable).with_name("avxprof")
# A request is due so many microseconds after the last has ended. The program prints each time that
# one took over 100 us from when it was due, and at last its own CPU time.
SOURCE = r"""
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
__attribute__((noipa, aligned(256))) void sip(void) {
    __asm__("vmulps %ymm0, %ymm0, %ymm0; vzeroupper");
}
__attribute__((noipa, aligned(256))) long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000 + time.tv_nsec / 1000;
}
int main(int count, char **words) {
    long distance = atol(words[count - 1]);
    for (long end = now() + 4000000; now() < end;) {
        long due = now() + distance;
        struct timespec time = {due / 1000000, due % 1000000 * 1000};
        if (distance) clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL);
        for (int call = 0; call < 1000; call++) sip();
        for (long done = now() + 20; now() < done;);
        if (now() - due > 100) printf("%ld\n", now() - due);
    }
    printf("%ld\n", clock());
}
"""
LOADS = {"Busy": "0", "A request every 0.3 ms": "300"}
RECORDERS = {
    "None": (),
    "The timer alone": (AVXPROF, "record", "--no-clock", "--no-bursts"),
    "With trials": (AVXPROF, "record", "--no-clock"),
    "With trials and the clock": (AVXPROF, "record", "--clock"),
}


def main() -> None:
    rounds = int(sys.argv[1]) if sys.argv[1:] else 5
    delays: dict[tuple[str, str], list[int]] = {(r, load): [] for r in RECORDERS for load in LOADS}
    used: dict[str, list[int]] = {recorder: [] for recorder in RECORDERS}
    with tempfile.TemporaryDirectory() as scratch:
        program = build_text(Path(scratch, "requests"), SOURCE, "-O2")
        for (recorder, load), found in [*delays.items()] * rounds:
            command = [*RECORDERS[recorder], program, LOADS[load]]
            printed = subprocess.check_output(command, cwd=scratch, stderr=subprocess.DEVNULL)
            *slow, cpu_us = map(int, printed.split())
            found += slow
            used[recorder] += [cpu_us] * (load == "Busy")

    def cell(found: list[int]) -> str:
        return f"{sum(us > 500 for us in found)}, at most {max(found, default=100) / 1000:.1f} ms"

    def row(name: str) -> list[str]:
        off_cpu = 1 - statistics.median(used[name]) / 4e6
        return [name, *(cell(delays[name, load]) for load in LOADS), f"{off_cpu:.2%}"]

    print(f"Requests that took over 0.5 ms, in {4 * rounds} s.\n")
    print_table(["Recorder", *LOADS, "The busy program's time off its CPU"], map(row, RECORDERS))


if __name__ == "__main__":
    main()
