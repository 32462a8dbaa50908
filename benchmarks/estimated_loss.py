"""The report's `estimated_loss`, against the slowdown that a scalar loop really suffers.

Usage: python -m benchmarks.estimated_loss

It needs AVX-512, and says something only on an idle CPU that drops. It leaves the user's kept
`avxprof clock` result alone.
"""

import json
import os
import subprocess
import tempfile
from typing import Any

from benchmarks.measure import print_table

# Prints the scalar steps done in a second of CPU time. A burst is a few nanoseconds of zmm code.
SOURCE = r"""
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <x86intrin.h>
__attribute__((noinline)) void burst(void) {
    __asm__ volatile(".rept 16; vpaddd %%zmm1, %%zmm2, %%zmm3; .endr; vzeroupper" ::: "xmm3");
}
static double microseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}
int main(int count, char **words) {
    double period = atof(words[1]), length = atof(words[2]) * 1e6, steps = 0;
    for (long value = 3; microseconds(CLOCK_THREAD_CPUTIME_ID) < length;) {
        if (!getenv("SCALAR")) burst();
        double end = microseconds(CLOCK_MONOTONIC) + period;
        for (; microseconds(CLOCK_MONOTONIC) < end; steps++)
            for (int i = 0; i < 1000; i++) __asm__ volatile("imul %0, %0" : "+r"(value));
    }
    printf("steps %f\n", steps / microseconds(CLOCK_THREAD_CPUTIME_ID));
}
"""
PERIODS_US = ("400", "2720", "10000")


def avxprof(*words: str) -> Any:
    return json.loads(subprocess.check_output(["avxprof", words[0], "--format=json", *words[1:]]))


def row(period: str) -> tuple[str, ...]:
    subprocess.run(["avxprof", "record", "--clock", "--", "./loop", period, "4"], check=True)
    report = avxprof("report")
    bursts, clock = report["bursts"], report["clock"]
    metric = ("--metric", r"steps (\S+)", "--higher-is-better", "--rounds=16")
    scalar = avxprof("compare", "--try", "env SCALAR=1", *metric, "--", "./loop", period, "0.2")
    loss, low, high = (
        1 - 1 / (1 + scalar["variants"][1][key]) for key in ("change", "low", "high")
    )
    ghz = (
        f"{clock[key]:.2f}" if clock[key] else "-" for key in ("ghz_after_wide", "ghz_otherwise")
    )
    estimate = bursts["estimated_loss"]
    return (
        period,
        f"{bursts['exposed']:.1%}",
        " / ".join(ghz),
        "unknown" if estimate is None else f"{estimate:.1%}",
        f"{loss:.1%} ({low:.1%} to {high:.1%})",
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_STATE_HOME"] = folder
        subprocess.run(["cc", "-O2", "-xc", "-", "-o", "loop"], input=SOURCE, text=True, check=True)
        subprocess.run(["avxprof", "clock"], check=True)
        rows = [row(period) for period in PERIODS_US]
    header = ("Period, us", "Exposed", "GHz after / otherwise", "Estimated loss", "Measured loss")
    print_table(header, rows)


if __name__ == "__main__":
    main()
