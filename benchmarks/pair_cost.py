"""What one pair of marks costs a lone thread, in time and in system calls, on each backend.

The time is the median of up to 101 batches of back-to-back pairs, taken once in each of nine
interleaved rounds. The system calls are the difference between strace's counts for 1,000 pairs and
for none. A thread that is pinned to the AVX CPU never has to move.
"""

import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from avxsched.runtime.settings import marked_loop, shared_library
from avxsched.scheduler import state
from benchmarks.measure import interleaved, print_table
from fixtures.cache import CHECKOUT
from fixtures.toolchain import FIXTURES, build

PAIRS = 1000


def cases() -> dict[str, list[str]]:
    """For each case, the words that go before the program."""
    avx_cpu = max(os.sched_getaffinity(0))
    runtime = ["env", f"LD_PRELOAD={shared_library()}"]
    affinity = [*runtime, "AVXSCHED_BACKEND=affinity", f"AVXSCHED_AVX_CPUS={avx_cpu}"]
    prefixes = {
        "no runtime": [],
        "affinity, no move": ["taskset", "-c", str(avx_cpu), *affinity],
        "affinity, two moves": affinity,
    }
    if not state.is_loaded():
        return {"no runtime": [], "runtime, no backend": runtime} | prefixes
    pinned = ["taskset", "-c", str(max(state.snapshot().avx_cpus, default=avx_cpu))]
    return prefixes | {"scheduler, no move": pinned + runtime, "scheduler": runtime}


def nanoseconds(prefix: list[str]) -> float:
    return float(subprocess.check_output([*prefix, marked_loop(), "pair"]))


def system_calls(prefix: list[str], program: Path) -> float:
    def count(pairs: int) -> int:
        command = ["strace", *prefix, str(program), "pairs", str(pairs)]
        return subprocess.run(command, capture_output=True, check=True).stderr.count(b"\n")

    return (count(PAIRS) - count(0)) / PAIRS


def main() -> None:
    prefixes = cases()
    times = interleaved({name: partial(nanoseconds, p) for name, p in prefixes.items()}, rounds=9)
    with tempfile.TemporaryDirectory() as scratch:
        flags = ("-O2", "-pthread", "-DSCALAR_CPU=0", "-DAVX_CPU=1", f"-I{CHECKOUT}/avxsched")
        program = build(Path(scratch, "steps"), FIXTURES / "runtime/steps.c", *flags)
        rows = [
            (name, f"{times[name]:,.1f}", f"{system_calls(prefix, program):.1f}")
            for name, prefix in prefixes.items()
        ]
    print_table(["case", "ns a pair", "system calls a pair"], rows)


if __name__ == "__main__":
    main()
