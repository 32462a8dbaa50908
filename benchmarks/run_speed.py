"""`avxprof run` against a library's own switch, against QEMU, and against running plain."""

import os
import subprocess
import sys

from benchmarks.measure import interleaved, print_table, wall_time
from fixtures.releases import wheel

RUN = ("avxprof", "run", "--cpu", "nehalem", "--")
NUMPY = """import numpy as np
a = np.random.default_rng(0).random((1200, 1200))
for _ in range({rounds}): np.linalg.solve(a, a @ a); np.sort(np.exp(a)); np.fft.rfft2(a)"""
OWN_SWITCHES = (
    "env",
    "OPENBLAS_CORETYPE=Nehalem",
    "NPY_DISABLE_CPU_FEATURES=AVX F16C FMA3 AVX2",
    "GLIBC_TUNABLES=glibc.cpu.hwcaps=-AVX,-AVX2,-FMA,-AVX512F,-AVX_Fast_Unaligned_Load",
)
EXECS = 300


def main() -> None:
    os.environ.update(PYTHONPATH=str(wheel("numpy", "2.2.6")), OPENBLAS_NUM_THREADS="1")
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE"):
        os.environ.pop(name, None)
    python = (sys.executable, "-c")
    subprocess.run([*python, NUMPY.format(rounds=1)], check=True)
    loop = ("sh", "-c", f"for i in $(seq {EXECS}); do /bin/true; done")
    reads = (*python, "for _ in range(20000): open('/etc/passwd').close()")
    cases = [
        (
            "A long numpy job",
            (*python, NUMPY.format(rounds=14)),
            "its own switches",
            OWN_SWITCHES,
            3,
        ),
        (
            "A short numpy job",
            (*python, NUMPY.format(rounds=2)),
            "QEMU",
            ("qemu-x86_64", "-cpu", "Nehalem"),
            1,
        ),
        ("`import numpy`", (*python, "import numpy"), "nothing", (), 9),
        ("`true`", ("true",), "nothing", (), 9),
        (f"{EXECS} execs", loop, "nothing", (), 5),
        ("20,000 files opened", reads, "nothing", (), 5),
    ]
    rows = []
    for name, command, rival, prefix, rounds in cases:
        trials = {"run": wall_time([*RUN, *command]), "rival": wall_time([*prefix, *command])}
        ours, theirs = interleaved(trials, rounds).values()
        rows.append(
            (name, f"{ours:.2f}", rival, f"{theirs:.2f}", f"{ours.median / theirs.median:.3g}")
        )
    print_table(("Command", "Under `run`, s", "Against", "Its time, s", "Ratio"), rows)


if __name__ == "__main__":
    main()
