"""Every output owns up to a simulated PMU, lost samples and uncertain stacks."""

import gzip
import json
from dataclasses import replace

import pytest

from avxprof.analysis.caveats import caveats_of
from avxprof.importing.assemble import MISSING_CALLERS
from tests.avxprof.constructed import CHACHA, MAIN, PARSE, profile, sample, saved
from tests.avxprof.in_process import avxprof

OUTPUTS = ["flame", "flame --format folded", "report", "timeline", "export"]
DOUBTFUL = profile(
    sample(MAIN, CHACHA, event="lvl1", count=3, uncertain=True),
    sample(MAIN, CHACHA, event="lvl1"),
    simulated=True,
    lost=7,
)


def output_of(command, path):
    stdout = avxprof(*command.split(), "-i", path, text=False).stdout
    return (gzip.decompress(stdout) if command == "export" else stdout).lower()


@pytest.mark.parametrize("command", OUTPUTS)
def test_the_output_itself_has_them(tmp_path, command):
    output = output_of(command, saved(tmp_path, DOUBTFUL))
    assert b"simulated" in output
    assert b"lost 7 samples" in output or b"[samples lost]" in output
    assert b"uncertain stacks: in 3 of 4 samples" in output or b";[uncertain callers];" in output


@pytest.mark.parametrize("command", OUTPUTS)
def test_a_sound_profile_has_none(tmp_path, command):
    output = output_of(command, saved(tmp_path, profile(sample(MAIN, CHACHA))))
    assert not any(word in output for word in (b"simulated", b"lost", b"uncertain stacks"))


def test_json_has_them(tmp_path):
    report = json.loads(output_of("report --format json", saved(tmp_path, DOUBTFUL)))
    assert (report["simulated"], report["lost"]) == (True, 7)
    assert report["events"]["lvl1"]["uncertain"]["samples"] == 3


def test_a_stack_that_stops_early_is_short_but_not_uncertain():
    short = profile(sample(MISSING_CALLERS, MAIN, CHACHA), sample(MAIN, CHACHA))
    assert caveats_of(short).sentences == [
        "Short stacks: in 1 of 2 samples (50.0%), the outermost callers are [unknown]."
    ]


def test_a_small_doubt_is_a_note_and_no_warning(tmp_path):
    sound = sample(MAIN, CHACHA, count=1398)
    path = saved(tmp_path, profile(sound, sample(MAIN, CHACHA, count=2, uncertain=True), lost=1))
    flame = avxprof("flame", "--format=folded", "-i", path)
    assert "warning" not in flame.stderr and "lost" not in flame.stdout
    opening, _, notes = avxprof("report", "--all", "-i", path).stdout.partition("\nNotes\n")
    assert "2 of 1,400 samples" in notes and "Uncertain" not in opening


def test_a_doubt_about_all_the_wide_code_is_a_warning_however_small():
    doubtful = profile(
        sample(MAIN, PARSE, count=2000), sample(MAIN, CHACHA, count=20, uncertain=True)
    )
    assert "in 20 of 20 wide samples" in caveats_of(doubtful).sentences[0]


def test_a_picture_does_not_warn_of_stacks_that_it_hides(tmp_path):
    saved(tmp_path, profile(sample(MAIN, PARSE, uncertain=True), sample(MAIN, CHACHA)))
    assert "Uncertain" not in avxprof("flame").stderr


def test_cpu_time_that_no_sample_stands_for_is_unseen():
    sampled = profile(sample(MAIN, count=500))
    assert caveats_of(sampled).unseen is None
    assert not caveats_of(replace(sampled, cpu_seconds=0.51)).sentences
    caveats = caveats_of(replace(sampled, cpu_seconds=2.0, short_threads=3000))
    assert caveats.unseen == pytest.approx(0.75)
    assert (
        "75.0%" in caveats.sentences[0]
        and "threads are the usual cause: 3,000" in caveats.sentences[0]
    )


def test_extrapolated_weights_are_named():
    sampled = profile(sample(MAIN))
    scaled = replace(sampled.events["time"], throttled=0.3, running=0.99)
    caveats = caveats_of(replace(sampled, events={"time": scaled}))
    assert "30.0% of its weight is extrapolated" in caveats.sentences[0]
    assert "ran for 99.0% of the time" in caveats.notes[0]
