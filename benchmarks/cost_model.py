"""What annotate's cost model predicts for the affinity backend, beside what is measured.

The loads are the loop of `avxsched bench`, and nginx with its calls to SSL_write marked. Every move
is made, and the prediction leaves out any frequency won back, so nginx's row is fair only where its
code lowers none. It takes about a minute, needs root for --count, and needs a quiet machine.
"""

import os
import sys
import tempfile
from pathlib import Path

import avxprof
from annotate.cost import Workload, pair_cost, workload_of
from annotate.plan import Plan, Selection
from avxsched.backends import choose_backend
from avxsched.bench.experiment import measure
from avxsched.runtime.settings import Settings
from benchmarks.measure import interleaved, print_table
from fixtures import nginx

AVXPROF = Path(sys.executable).with_name("avxprof")
BACKEND = choose_backend("affinity", None)
LOOP_MARKED_SHARE = 0.05


def row(name: str, workload: Workload, pair: float, rate: float, measured: float) -> list[str]:
    left = workload.throughput("affinity", pair, rate, len(BACKEND.avx_cpus))
    return [name, f"{rate:,.0f}", f"{left - 1:+.0%}", f"{measured - 1:+.0%}"]


def loop_rows(pair: float) -> list[list[str]]:
    results = measure([BACKEND], threads=None, seconds=20, adaptive=False)
    cpus = results.cpus
    workload = Workload(cpus, results.threads, cpus, cpus * LOOP_MARKED_SHARE, slowdown=0)
    return [
        row("avxsched bench", workload, pair, point.offered_rate / 2 * cpus, 1 - point.overhead)
        for point in results.backends[0].points
    ]


def nginx_row(folder: Path, pair: float) -> list[str]:
    site, profile = nginx.make_site(folder / "site"), folder / "profile"
    record = [AVXPROF, "record", "--count", "SSL_write", "-o", profile, "--", *site.command()]
    with nginx.serving(site, record):
        site.load(6)
    selection = Selection(("SSL_write",), profile=avxprof.load(profile))
    sites = Plan(nginx.SYSTEM_NGINX, selection).sites
    assert sites is not None
    writes = [site for site in sites.chosen if site.callee == "SSL_write"]
    workload = workload_of(sites, writes)
    assert workload is not None
    marked = Settings("affinity", BACKEND.avx_cpus, wrap=("SSL_write",)).environment(os.environ)

    def requests(environment: dict[str, str]) -> float:
        with nginx.serving(site, site.command(), environment):
            return site.load(3)

    rates = interleaved({"plain": lambda: requests({}), "marked": lambda: requests(marked)}, 3)
    left = rates["marked"].median / rates["plain"].median
    return row("nginx", workload, pair, sum(site.rate for site in writes), left)


def main() -> None:
    pair, source = pair_cost("affinity")
    print(f"A lone thread's pair of marks takes {pair * 1e6:.0f} us ({source}).\n")
    with tempfile.TemporaryDirectory() as folder:
        rows = [*loop_rows(pair), nginx_row(Path(folder), pair)]
    print_table(["Load", "Pairs a second", "Predicted", "Measured"], rows)


if __name__ == "__main__":
    main()
