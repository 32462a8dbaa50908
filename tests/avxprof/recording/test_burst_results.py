"""From what the watcher hands back to the profile's bursts, on constructed observations."""

import errno
from dataclasses import replace

import pytest
from pytest import approx

from avxkit.host.machine import Host
from avxprof.importing.perf_data import BURST_HITS
from avxprof.profile.model import JIT, Block, Frame, Trial
from avxprof.recording.burst_results import with_bursts
from avxprof.recording.burst_watch import Watched
from tests.avxprof.constructed import CHACHA, MAIN, PARSE, POLY, SERVER, function, profile, sample

US, MS = 1000, 1_000_000
WIDE = Block(1, 4, 4)
ADDRESS = 0x7000
SCALAR = sample(MAIN, PARSE, count=1000, time=MS)


def recorded(hits, *others, unsampled=(), **fields):
    """A trial every 10 ms on one place. Each of `hits` is the function that it hit, or None."""
    trials, samples = [], []
    for index, leaf in enumerate(hits):
        time, when = index * 10 * MS + 200 * US, 300 * US if leaf else None
        lengths = (800 * US, 800 * US)
        trials.append(Trial(time, 10 * MS, False, *lengths, False, False, 0, 1, [0], [when], ()))
        if leaf:
            block = WIDE if leaf.license else None
            fields_of_hit = {"weight": 4 * index, "time": time + when, "block": block}
            samples.append(sample(MAIN, leaf, event=BURST_HITS, **fields_of_hit))
    watched = Watched(trials, [(ADDRESS, 10**9)], {}, {}, {}, {CHACHA.object.path})
    whole = profile(*(others or [SCALAR]), *samples, unsampled=unsampled)
    return with_bursts(whole, watched._replace(**fields))


def test_hits_become_trials_and_callers_and_leave_the_events():
    result = recorded([CHACHA, None] * 50)
    (row,) = result.bursts.functions
    assert (list(result.events), row.function, result.bursts.undercount) == (["time"], CHACHA, "")
    assert sum(result.bursts.samples.weights) == row.count
    assert {e.recovery_us: e.after_any for e in result.bursts.exposures}[680] == approx(0.5)


def test_a_hit_on_other_code_is_kept_only_between_the_places_own_hits():
    rows = recorded([PARSE, CHACHA, PARSE, CHACHA, PARSE]).bursts.trials.rows
    outcomes = [(row.hits[0] is not None, row.licenses[0]) for row in rows]
    assert outcomes == [(False, 0), (True, 1), (True, 0), (True, 1), (False, 0)]


def test_a_timer_sample_inside_a_hit_is_dropped():
    inside, elsewhere = (sample(CHACHA, time=510 * US, cpu=cpu, block=WIDE) for cpu in (0, 1))
    timer = recorded([CHACHA], inside, elsewhere, SCALAR).events["time"]
    assert (len(timer.stacks), timer.cpus[0]) == (1001, 1)


@pytest.mark.parametrize(
    ("others", "fields", "why"),
    [
        ([sample(POLY, count=20, block=WIDE)], {}, "no trial could watch it"),
        ([sample(function(JIT, JIT, "unscanned"), count=20)], {}, "JIT code ran"),
        ([], {"missed": {errno.EBUSY: 2 * 10**9}}, "a debugger is attached"),
        ([], {"searched": set(), "unsampled": [POLY]}, "files were searched"),
    ],
)
def test_what_no_trial_could_see_raises_the_range_to_all(others, fields, why):
    bursts = recorded([None] * 100, SCALAR, *others, **fields).bursts
    assert why in bursts.undercount and {high.after_any for high in bursts.highs} == {1}


@pytest.mark.parametrize(("known_for", "unwatched"), [(10**9, 1), (MS, 0)])
def test_a_place_that_was_never_swept_counts_unless_its_process_hardly_ran(known_for, unwatched):
    places = [(ADDRESS, 10**9), (ADDRESS + 64, known_for)]
    known = {ADDRESS + 64: (POLY.object.path, POLY.address)}
    bursts = recorded([None] * 100, unsampled=[POLY], places=places, functions=known).bursts
    assert (bursts.watched, bursts.unwatched) == (1 - unwatched, unwatched)


@pytest.mark.parametrize(("vendor", "slowing"), [("AuthenticAMD", 15.4), ("GenuineIntel", 1)])
def test_a_scalar_loop_beside_a_breakpoint_is_slowed_on_zen(vendor, slowing):
    process = replace(SERVER, host=Host("host", "", f"{vendor}-25-1-1"))
    beside = Frame(CHACHA, CHACHA.address + 20)
    loop = sample(beside, count=1000, time=MS, process=process, code_class="scalar")
    (place,) = recorded([CHACHA], loop, SCALAR).bursts.trials.places
    assert place.slowing == approx(slowing, abs=0.05)
