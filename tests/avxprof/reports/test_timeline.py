from dataclasses import replace
from xml.etree import ElementTree

import pytest

from avxkit.console.errors import AvxkitError
from avxprof.analysis.lanes import Timeline
from avxprof.profile.model import ClockTrace
from avxprof.reports.timeline import draw
from tests.avxprof.constructed import (
    CHACHA,
    HOST,
    MILLISECOND,
    PARSE,
    POLY,
    SERVER,
    profile,
    sample,
    saved,
)
from tests.avxprof.in_process import avxprof

START = 5_000 * MILLISECOND


def categories_by_lane(svg):
    lanes = ElementTree.fromstring(svg).findall("*[@class='lane']")
    return {
        lane.findtext("{*}text"): {path.get("class") for path in lane.findall("{*}path")}
        for lane in lanes
    }


def test_wide_code_shows_on_its_own_cpu_only(tmp_path):
    confined = profile(
        sample(PARSE, cpu=0, time=START, count=100),
        sample(CHACHA, cpu=1, time=START, count=50),
        sample(POLY, cpu=1, time=START + 50 * MILLISECOND, count=50),
    )
    svg = avxprof("timeline", "-i", saved(tmp_path, confined)).stdout
    assert categories_by_lane(svg) == {
        "CPU 0": {"scalar", "lvl0"},
        "CPU 1": {"zmm", "lvl1", "lvl2"},
    }
    assert "can ask of a Skylake-SP" in svg


def test_columns_follow_time_and_keep_all_weight():
    first = sample(PARSE, time=START, count=50)
    later = sample(CHACHA, time=START + 150 * MILLISECOND, count=50)
    drawn = Timeline(profile(first, later))
    (lane,) = drawn.lanes.values()
    quarter = drawn.columns / 4
    assert all(c < quarter for c, weights in lane.bands["class"].items() if "scalar" in weights)
    assert all(
        c + 1 > 3 * quarter for c, weights in lane.bands["class"].items() if "zmm" in weights
    )
    assert sum(sum(w.values()) for w in lane.bands["class"].values()) == 100 * MILLISECOND
    assert lane.wide_share == 0.5


def test_counted_licenses_replace_the_scans():
    events = (sample(PARSE, event=e, time=START, count=4) for e in ("time", "lvl2", "throttle"))
    assert categories_by_lane(draw(Timeline(profile(*events)))) == {
        "CPU 0": {"scalar", "lvl2", "throttle"}
    }


def test_each_host_starts_at_its_own_first_sample():
    remote = replace(SERVER, host=replace(HOST, name="<web2>"))
    drawn = Timeline(
        profile(
            sample(PARSE, time=START, count=11),
            sample(PARSE, time=1000 * START, count=11, process=remote),
        )
    )
    assert drawn.seconds == pytest.approx(0.01)
    assert len(ElementTree.fromstring(draw(drawn)).findall("*[@class='lane']")) == 2


def test_one_sample_on_an_unknown_cpu():
    svg = draw(Timeline(profile(sample(CHACHA, cpu=-1))))
    assert categories_by_lane(svg) == {"unknown CPU": {"zmm", "lvl1"}}


def test_samples_without_timestamps_are_refused():
    with pytest.raises(AvxkitError, match="no timestamp"):
        Timeline(profile(sample(PARSE, time=0)))


def test_each_cpu_gets_its_own_frequency():
    times = [START + n * MILLISECOND for n in range(100)]
    clock = ClockTrace(
        "probe", [0] * 100 + [1] * 100, times * 2, [2.8] * 150 + [1.9] * 50, [-1] * 200
    )
    busy = profile(*(sample(PARSE, cpu=cpu, time=START, count=100) for cpu in (0, 1)))
    drawn = Timeline(replace(busy, clock=clock))
    steady, stepping = (list(lane.ghz.values()) for lane in drawn.lanes.values())
    assert (steady, stepping) == ([2.8] * 50, [2.8] * 25 + [1.9] * 25)
    assert len(ElementTree.fromstring(draw(drawn)).findall("*[@class='frequency']")) == 2
    assert "GHz" not in draw(Timeline(busy))
