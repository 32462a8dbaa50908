"""The exposed share, its range and the rates, from constructed and from simulated trials."""

import pytest
from pytest import approx

from avxprof.analysis.burst_rates import burst_rates
from avxprof.analysis.exposure import exposure_of
from avxprof.analysis.report import report_on
from avxprof.profile.model import Block
from avxprof.reports.json import as_json
from avxprof.reports.prometheus import as_prometheus
from tests.avxprof.analysis.simulated_trials import (
    US,
    Thread,
    seeded,
    trial,
    wide_function,
    with_trials,
)
from tests.avxprof.constructed import MEMMOVE, sample


def exposed(profile, recovery_us=680):
    """The figure, and its low and high bounds."""
    return [each.after_any for each in exposure_of(profile, profile.bursts, recovery_us)]


def one_place(times_us, **fields):
    return [trial([0], [None if us is None else us * US], **fields) for us in times_us]


def test_the_share_of_trials_hit_in_time_less_the_wide_share_is_exposed():
    rows = one_place([0] * 100 + [300] * 200 + [700] * 100 + [None] * 600)
    profile = with_trials(rows, wide=100, scalar=900)
    margin = 2 * (0.3 * 0.7 / 1000 + 0.1 * 0.9 / 1000) ** 0.5 + 0.005
    assert exposed(profile) == approx([0.2, 0.2 - margin, 0.2 + margin], abs=0.0002)
    assert [exposed(profile, us)[0] for us in (100, 800)] == approx([0, 0.3])


def test_a_recovery_time_longer_than_any_trial_only_raises_the_high_bound():
    figure, _, high = exposed(with_trials(one_place([300] * 200 + [None] * 800)), 2400)
    assert figure == approx(0.2) and 0.6 < high < 0.65


def test_wide_and_exposed_time_never_exceed_the_whole():
    light = sample(MEMMOVE, count=300, block=Block(0, 4, 4))
    assert exposed(with_trials(one_place([5] * 500), light, wide=200, scalar=500))[0] == approx(0.5)


def test_timer_samples_count_by_their_period():
    slow = sample(MEMMOVE, count=100, weight=5000 * US, block=Block(1, 4, 4))
    assert exposed(with_trials(one_place([5] * 500), slow, scalar=1500))[0] == approx(0.75)


def test_trials_count_by_the_cpu_time_that_they_stand_for():
    rows = one_place([300] * 100, weight=3000 * US) + one_place([None] * 100, weight=9000 * US)
    assert exposed(with_trials(rows))[0] == approx(0.25)


@pytest.mark.parametrize(("burst_at_us", "truth"), [(0, 1), (100, 0.75), (400, 0)])
def test_a_core_recovers_while_its_thread_sleeps(burst_at_us, truth):
    """The thread runs for 400 us between long sleeps."""
    cut_short = one_place([None] * 500, length=200 * US, fell_asleep=True)
    woken = one_place(
        [burst_at_us] * 500, weight=0, length=400 * US, began_asleep=True, fell_asleep=True
    )
    assert exposed(with_trials(cut_short + woken))[0] == approx(truth, abs=0.005)
    assert exposed(with_trials(cut_short))[1:] == [0, 1]


def test_time_that_no_trial_stands_for_widens_the_range():
    figure, low, high = exposed(with_trials(one_place([300, None] * 5000), missed=0.2))
    assert (figure, low, high) == approx((0.5, 0.385, 0.615), abs=0.001)


def test_a_hit_on_other_code_at_the_same_address_leaves_the_trial_open():
    rows = one_place([300] * 5000) + one_place([300] * 5000, licenses=[0])
    assert exposed(with_trials(rows))[1:] == approx([0.485, 1], abs=0.001)


@pytest.mark.parametrize(("was_swept", "truth"), [(False, 1), (True, 0.5)])
def test_a_place_that_is_found_late_ran_before_unless_sweeps_show_it_idle(was_swept, truth):
    early = [trial([], [], time=time) for time in range(500)]
    sweep = trial([0], [None], time=499, weight=0, planned=4000 * US, is_sweep=True)
    late = [trial([0], [300 * US], time=time) for time in range(500, 1000)]
    assert exposed(with_trials(early + [sweep] * was_swept + late))[0] == approx(truth, abs=0.002)


def test_code_that_could_not_be_watched_is_never_a_zero():
    report = report_on(with_trials(one_place([None] * 800), undercount="of a cause"))
    bursts, verdict = (as_json(report)[key] for key in ("bursts", "verdict"))
    assert (bursts["exposed"], bursts["exposed_high"]) == (None, 1)
    assert (verdict["answer"], verdict["loss"]) == ("unknown", None)
    gauges = as_prometheus(report)
    assert 'exposed_bound_ratio{bound="high"} 1\n' in gauges
    assert "exposed_time_ratio" not in gauges and "burst_rate" not in gauges


@pytest.mark.parametrize(
    ("places", "together", "wide_us", "scalar_us", "error", "width"),
    [
        (1, 1, 1, 2720, 0.05, 0.12),
        (1, 1, 1800, 10000, 0.05, 0.12),
        (4, 1, 300, 700, 0.05, 0.12),
        (16, 1, 1, 1500, 0.1, 0.2),
        (16, 1, 1, 400, 0.15, 0.35),
        (16, 2, 1, 1500, 0.1, 0.3),
        (16, 16, 1, 1500, 0.05, 0.12),
    ],
)
def test_the_range_holds_the_truth(places, together, wide_us, scalar_us, error, width):
    thread = Thread.of(places, wide_us, scalar_us, seeded(1)[0], together)
    truth, rate = thread.exposed(), 100 if places <= 4 else 300
    samples = 200 if wide_us > 1 else 10
    runs = [exposed(thread.recorded(chance, rate, samples)) for chance in seeded(10)]
    assert sum(low <= truth <= high for _, low, high in runs) >= 9
    assert max(abs(figure - truth) for figure, _, _ in runs) < error
    assert max(high - low for _, low, high in runs) < width


@pytest.mark.parametrize(
    ("places", "wide_us", "scalar_us", "is_sure"),
    [
        (1, 1, 2720, True),
        (1, 1, 130, True),
        (8, 1, 400, True),
        (1, 1, 10, False),
        (1, 60, 3000, False),
        (1, 1, 100_000, False),
    ],
)
def test_a_rate_is_within_a_factor_or_else_a_lower_bound(places, wide_us, scalar_us, is_sure):
    (chance,) = seeded(1)
    recorded = Thread.of(places, wide_us, scalar_us, chance).recorded(chance, 200)
    rate, truth = burst_rates(recorded.bursts.trials)[wide_function(0)], 1e6 / (wide_us + scalar_us)
    assert (rate.at_least is None) == is_sure
    assert 1 / 1.5 < rate.figure * places / truth < 1.5 if is_sure else rate.at_least <= truth


@pytest.mark.parametrize(("ran_since", "is_sure"), [(0, False), (4 * 10**9, True)])
def test_the_rate_of_a_place_that_ran_before_it_was_found_is_a_lower_bound(ran_since, is_sure):
    (chance,) = seeded(1)
    trials = Thread.of(1, 1, 1500, chance).recorded(chance, 200).bursts.trials
    rows = [
        row if row.time > 4e9 else trial([], [], time=row.time, weight=row.weight)
        for row in trials.rows
    ]
    places = [trials.places[0]._replace(since=ran_since)]
    rate = burst_rates(trials._replace(rows=rows, places=places))[wide_function(0)]
    assert (rate.at_least is None) == is_sure


def test_a_rate_from_few_trials_that_are_all_hit():
    (chance,) = seeded(1)
    trials = Thread.of(1, 1, 250, chance).recorded(chance, 200).bursts.trials
    rows = [row for row in trials.rows if not row.is_sweep][:90]
    rate = burst_rates(trials._replace(rows=rows))[wide_function(0)]
    assert 1 / 1.5 < rate.figure / (1e6 / 251) < 1.5
