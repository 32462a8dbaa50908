import json
from xml.etree import ElementTree

import pytest

from avxsched.bench import experiment, reports
from avxsched.runtime.settings import Settings
from benchmarks.nginx_specialization import frequency
from tests.avxsched.programs import AVX_CPU
from tests.commands import needs_two_cpus, run

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def papers_machine(monkeypatch):
    """Results on 24 modelled CPUs, where a step takes 1 ns and a pair 450 ns."""

    def time_loop(settings, _, threads, steps, milliseconds, variant):
        is_marked = variant == "marked" and settings.backend != "none"
        return min(threads, 24) * 1e9 / (steps + 450 * is_marked)

    monkeypatch.setattr(experiment, "time_loop", time_loop)
    monkeypatch.setattr(experiment, "pair_ns", lambda settings: 450)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(24)))
    backends = [Settings("none"), Settings("scx", frozenset({22, 23}))]
    return experiment.measure(backends, threads=None, seconds=1, adaptive=False)


def test_a_known_cost_is_recovered_at_every_rate(papers_machine):
    free, scheduled = papers_machine.backends
    assert papers_machine.threads == 26
    assert [(point.overhead, point.pair_ns) for point in free.points] == [(0, None)] * 6
    for point in scheduled.points:
        assert point.pair_ns == pytest.approx(450)
        assert point.overhead == pytest.approx(point.paper_overhead, 1e-3)


def test_the_table_sets_the_paper_beside_the_results(papers_machine):
    rows = [" ".join(line.split()) for line in reports.as_table(papers_machine).splitlines()]
    assert "scx backend (AVX CPUs 22-23): a lone thread's pair takes 450 ns" in rows
    assert "100,000 97,800 2.2% 2.2% to 2.2% 450 ns 2.2%" in rows


@needs_two_cpus
def test_a_real_run_gives_json_and_a_plot(tmp_path):
    plot = tmp_path / "overhead.svg"
    options = ("--duration", 1, "--avx-cpus", AVX_CPU, "--format", "json", "--plot", plot)
    backends = json.loads(run("avxsched", "bench", *options).stdout)["backends"]
    assert [backend["name"] for backend in backends][:2] == ["none", "affinity"]
    keys = "offered_rate achieved_rate overhead overheads pair_ns paper_overhead"
    assert list(backends[0]) == ["name", "avx_cpus", "lone_pair_ns", "points"]
    assert list(backends[0]["points"][0]) == keys.split()
    assert all(len(backend["points"]) == len(experiment.RATES) for backend in backends)
    assert len(ElementTree.parse(plot).findall(f"{SVG}polyline")) == len(backends) + 1


def test_a_plot_that_cannot_be_written_fails_before_measuring(tmp_path):
    result = run("avxsched", "bench", "--plot", tmp_path / "missing/plot.svg", status=2)
    assert "missing/plot.svg" in result.stderr and "Measuring" not in result.stderr


@pytest.mark.parametrize(
    ("cycles", "ghz"),
    [("4800000000;;cycles", 2.4), ("<not supported>;;cycles", None), ("96000;;cycles:u", None)],
)
def test_frequency_is_read_only_from_a_whole_count(cycles, ghz):
    assert frequency(f"{cycles};2000;100.00;;\n2000.00;msec;task-clock;2000;100.00;;\n") == ghz
