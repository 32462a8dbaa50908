"""The set-up of Gottschlag and Bellosa in an emulator: how much of nginx's time is exposed.

nginx serves a page with brotli and ChaCha20-Poly1305 on 12 guest CPUs, of which 2 are for AVX code,
and wrk has 2 more. The kernel's trace gives every context switch, and every burst: a call that
encrypts with wide code. Exposed time is nginx's CPU time outside bursts, but within the recovery
time after one on the same CPU.

The guest is slow, so the recovery time is stretched by the ratio of a request's CPU time there to
its CPU time on this machine. The guest has no frequencies: the loss is modelled from the paper's.

Takes about five minutes.
"""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from avxkit.console.terminal import tell
from avxkit.host.frequencies import PAPER_FREQUENCIES, RECOVERY_SECONDS
from avxkit.host.processes import process_tree
from avxsched.scheduler.loader import BUILT_IN_CHECKOUT
from benchmarks.measure import print_table
from benchmarks.nginx_specialization import BROTLI_MODULE, PAGE_BYTES, PAPER_THROUGHPUT_LOSS
from fixtures.guest.disk import build_disk
from fixtures.guest.kernel import fetch_kernel
from fixtures.guest.machine import Guest, booted
from fixtures.nginx import PAPER_CALLS, Site, make_site, serving
from fixtures.toolchain import build

WORKERS, SERVER_CPUS, AVX_CPUS, CLIENT_CPUS = 12, "0-11", "10-11", "12-13"
WARM_UP_SECONDS, TRACED_SECONDS = 3, 6
PAPER_RECOVERY_SECONDS = 2e-3
TRACING = "/sys/kernel/tracing"
BROTLI = "-HAccept-Encoding: br"
RUN = ("avxsched", "run", "--no-adaptive", "--wrap", ",".join(PAPER_CALLS))

_EVENT = re.compile(
    r"-(?P<pid>\d+) +\[(?P<cpu>\d+)\] \S+ +(?P<time>[\d.]+): "
    r"(?:sched_switch|tracing_mark_write: (?P<mark>begin|end|request))"
)


@dataclass(frozen=True)
class Stretch:
    """A time in which an nginx worker ran on one CPU, all inside a burst or all outside."""

    cpu: int
    start: float
    end: float
    is_wide: bool


@dataclass(frozen=True)
class Run:
    stretches: Sequence[Stretch]
    requests: int

    @property
    def cpu_seconds(self) -> float:
        return sum(stretch.end - stretch.start for stretch in self.stretches)

    @property
    def busy(self) -> float:
        return self.cpu_seconds / WORKERS / (self.stretches[-1].end - self.stretches[0].end)

    def wide(self) -> float:
        return sum(s.end - s.start for s in self.stretches if s.is_wide) / self.cpu_seconds

    def exposed(self, recovery_seconds: float) -> float:
        slow_until: dict[int, float] = {}
        exposed = 0.0
        for stretch in self.stretches:
            if stretch.is_wide:
                slow_until[stretch.cpu] = stretch.end + recovery_seconds
            else:
                exposed += max(0, min(stretch.end, slow_until.get(stretch.cpu, 0)) - stretch.start)
        return exposed / self.cpu_seconds


def read_trace(trace: str, workers: set[int]) -> Run:
    """Each event names the thread that has had its CPU since the event before."""
    last_event: dict[int, float] = {}
    in_burst: set[int] = set()
    stretches, requests = [], 0
    for event in _EVENT.finditer(trace):
        pid, cpu, time = int(event["pid"]), int(event["cpu"]), float(event["time"])
        if pid in workers and cpu in last_event:
            stretches.append(Stretch(cpu, last_event[cpu], time, pid in in_burst))
        last_event[cpu] = time
        requests += event["mark"] == "request"
        if event["mark"] == "begin":
            in_burst.add(pid)
        elif event["mark"] == "end":
            in_burst.discard(pid)
    return Run(stretches, requests)


def modelled_loss(exposed: float, slow_ghz: float) -> float:
    """The share of throughput lost if the exposed work runs at that frequency in place of L0."""
    return 1 - 1 / (1 + exposed * (PAPER_FREQUENCIES.l0 / slow_ghz - 1))


def brotli_site(folder: Path, workers: int) -> Site:
    module = f"load_module {BROTLI_MODULE};"
    site = make_site(folder, workers=workers, page_size=PAGE_BYTES, main=module, http="brotli on;")
    # Without reuseport, a few workers get most connections.
    config = folder / "nginx.conf"
    config.write_text(config.read_text().replace(" ssl;", " ssl reuseport;"))
    return site


def native_seconds_per_request(folder: Path) -> float:
    site = brotli_site(folder, workers=1)
    with serving(site, site.command()) as server:
        report = subprocess.check_output(site.load_command(3, BROTLI), text=True)
        _, worker = process_tree(server.pid)
        cpu_ns = int(Path(f"/proc/{worker}/schedstat").read_text().split()[0])
    return cpu_ns / 1e9 / int(re.findall(r"(\d+) requests in", report)[0])


def trace_server(guest: Guest, site: Site, probe: Path, launcher: Sequence[str]) -> Run:
    command = ("taskset", "-c", SERVER_CPUS, "env", f"LD_PRELOAD={probe}", *launcher)
    load = site.load_command(1000, "-t2", f"-c{8 * WORKERS}", BROTLI)
    with guest.running(*command, *site.command(), root=True) as server:
        children = f"/proc/{server.pid}/task/{server.pid}/children"
        while len(workers := set(map(int, guest.read(children).split()))) < WORKERS:
            if (output := server.output(after=0.2)).returncode is not None:
                raise RuntimeError(f"nginx did not start: {output}")
        with guest.running("taskset", "-c", CLIENT_CPUS, *load):
            script = f"""sleep {WARM_UP_SECONDS}; cd {TRACING}; : > trace
                echo 1 > tracing_on; sleep {TRACED_SECONDS}; echo 0 > tracing_on"""
            guest.run("sh", "-ec", script, root=True)
    return read_trace(guest.read(f"{TRACING}/trace").decode(), workers)


def trace_variants(folder: Path) -> dict[str, Run]:
    site = brotli_site(folder / "site", WORKERS)
    probe = build(folder / "probe.so", Path(__file__).with_suffix(".c"), "-O2", "-shared", "-fPIC")
    build_disk(folder / "disk", [BUILT_IN_CHECKOUT], [BROTLI_MODULE])
    with booted(fetch_kernel("oldest"), folder / "disk", folder, cpus="14,cores=14") as guest:
        guest.put(site.folder)
        guest.put(probe)
        script = f"""mount -t tracefs tracefs {TRACING}; cd {TRACING}; echo 0 > tracing_on
            echo mono > trace_clock; echo 1 > events/sched/sched_switch/enable"""
        guest.run("sh", "-ec", script, root=True)
        runs = {}
        for name, launcher in (("none", ()), ("affinity", (*RUN, "--avx-cpus", AVX_CPUS, "--"))):
            tell(f"Specialization: {name}")
            runs[name] = trace_server(guest, site, probe, launcher)
        tell("Specialization: scheduler")
        with guest.running("avxsched", "start", "--avx-cpus", AVX_CPUS, root=True) as loader:
            loader.wait_for("The scheduler is running")
            runs["scheduler"] = trace_server(guest, site, probe, (*RUN, "--backend", "scx", "--"))
    return runs


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        native = native_seconds_per_request(Path(scratch, "native"))
        runs = trace_variants(Path(scratch))
    print(f"Emulated, and the losses are modelled. A request takes {native * 1e6:.0f} us here.\n")
    rows = []
    for recovery in (PAPER_RECOVERY_SECONDS, RECOVERY_SECONDS):
        for name, run in runs.items():
            slowdown = run.cpu_seconds / run.requests / native
            exposed = run.exposed(recovery * slowdown)
            losses = (modelled_loss(exposed, ghz) for ghz in PAPER_FREQUENCIES[1:])
            shares = (f"{share:.1%}" for share in (run.busy, run.wide(), exposed, *losses))
            paper = PAPER_THROUGHPUT_LOSS["AVX-512", name != "none"]
            rows.append([f"{recovery * 1e3:g} ms", name, f"{slowdown:.0f}", *shares, f"{paper}%"])
    header = ["recovery", "specialization", "guest is slower by", "CPUs busy", "in bursts"]
    print_table([*header, "exposed", "modelled loss, L1", "modelled loss, L2", "paper"], rows)


if __name__ == "__main__":
    main()
