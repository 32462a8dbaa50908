import json
import os
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from pytest import approx

from avxkit.console.errors import AvxkitError
from avxkit.host.frequencies import parse_ghz
from avxkit.host.machine import local_host
from avxkit.host.slowdown import kept_slowdown
from avxprof.measure.clock import Burst, ClockResult
from avxprof.native import ClockProbe
from avxprof.reports.clock import as_json, as_text, draw
from tests.avxprof.measure.synthetic_clock import PAPER, Core, heavy_bursts, trials
from tests.commands import run

QUICK = {"loads": ("scalar", "heavy zmm")}


@pytest.fixture(scope="module")
def paper():
    return ClockResult(*trials(PAPER))


@pytest.mark.parametrize("load", PAPER.lowered)
def test_the_papers_steps_are_found_through_noise_and_preemption(paper, load):
    burst = paper.bursts[load]
    assert burst.ghz.median == approx(PAPER.lowered[load], rel=0.01)
    assert burst.drop.median == approx(1 - PAPER.lowered[load] / 2.8, abs=0.01)
    assert burst.throttle.median == approx(500, abs=15)
    assert burst.recovery.median == approx(2000, abs=15)


@pytest.mark.parametrize("load", ["scalar", "light ymm"])
def test_harmless_loads_show_nothing(paper, load):
    burst = paper.bursts[load]
    assert (burst.drop, burst.throttle, burst.recovery) == (None, None, None)


def test_idle_to_busy(paper):
    assert paper.wake.ghz.median == approx(1.0, rel=0.02)
    assert paper.wake.latency.median == approx(29_000, abs=100)


def test_the_printed_ghz_is_what_the_other_commands_take(paper):
    printed = as_text(paper, "CPU 0").rpartition("--ghz ")[2]
    assert printed == as_json(paper, 0)["ghz"]
    assert parse_ghz(printed) == approx((2.8, 2.4, 1.9), abs=0.02)


def test_ghz_never_rises_on_a_cpu_without_avx512():
    result = ClockResult(*trials(PAPER, loads=("scalar", "light ymm", "heavy ymm")))
    assert result.license_ghz == approx((2.8, 2.4, 2.4), abs=0.02)


def test_a_brief_throttle_of_wide_instructions_only_and_a_small_step():
    core = Core(3.2, {"heavy zmm": 3.1}, throttle=20, throttles_chain=False, recovery=680)
    burst = Burst(heavy_bursts(core))
    assert burst.drop.median == approx(0.031, abs=0.006)
    assert burst.throttle.median == approx(20, abs=8)
    assert burst.recovery.median == approx(680, abs=40)


@pytest.mark.parametrize("lowered", [2.8, 2.7, 2.0])
def test_a_recovery_in_steps_ends_with_the_last(lowered):
    core = Core(3.0, {"heavy zmm": lowered}, recovery=1100, recovering_ghz=2.9)
    burst = Burst(heavy_bursts(core))
    assert burst.recovery == approx([1100] * 3, abs=40)


@pytest.mark.parametrize("seed", range(4))
def test_a_difference_inside_the_noise_is_no_measurable_drop(seed):
    restless = Core(lowered={"heavy zmm": 2.77}, jitter=0.05, wander=0.04)
    result = ClockResult(*trials(restless, seed, **QUICK))
    assert [burst.drop for burst in result.bursts.values()] == [None, None]
    assert result.wake.latency is None
    assert len(set(result.license_ghz)) == 1
    assert "causes no measurable drop" in as_text(result, "CPU 0")


def test_a_drop_that_too_few_trials_show_raises_the_stated_noise():
    """As on a shared host, where other guests often lower the frequency already."""
    quiet = heavy_bursts(Core(2.9, {"heavy zmm": 2.8}), rounds=40)
    burst = Burst(quiet + heavy_bursts(Core(2.8, {"heavy zmm": 2.81}), rounds=20))
    assert burst.drop is None
    assert burst.noise > 0.03


def test_what_is_kept_for_other_commands(paper):
    kept = paper.slowdown
    assert (kept.ghz, kept.recovery_seconds) == (
        approx((2.8, 2.4, 1.9), rel=0.01),
        approx(2e-3, rel=0.02),
    )


def test_a_core_that_something_else_holds_down_gives_no_conclusion():
    held, free = trials(Core(1.8, {}), **QUICK), trials(Core(2.4, {}), loads=())
    assert not ClockResult(*held).slowdown.drops
    result = ClockResult(held[0], free[1])
    assert result.slowdown is None
    assert as_text(result, "CPU 0").startswith("No conclusion: this core reached 2.4")


def test_a_recovery_longer_than_the_trial_is_a_lower_bound():
    result = ClockResult(*trials(replace(PAPER, recovery=50_000), **QUICK))
    assert "6 ms or more" in as_text(result, "CPU 0")


def test_a_swamped_cpu_is_an_error_not_a_clean_result():
    with pytest.raises(AvxkitError, match="--cpu"):
        ClockResult(*trials(replace(PAPER, between_preemptions=20), **QUICK))


def test_the_trace_has_a_panel_a_load_and_shows_the_step(paper):
    heavy = {time: ghz.median for time, ghz in paper.bursts["heavy zmm"].curve().items()}
    assert [heavy[t] for t in (510, 1250, 3010, 5010, 8010)] == approx(
        [2.8, 0.7, 1.9, 1.9, 2.8], rel=0.03
    )
    picture = ElementTree.fromstring(draw(paper, "CPU <0>"))
    assert len(picture.findall("{*}polyline")) == 6


def test_only_loads_that_this_cpu_has_are_offered():
    flags = Path("/proc/cpuinfo").read_text().split()
    needs = {
        "light ymm": "avx2",
        "heavy ymm": "fma",
        "light zmm": "avx512f",
        "heavy zmm": "avx512f",
    }
    assert ClockProbe.loads() == ["scalar", *(load for load in needs if needs[load] in flags)]


def test_the_control_on_this_machine_finds_no_drop():
    done = run("avxprof", "clock", "--format", "json", status=None)
    if done.returncode:
        # It may refuse to measure, but only on a machine that is overloaded.
        assert "too few readings" in done.stderr and os.getloadavg()[0] > os.cpu_count()
        assert kept_slowdown(local_host()) is None
        return
    result, kept = json.loads(done.stdout), kept_slowdown(local_host())
    assert kept.ghz == parse_ghz(result["ghz"]) if kept else "not kept" in done.stderr
    control = result["loads"]["scalar"]
    assert (control["drop"], control["recovery_us"]) == (None, None)
    # Scripts depend on these keys.
    assert {"noise", "throttle_us"} <= set(control) and {"low", "high"} <= set(control["ghz"])
    assert "latency_us" in result["idle_to_busy"]
    assert list(result["loads"]) == ClockProbe.loads()
    assert parse_ghz(result["ghz"]).l0 == approx(control["ghz"]["median"], abs=0.01)


def test_a_cpu_that_is_not_there():
    assert "may not run on CPU 9999" in run("avxprof", "clock", "--cpu", 9999, status=2).stderr
