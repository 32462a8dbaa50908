"""Every output owns up to a simulated PMU, lost samples and uncertain stacks."""

import gzip
import json

import pytest

from avxprof.analysis.caveats import caveats_of
from avxprof.importing.stacks import MISSING_CALLERS
from tests.avxprof.constructed import CHACHA, MAIN, profile, sample, saved
from tests.commands import run

OUTPUTS = ["flame", "flame --format folded", "report", "timeline", "export"]
DOUBTFUL = profile(
    sample(MAIN, CHACHA, event="lvl1", count=3, uncertain=True),
    sample(MAIN, CHACHA, event="lvl1"),
    simulated=True,
    lost=7,
)


def output_of(command, path):
    stdout = run("avxprof", *command.split(), "-i", path, text=False).stdout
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
