"""What `avxprof record` costs a workload: the timer, watching for bursts, and the live clock."""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks.measure import Spread, interleaved, print_table, wall_time
from fixtures import nginx
from fixtures.releases import wheel

AVXPROF = Path(sys.executable).with_name("avxprof")
ROUNDS, SECONDS = 5, 10
# Each adds one part to the one before.
STEPS = {"timer": ["--no-bursts"], "bursts": [], "clock": ["--clock"]}
NUMPY = """
import sys, time, numpy
values = numpy.random.default_rng(1).random((100, 100))
rounds, end = 0, time.monotonic() + float(sys.argv[1])
while time.monotonic() < end:
    numpy.sort(numpy.exp(values @ values / 100) + values).sum()
    rounds += sum(range(10_000)) > 0
print(rounds)
"""

Recorder = Sequence[str | Path]


def numpy_command(recorder: Recorder, seconds: float) -> list[str | Path]:
    return [*recorder, sys.executable, "-c", NUMPY, str(seconds)]


def numpy_rounds(recorder: Recorder) -> float:
    command = numpy_command(recorder, SECONDS)
    return float(subprocess.run(command, check=True, capture_output=True).stdout)


def requests(site: nginx.Site, pid: int, recorder: Recorder) -> float:
    if not recorder:
        return site.load(SECONDS)
    with subprocess.Popen([*recorder, "-p", str(pid)], stderr=subprocess.PIPE) as recording:
        assert recording.stderr
        recording.stderr.readline()
        try:
            rate = site.load(SECONDS)
        finally:
            recording.send_signal(signal.SIGINT)
        messages = recording.stderr.read().decode()
    if recording.returncode:
        raise RuntimeError(messages)
    return rate


def losses(trial: Callable[[Recorder], float], recorders: dict[str, Recorder]) -> list[str]:
    trials = {name: partial(trial, recorder) for name, recorder in recorders.items()}
    rates = [spread.values for spread in interleaved(trials, ROUNDS).values()]
    cells = []
    for before, after in pairwise(rates):
        lost = [100 * (1 - new / old) for old, new in zip(before, after, strict=True)]
        low, median, high = statistics.quantiles(lost)
        cells.append(f"{median:.1f} ({low:.1f} to {high:.1f})")
    return cells


def added_seconds(recorders: dict[str, Recorder]) -> Spread:
    trials = {name: wall_time(numpy_command(recorders[name], 1)) for name in ("timer", "bursts")}
    before, after = (spread.values for spread in interleaved(trials, 5).values())
    return Spread([new - old for old, new in zip(before, after, strict=True)])


def main() -> None:
    os.environ |= {"PYTHONPATH": str(wheel("numpy", "2.2.6")), "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        record = [AVXPROF, "record", "--source", "timer", "-o", Path(scratch, "profile")]
        recorders = {"alone": []} | {name: record + flags for name, flags in STEPS.items()}
        site = nginx.make_site(Path(scratch, "site"), workers=1)
        with nginx.serving(site, site.command()) as master:
            rows = [["nginx with TLS", *losses(partial(requests, site, master.pid), recorders)]]
        rows.append(["numpy", *losses(numpy_rounds, recorders)])
        added = added_seconds(recorders)
    print(f"Further throughput lost, in %: median and quartiles of {ROUNDS} rounds.\n")
    print_table(["Workload", *STEPS], rows)
    print(f"Watching for bursts adds {added:.2f} s to a recording of numpy.")


if __name__ == "__main__":
    main()
