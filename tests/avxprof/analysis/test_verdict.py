import math
import random
from dataclasses import replace
from itertools import product

import pytest
from pytest import approx

from avxkit.host.frequencies import Frequencies
from avxkit.host.machine import Host
from avxkit.host.slowdown import Slowdown, keep_slowdown
from avxprof.analysis.report import report_on
from avxprof.analysis.verdict import verdict_on
from avxprof.importing.load import with_kept_clocks
from avxprof.profile.model import JIT, Block, ClockTrace, Exposure
from avxprof.recording.clock_trace import clock_trace, is_worth_following
from avxprof.reports.json import as_json
from tests.avxprof.constructed import (
    CHACHA,
    HOST,
    KERNEL,
    MAIN,
    PARSE,
    POLY,
    SERVER,
    function,
    profile,
    sample,
    with_bursts,
)

ZEN = Host("zen", "AMD EPYC", "AuthenticAMD-25-11-1")
UNLISTED = Host("new", "Some Xeon", "GenuineIntel-6-FF-0")
JITTED = function("[jit]", JIT, "unscanned")


def bursting(exposed=0.98, host=HOST, *others, **fields):
    process = replace(SERVER, host=host)
    entries = sample(MAIN, CHACHA, event="bursts", weight=2500, process=process)
    scalar = sample(MAIN, PARSE, count=1000, process=process)
    return with_bursts(profile(scalar, entries, *others), exposed, **fields)


def with_clock(constructed, period_us, lowered, recovery_us=680):
    """A reading every 2 ms or so, with 1% of jitter, and an interrupt in one of 20."""
    chance = random.Random(1)
    since = [chance.randrange(period_us * 1000) for _ in range(1500)]
    ghz = [
        (lowered if ns < recovery_us * 1000 else 2.8)
        * chance.gauss(1, 0.01)
        * (0.5 if chance.random() < 0.05 else 1)
        for ns in since
    ]
    times = [2_000_000 * n for n in range(1500)]
    return replace(constructed, clock=ClockTrace("probe", [0] * 1500, times, ghz, since))


def test_the_loss_joins_exposure_to_the_published_drop_of_each_license():
    verdict = verdict_on(bursting(0.9, at_license_2=0.2))
    assert (verdict.answer, verdict.advisable) == ("costs", True)
    assert verdict.loss == approx(0.7 * 0.4 / 2.8 + 0.2 * 0.9 / 2.8)
    for part in ("about 16.4%, by estimate", "90.0%", "680 us", "2.4 or 1.9 GHz", "published"):
        assert part in verdict.text


def measured(constructed, *ghz, **fields):
    return replace(
        constructed, slowdowns={HOST.name: Slowdown("measured", Frequencies(*ghz), **fields)}
    )


def test_a_kept_measurement_gives_the_drop_and_the_recovery_time_once_it_is_passed_in():
    keep_slowdown(HOST, Slowdown("measured", Frequencies(2.4, 1.8, 1.8), 340e-6))
    assert verdict_on(bursting(0.8)).slowdown.origin == "published"
    kept = with_kept_clocks(measured(bursting(0.8), 3, 3, 3))
    assert verdict_on(kept).loss == approx(0.4 * 0.25)
    assert verdict_on(kept, Frequencies(2, 1, 1)).loss == approx(0.4 * 0.5)


def test_the_range_of_an_estimate_is_that_of_the_exposed_share():
    ranged = bursting(0.5, lows=[Exposure(680, 0.42, 0)], highs=[Exposure(680, 0.56, 0)])
    verdict = as_json(report_on(ranged))["verdict"]
    assert [verdict[f"loss{end}"] for end in ("", "_low", "_high")] == approx([0.5 / 7, 0.06, 0.08])
    assert verdict["loss_origin"] == "estimate"


@pytest.mark.parametrize(
    ("figure", "high", "answer"),
    [(0.001, 0.05, "nothing"), (0.001, 0.5, "unknown"), (0.1, 0.2, "unknown")],
)
def test_a_range_from_zero_is_never_a_cost_and_is_nothing_only_if_narrow(figure, high, answer):
    ranged = bursting(figure, lows=[Exposure(680, 0, 0)], highs=[Exposure(680, high, 0)])
    assert verdict_on(ranged).answer == answer


@pytest.mark.parametrize("host", [ZEN, HOST])
def test_with_no_drop_the_loss_is_zero_and_nothing_is_advised(host):
    report = report_on(measured(bursting(host=host), 2, 2, 2, noise=0.02))
    assert (report.verdict.answer, report.verdict.loss, report.remedies) == ("nothing", 0, [])
    assert "A Skylake-SP would lose about 14%" in report.conclusion
    assert "suspect" not in report.conclusion


def test_an_unknown_cpu_gets_the_command_that_would_tell_and_no_remedy():
    report = report_on(bursting(host=UNLISTED))
    assert (report.verdict.answer, report.verdict.loss, report.remedies) == ("unknown", None, [])
    assert "`avxprof clock`" in report.verdict.text


def test_of_several_hosts_only_those_that_ran_the_code_count():
    assert verdict_on(bursting(0.9, ZEN, sample(PARSE))).answer == "nothing"
    assert verdict_on(bursting(0.9, ZEN, sample(CHACHA))).answer == "costs"


@pytest.mark.parametrize("watched", [False, True])
def test_a_few_stray_samples_make_no_suspect(watched):
    stray = profile(sample(MAIN, PARSE, count=3000), sample(MAIN, CHACHA, count=5))
    report = report_on(with_bursts(stray, 0.002) if watched else stray)
    assert report.verdict.answer == ("nothing" if watched else "unknown")
    assert "suspect" not in report.conclusion and not report.remedies


@pytest.mark.parametrize(
    ("constructed", "why"),
    [
        (bursting(0.001, unwatched=7), "too short to rule one out"),
        (bursting(0.001, HOST, sample(JITTED, count=500)), "only 66.7%"),
        (replace(bursting(0.001), cpu_seconds=2.0), "only 50.0%"),
    ],
)
def test_nothing_is_never_concluded_from_a_part(constructed, why):
    verdict = verdict_on(constructed)
    assert (verdict.answer, verdict.loss) == ("unknown", None) and why in verdict.text


def test_an_idle_workload_gives_no_answer():
    idle = replace(with_bursts(profile(sample(MAIN, PARSE, count=13)), 0.0), seconds=30.0)
    verdict = verdict_on(idle)
    assert verdict.answer == "unknown" and "nearly idle" in verdict.text


@pytest.mark.parametrize(("exposed", "answer"), [(0.9, "costs"), (0.001, "unknown")])
def test_a_lower_bound_is_called_one(exposed, answer):
    whole = bursting(exposed)
    verdict = verdict_on(replace(whole, bursts=replace(whole.bursts, undercount="of a cause")))
    assert verdict.answer == answer and "because of a cause" in verdict.text


def test_a_servers_time_in_the_kernel_is_named_but_leaves_an_answer():
    report = report_on(bursting(0.001, HOST, sample(KERNEL, count=1000)))
    assert report.verdict.answer == "nothing"
    assert "50.0% of the CPU time went to unscanned code" in report.conclusion


def test_counted_licenses_give_the_loss_in_time():
    """28 cycles at 2.8 GHz and 24 at 2.4 take the same time."""
    levels = {"lvl0": 28, "lvl1": 24, "lvl2": 0}
    counted = profile(*(sample(PARSE, event=level, count=n) for level, n in levels.items()))
    verdict = verdict_on(counted)
    assert (verdict.loss, verdict.loss_origin) == (approx(0.5 * 0.4 / 2.8), "counters")
    assert verdict.loss_low < verdict.loss < verdict.loss_high


@pytest.mark.parametrize(("period_us", "recovery_us"), [(2720, 680), (9000, 1900), (1800, 680)])
def test_the_live_clock_finds_a_known_step(period_us, recovery_us):
    report = report_on(with_clock(bursting(0.25, UNLISTED), period_us, 2.4, recovery_us))
    clock = as_json(report)["clock"]
    assert (clock["ghz_after_wide"], clock["ghz_otherwise"]) == approx((2.4, 2.8), rel=0.005)
    assert report.verdict.loss == approx(0.25 * 0.4 / 2.8, rel=0.05)


def test_a_step_inside_the_noise_is_no_measurable_drop():
    report = report_on(with_clock(bursting(0.25), 2720, 2.79))
    assert "otherwise: no measurable drop" in report.conclusion
    assert report.verdict.answer == "unknown"


def test_bursts_that_never_pause_leave_the_live_clock_nothing_to_compare():
    report = report_on(with_clock(bursting(), 400, 2.4))
    assert as_json(report)["clock"]["ghz_otherwise"] is None
    assert report.verdict.answer == "costs" and "no measurable drop" not in report.conclusion


def with_baselines(constructed, slowed, full=2.8, seed=0, seconds=8):
    """Two CPUs whose turbo differs and drifts. The share `slowed` of the readings is 1/7 lower."""
    chance, rows = random.Random(seed), []
    for cpu, time in product((0, 1), range(0, seconds * 10**9, 7_000_000)):
        is_baseline = chance.random() < 0.02
        ghz = full * (1 - cpu / 50) * (1 + math.sin(time / 1e9) / 50) * chance.gauss(1, 0.01)
        ghz *= 6 / 7 if not is_baseline and chance.random() < slowed else 1
        ghz *= 0.4 if chance.random() < 0.03 else 1
        rows.append((cpu, time, ghz, -1, is_baseline))
    return replace(constructed, clock=ClockTrace("probe", *zip(*rows, strict=True)))


@pytest.mark.parametrize(
    ("slowed", "answer"), [(0, "nothing"), (0.03, "nothing"), (0.25, "costs"), (1, "costs")]
)
@pytest.mark.parametrize("host", [HOST, UNLISTED, ZEN])
def test_the_clock_overrules_the_estimate_however_dense_the_bursts(host, slowed, answer):
    for seed in range(5):
        verdict = verdict_on(with_baselines(bursting(0.6, host), slowed, seed=seed))
        assert (verdict.answer, verdict.loss_origin) == (answer, "clock")
        assert verdict.loss_low <= slowed / 7 <= verdict.loss_high < verdict.loss_low + 0.025
        assert verdict.advisable == (answer == "costs")


def test_the_clock_also_answers_for_code_that_could_not_be_watched():
    blind = with_baselines(bursting(0, undercount="of a cause"), 1)
    assert verdict_on(blind).loss == approx(1 / 7, abs=0.005)
    assert verdict_on(blind, Frequencies(2, 1, 1)).answer == "unknown"


def test_a_baseline_that_is_itself_held_down_proves_nothing():
    verdict = verdict_on(with_baselines(measured(bursting(), 2.8, 2.4, 1.9), 0, full=2.4))
    assert (verdict.answer, verdict.loss) == ("unknown", None)


def test_too_few_baselines_leave_the_estimate():
    short = with_baselines(bursting(), 1)
    baselines = [index < 3 for index in range(len(short.clock.ghz))]
    verdict = verdict_on(replace(short, clock=short.clock._replace(baselines=baselines)))
    assert verdict.loss_origin == "estimate"


@pytest.mark.parametrize(
    ("host", "ghz", "follows"),
    [
        (HOST, None, True),
        (UNLISTED, None, True),
        (UNLISTED, (3, 3, 3), False),
        (ZEN, None, False),
        (ZEN, (3, 2, 2), True),
    ],
)
def test_where_record_follows_the_clock_by_default(host, ghz, follows):
    assert is_worth_following(host, ghz and Slowdown("measured", Frequencies(*ghz))) == follows


def test_a_reading_counts_only_between_close_samples_on_its_cpu():
    ms = 1_000_000
    sampled = profile(
        sample(CHACHA, time=10 * ms, block=Block(1, 4, 4)),
        *(sample(PARSE, time=time * ms) for time in (11, 14, 20)),
        sample(PARSE, time=25 * ms, weight=5 * ms),
    )
    # Before any sample, just after wide code, after a hold, while idle, and on the slow timer.
    readings = [
        (time, 2.8, time == 13 * ms) for time in (ms, 10_300_000, 13 * ms, 17 * ms, 22 * ms)
    ]
    trace = clock_trace(sampled, {0: readings, 1: readings}, hold_ns=2 * ms)
    assert list(zip(trace.cpus, trace.times, trace.since_wide, trace.baselines, strict=True)) == [
        (0, 10_300_000, 300_000, False),
        (0, 13 * ms, 10 * ms, True),
        (0, 22 * ms, -1, False),
    ]


def test_calls_beyond_one_in_each_recovery_time_add_no_blame():
    """One is entered 20 times as often, but both keep the core slow, and the other takes time."""
    entries = [
        sample(MAIN, f, event="bursts", weight=n) for f, n in ((POLY, 40_000), (CHACHA, 2000))
    ]
    times = sample(MAIN, PARSE, count=1000), sample(MAIN, CHACHA, count=3, block=Block(1, 4, 4))
    whole = with_bursts(profile(*times, *entries), 0.9)
    rows = [replace(row, per_cpu_second=row.count) for row in whole.bursts.functions]
    report = report_on(replace(whole, bursts=replace(whole.bursts, functions=rows)))
    assert "The main suspect is sub_1000" in report.conclusion


def test_a_recording_without_bursts_says_why():
    verdict = verdict_on(replace(profile(sample(CHACHA)), bursts_obstacle="of a cause"))
    assert verdict.answer == "unknown" and "because of a cause" in verdict.text
