"""The results of `bench` as a table and as a plot."""

from avxkit.console.tables import lay_out
from avxkit.console.units import describe_duration
from avxkit.host.frequencies import PAPER_PAIR_NS
from avxsched.bench.experiment import RATES, Curve, Point, Results
from avxsched.bench.plot import Series, plot_svg
from avxsched.runtime.settings import Settings

_HEADER = ("changes/s", "achieved", "overhead", "range", "a pair", "paper")
_NOTES = f"""\
changes/s  type changes a second on each CPU, were marks free; two make a pair
overhead   throughput lost against the same loop with no marks; the median of the runs
a pair     CPU time lost to each pair, idle time included; - where that is within the noise
paper      the overhead that {PAPER_PAIR_NS} ns a pair gives. Gottschlag and Bellosa measured \
400-500 ns,
           and under 3% at 100,000 changes a second. Their nginx made 55,000."""
_AFFINITY_NOTE = (
    "On affinity a thread that must move waits for a busy CPU, which costs even at a low rate."
)


def as_table(results: Results) -> str:
    sections = [_setup(results), *map(_section, results.backends), _NOTES]
    if any(curve.name == "affinity" for curve in results.backends):
        sections.append(_AFFINITY_NOTE)
    return "\n\n".join(sections)


def as_svg(results: Results) -> str:
    measured = [
        Series(curve.name, [[100 * o for o in point.overheads] for point in curve.points])
        for curve in results.backends
    ]
    paper = [[100 * point.paper_overhead] for point in results.backends[0].points]
    return plot_svg(
        title="Overhead against the rate of type changes",
        subtitle=f"{_setup(results)} Medians, with the range of the runs.",
        x_label="type changes a second on each CPU",
        y_label="throughput lost (%)",
        ticks=[f"{rate:,}" for rate in RATES],
        series=[*measured, Series(f"paper, at {PAPER_PAIR_NS} ns a pair", paper, dashed=True)],
    )


def _setup(results: Results) -> str:
    policy = ", adaptive" if results.adaptive else ""
    return (
        f"A scalar loop with 5% marked. Threads: {results.threads}, CPUs: {results.cpus}{policy}."
    )


def _section(curve: Curve) -> str:
    name = Settings(curve.name, frozenset(curve.avx_cpus))
    cost = describe_duration(curve.lone_pair_ns)
    table = lay_out([_HEADER, *map(_row, curve.points)], ">" * len(_HEADER))
    return "\n".join([f"{name}: a lone thread's pair takes {cost}", *table])


def _row(point: Point) -> tuple[str, ...]:
    return (
        f"{point.offered_rate:,}",
        f"{point.achieved_rate:,.0f}",
        f"{point.overhead:.1%}",
        f"{min(point.overheads):.1%} to {max(point.overheads):.1%}",
        "-" if point.pair_ns is None else describe_duration(point.pair_ns),
        f"{point.paper_overhead:.1%}",
    )
