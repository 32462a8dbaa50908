"""nginx with and without core specialization: Figures 2, 5 and 6 of Gottschlag and Bellosa.

Debian's nginx serves one page over TLS with ChaCha20-Poly1305, as it is and compressed on the fly
by brotli. OPENSSL_ia32cap holds OpenSSL to SSE, AVX2 or AVX-512. A specialized server runs under
`avxsched run --no-adaptive --wrap` with the paper's four calls: on the scheduler if that is loaded,
else on affinity. Each round loads every server once, so that drift hits them alike.

wrk is held to SSE, so that it lowers no frequency. With four cores or more it has the first quarter
of them to itself. Frequency is the workers' cycles over their CPU time, where perf can count
cycles. A separate, timer-sampled run of each server shows where its wide code ran; that includes
glibc's memcpy, which is not marked.

Takes about three minutes by default.
"""

import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import click

from avxkit.console.boundary import CONTEXT_SETTINGS, run
from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import tell
from avxkit.host.cpus import CpuList, core_of, format_cpus
from avxkit.host.perf import find_perf
from avxkit.host.processes import process_tree
from avxsched.backends import choose_backend
from avxsched.bench.plot import Series, plot_svg
from avxsched.runtime.settings import Settings
from benchmarks.measure import Spread, print_table
from fixtures.nginx import PAPER_CALLS, Site, make_site, serving

BIN = Path(sys.executable).parent
BROTLI_MODULE = Path("/usr/lib/nginx/modules/ngx_http_brotli_filter_module.so")
# Small enough that a core encrypts again before the 2 ms it needs to regain its frequency are up.
PAGE_BYTES = 32 << 10

# For each width, the CPU flag it needs and the mask that hides anything wider from OpenSSL.
WIDTHS = {
    "SSE": ("sse4_1", "~0x1000000000000000:~0x80210020"),
    "AVX2": ("avx2", ":~0x80210000"),
    "AVX-512": ("avx512vl", None),
}
# The paper's losses against SSE, in percent, with brotli, by width and specialization.
PAPER_THROUGHPUT_LOSS = {
    ("AVX2", False): 4.2,
    ("AVX2", True): 1.1,
    ("AVX-512", False): 11.2,
    ("AVX-512", True): 3.2,
}
PAPER_FREQUENCY_LOSS = {("AVX-512", False): 11.4, ("AVX-512", True): 4.0}


@dataclass(frozen=True)
class Variant:
    brotli: bool
    specialized: bool
    width: str


@dataclass(frozen=True)
class Machine:
    backend: Settings
    server_cpus: frozenset[int]
    client_cpus: frozenset[int]


@dataclass
class Server:
    site: Site
    pid: int
    rates: list[float] = field(default_factory=list)
    ghz: list[float] = field(default_factory=list)
    wide_on_scalar_cores: str = ""


def divide_machine(avx_cpus: frozenset[int] | None) -> Machine:
    backend = choose_backend("auto", avx_cpus)
    usable = frozenset(os.sched_getaffinity(0))
    cores = sorted({core_of(cpu) & usable for cpu in usable}, key=min)
    scalar_cores = [core for core in cores if core.isdisjoint(backend.avx_cpus)]
    client = frozenset[int]().union(*scalar_cores[: min(len(cores) // 4, len(scalar_cores) - 1)])
    return Machine(backend, usable - client, client or usable)


@contextmanager
def started(variant: Variant, machine: Machine, folder: Path) -> Iterator[Server]:
    site = make_site(
        folder,
        workers=len(machine.server_cpus),
        page_size=PAGE_BYTES,
        main=f"load_module {BROTLI_MODULE};" if variant.brotli else "",
        http="brotli on;" if variant.brotli else "",
    )
    _, mask = WIDTHS[variant.width]
    command = ["taskset", "-c", format_cpus(machine.server_cpus), "env"]
    command += [f"OPENSSL_ia32cap={mask}"] if mask else ["-u", "OPENSSL_ia32cap"]
    if variant.specialized:
        command += [
            str(BIN / "avxsched"),
            "run",
            "--no-adaptive",
            "--backend",
            machine.backend.backend,
        ]
        command += ["--avx-cpus", format_cpus(machine.backend.avx_cpus)]
        command += ["--wrap", ",".join(PAPER_CALLS), "--"]
    with serving(site, command + site.command()) as process:
        yield Server(site, process.pid)


def load(server: Server, machine: Machine, seconds: int) -> float:
    threads, connections = math.ceil(len(machine.client_cpus) / 2), 8 * len(machine.server_cpus)
    return server.site.load(seconds, f"-t{threads}", f"-c{connections}", "-HAccept-Encoding: br")


def take_reading(server: Server, machine: Machine, seconds: int) -> None:
    processes = ",".join(map(str, process_tree(server.pid)))
    count = [str(find_perf()), "stat", "-x;", "-e", "cycles,task-clock", "-p", processes]
    with subprocess.Popen(
        [*count, "--", "sleep", str(seconds)], stderr=subprocess.PIPE, text=True
    ) as perf:
        server.rates.append(load(server, machine, seconds))
        if ghz := frequency(perf.communicate()[1]):
            server.ghz.append(ghz)


def frequency(perf_output: str) -> float | None:
    """GHz, from `perf stat -x;`. User-only cycles, as in `cycles:u`, would understate it."""
    rows = (line.replace(",", ".").split(";") for line in perf_output.splitlines())
    counts = {row[2]: row for row in rows if len(row) > 2 and row[0][:1].isdigit()}
    if not {"cycles", "task-clock"} <= counts.keys():
        return None
    time, unit = counts["task-clock"][:2]
    nanoseconds = float(time) * (1e6 if unit == "msec" else 1)
    return float(counts["cycles"][0]) / nanoseconds if nanoseconds else None


def wide_on_scalar_cores(server: Server, machine: Machine, seconds: int) -> str:
    avxprof, profile = str(BIN / "avxprof"), str(server.site.folder / "avxprof.profile")
    record = [avxprof, "record", "-o", profile, "--source", "timer", "-p", str(server.pid)]
    with subprocess.Popen(
        [*record, "--duration", str(seconds)], stderr=subprocess.PIPE, text=True
    ) as recorder:
        while recorder.poll() is None:
            load(server, machine, 1)
        complaint = recorder.communicate()[1]
    if recorder.returncode:
        raise AvxkitError(complaint)
    report = subprocess.run(
        [avxprof, "report", "-i", profile, "--format", "json"],
        capture_output=True,
        check=True,
    )
    wide = {
        row["cpu"]: round(row["samples"] * (row["share"]["zmm"] + row["share"]["ymm"]))
        for row in json.loads(report.stdout)["events"]["time"]["cpus"]
    }
    total = sum(wide.values())
    misplaced = sum(count for cpu, count in wide.items() if cpu not in machine.backend.avx_cpus)
    return f"{misplaced / total:.0%} of {total}" if total else "no wide samples"


def losses(readings: Sequence[float], reference: Sequence[float]) -> list[float]:
    """In percent, round by round."""
    return [100 * (1 - value / base) for value, base in zip(readings, reference, strict=False)]


def reference_for(variant: Variant, servers: Mapping[Variant, Server]) -> Server:
    return servers[Variant(variant.brotli, False, "SSE")]


def table_row(variant: Variant, servers: Mapping[Variant, Server]) -> list[str]:
    server, reference = servers[variant], reference_for(variant, servers)

    def loss(readings: list[float], base: list[float]) -> str:
        values = losses(readings, base)
        if server is reference or not values:
            return "-"
        return f"{Spread(values).median:.1f}% ({min(values):.1f} to {max(values):.1f})"

    def in_paper(figures: Mapping[tuple[str, bool], float]) -> str:
        figure = figures.get((variant.width, variant.specialized))
        return f"{figure}%" if figure and variant.brotli else "-"

    return [
        variant.width,
        "yes" if variant.specialized else "no",
        f"{Spread(server.rates):.0f}",
        loss(server.rates, reference.rates),
        in_paper(PAPER_THROUGHPUT_LOSS),
        f"{Spread(server.ghz):.2f}" if server.ghz else "no counter",
        loss(server.ghz, reference.ghz),
        in_paper(PAPER_FREQUENCY_LOSS),
        server.wide_on_scalar_cores,
    ]


def print_tables(servers: Mapping[Variant, Server], setup: str) -> None:
    print(f"{setup}\nMedians, with the range of the rounds. Losses are against plain SSE.\n")
    header = ["OpenSSL", "specialized", "requests/s", "loss", "paper", "GHz", "drop", "paper"]
    for brotli, caption in ((True, "With brotli:"), (False, "Without brotli:")):
        print(caption, end="\n\n")
        rows = [table_row(variant, servers) for variant in servers if variant.brotli == brotli]
        print_table([*header, "wide samples on scalar cores"], rows)


def write_plot(
    path: Path,
    title: str,
    setup: str,
    readings: Mapping[Variant, list[float]],
    paper: Mapping[tuple[str, bool], float] | None,
) -> None:
    """The paper's figures are for the servers with brotli; with none, draw the others."""
    brotli = paper is not None
    widths = list(dict.fromkeys(variant.width for variant in readings))
    reference = readings[Variant(brotli, False, "SSE")]
    series = []
    for specialized, name in ((False, "unmodified"), (True, "specialized")):
        measured = [losses(readings[Variant(brotli, specialized, w)], reference) for w in widths]
        series.append(Series(name, measured))
        if paper:
            figures = [[paper[w, specialized]] if (w, specialized) in paper else [] for w in widths]
            series.append(Series(f"paper, {name}", figures, dashed=True))
    svg = plot_svg(
        title=title,
        subtitle=setup,
        x_label="OpenSSL held to",
        y_label="loss against unmodified SSE (%)",
        ticks=widths,
        series=series,
    )
    path.write_text(svg, encoding="utf-8")
    tell(f"Wrote {path}")


def write_plots(folder: Path, servers: Mapping[Variant, Server], setup: str) -> None:
    rates = {variant: server.rates for variant, server in servers.items()}
    ghz = {variant: server.ghz for variant, server in servers.items()}
    plots = [
        ("brotli", "Throughput lost, with brotli", rates, PAPER_THROUGHPUT_LOSS),
        ("plain", "Throughput lost, without brotli", rates, None),
        ("frequency", "Frequency lost, with brotli", ghz, PAPER_FREQUENCY_LOSS),
    ]
    for name, title, readings, paper in plots:
        if all(readings.values()):
            write_plot(folder / f"nginx-{name}.svg", title, setup, readings, paper)


@click.command(help=__doc__, context_settings=CONTEXT_SETTINGS)
@click.option("--avx-cpus", type=CpuList(), help="For affinity; the scheduler has its own.")
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
@click.option("--seconds", type=click.IntRange(1), default=2, help="Of each run.  [default: 2]")
@click.option("--plots", type=click.Path(path_type=Path), default="build/plots", show_default=True)
def command(avx_cpus: frozenset[int] | None, rounds: int, seconds: int, plots: Path) -> None:
    if not BROTLI_MODULE.exists():
        raise AvxkitError(f"{BROTLI_MODULE} is missing; run `make benchmark-tools`")
    plots.mkdir(parents=True, exist_ok=True)
    machine = divide_machine(avx_cpus)
    flags = Path("/proc/cpuinfo").read_text().split()
    widths = [width for width, (flag, _) in WIDTHS.items() if flag in flags]
    variants = [Variant(*v) for v in itertools.product((True, False), (False, True), widths)]
    # wrk inherits both.
    os.sched_setaffinity(0, machine.client_cpus)
    os.environ["OPENSSL_ia32cap"] = str(WIDTHS["SSE"][1])  # noqa: SIM112

    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        servers = {
            variant: stack.enter_context(started(variant, machine, Path(scratch, str(index))))
            for index, variant in enumerate(variants)
        }
        tell("Sampling where wide code runs")
        for server in servers.values():
            server.wide_on_scalar_cores = wide_on_scalar_cores(server, machine, seconds)
        for index in range(rounds):
            tell(f"Round {index + 1} of {rounds}")
            for server in servers.values():
                take_reading(server, machine, seconds)

    setup = (
        f"{machine.backend.backend} backend, AVX CPUs {format_cpus(machine.backend.avx_cpus)}; "
        f"nginx on CPUs {format_cpus(machine.server_cpus)}, "
        f"wrk on {format_cpus(machine.client_cpus)}; {rounds} rounds of {seconds} s."
    )
    print_tables(servers, setup)
    write_plots(plots, servers, setup)


if __name__ == "__main__":
    run(command)
