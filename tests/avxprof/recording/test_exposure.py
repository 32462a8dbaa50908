"""The exposed share, from made-up hits whose true share is known."""

from array import array
from dataclasses import replace

import pytest

from avxprof.profile.model import Process, exposure_at
from avxprof.recording.burst_watch import Site, Window
from avxprof.recording.exposure import Hit, exposures, wide_times
from tests.avxprof.constructed import CHACHA, MAIN, profile, sample

MS = 1_000_000
WINDOWS = [Window(n * 100 * MS, (n * 100 + 20) * MS, [n % 2]) for n in range(10)]


def exposed(hits, is_own=lambda time: True, processes=1):
    """A second of scalar samples, which the processes take in turns, each on its own CPU."""
    base = profile(sample(MAIN))
    times = range(MS // 2, 1000 * MS, MS)
    turns = [number % processes for number in range(len(times))]
    timer = replace(
        base.events["time"],
        stacks=array("I", [0] * len(times)),
        processes=array("I", turns),
        cpus=array("h", turns),
        times=array("Q", times),
        weights=array("Q", [MS] * len(times)),
    )
    owners = [Process(base.processes[0].host, pid, pid, "server") for pid in range(processes)]
    whole = replace(base, events={"time": timer}, processes=owners)
    counts = {(hit.function, hit.site): len(hits) for hit in hits}
    wide = wide_times(whole, hits, {}, WINDOWS)
    own = list(map(is_own, times))
    return exposure_at(exposures(whole, timer, own, hits, counts, WINDOWS, wide, 0), 680)


def dense(windows, target, process=0, license=1):
    site = Site("/lib.so", target, 0, license, "after")
    times = (time for start, end, _ in windows for time in range(start, end, MS // 10))
    return [Hit(time, process, target, site, CHACHA, 0, process) for time in times]


def test_each_process_is_judged_while_its_own_place_is_watched():
    hits = dense(WINDOWS[::2], 0) + dense(WINDOWS[1::2], 1, process=1)
    assert exposed(hits, processes=2).after_any > 0.85


def test_license_2_is_judged_while_its_own_place_is_watched():
    hits = dense(WINDOWS[::2], 0) + dense(WINDOWS[1::2], 1, license=2)
    assert exposed(hits).after_license_2 > 0.8


def test_a_window_whose_samples_all_fell_in_hits_still_counts():
    busy = WINDOWS[0::4]
    share = exposed(dense(busy, 0), lambda time: not any(w.start <= time < w.end for w in busy))
    assert share.after_any == pytest.approx(3 / 5, abs=0.02)
