"""What `avxprof record` adds to the CPU time that nginx spends on a request.

Usage: python -m benchmarks.prof_overhead [ROUNDS [OPTION...]]

It attaches with -p. If the last option is `--`, it starts nginx as its command instead, and the
measurement begins once the timer has slowed down.

Two like servers share one CPU and are loaded at once, and they take turns to be recorded. So the
machine's changes of speed, which are far larger than the cost, hit both alike. Each has half a CPU,
which doubles the trials in each second of its CPU time: a server with a whole CPU pays less.
"""

import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from avxkit.host.processes import process_tree
from avxprof.measure.compare.intervals import CONFIDENCE, change_of
from fixtures import nginx

AVXPROF = Path(sys.executable).with_name("avxprof")
SECONDS = 5


def cpu_ns(master: int) -> int:
    _, worker = process_tree(master)
    return int(Path(f"/proc/{worker}/schedstat").read_text().split()[0])


def ns_per_request(sites: Sequence[nginx.Site], masters: Sequence[int]) -> list[float]:
    before = list(map(cpu_ns, masters))
    commands = (["taskset", "-c", "1", *site.load_command(SECONDS)] for site in sites)
    loads = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    counts = [int(re.findall(r"(\d+) requests in", load.communicate()[0])[0]) for load in loads]
    return [(cpu_ns(m) - ns) / count for m, ns, count in zip(masters, before, counts, strict=True)]


def one_round(sites: Sequence[nginx.Site], record: Sequence[str]) -> list[float]:
    """The first site is recorded."""
    first, second = (["taskset", "-c", "0", *site.command()] for site in sites)
    is_command = record[-1] == "--"
    with (
        nginx.serving(sites[0], [*record, *first] if is_command else first) as started,
        nginx.serving(sites[1], second) as other,
    ):
        if is_command:
            masters = [int((sites[0].folder / "nginx.pid").read_text()), other.pid]
            ns_per_request(sites, masters)
            return ns_per_request(sites, masters)
        with subprocess.Popen(
            [*record, "-p", str(started.pid)], stderr=subprocess.PIPE
        ) as recorder:
            assert recorder.stderr
            recorder.stderr.readline()
            try:
                costs = ns_per_request(sites, [started.pid, other.pid])
            finally:
                recorder.send_signal(signal.SIGINT)
            messages = recorder.stderr.read().decode()
        if recorder.returncode:
            raise RuntimeError(messages)
        return costs


def main() -> None:
    rounds, options = int(sys.argv[1]) if sys.argv[1:] else 10, sys.argv[2:]
    with tempfile.TemporaryDirectory() as scratch:
        sites = [nginx.make_site(Path(scratch, name), workers=1) for name in "ab"]
        record = [str(AVXPROF), "record", f"-o{scratch}/profile", *options]
        costs = [one_round(sites[:: (-1) ** turn], record) for turn in range(rounds)]
    recorded, plain = zip(*costs, strict=True)
    change, low, high = change_of(recorded, plain)
    print(
        f"CPU time for each request: {change:+.1%} ({low:+.1%} to {high:+.1%} at {CONFIDENCE:.0%})"
    )


if __name__ == "__main__":
    main()
