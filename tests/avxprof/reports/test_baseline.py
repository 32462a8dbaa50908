"""`report --baseline` and `flame --baseline`."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from avxprof.analysis.call_paths import flame_changes
from avxprof.analysis.report import report_on
from avxprof.reports.flame import folded
from tests.avxprof.constructed import (
    CHACHA,
    MAIN,
    PARSE,
    function,
    profile,
    sample,
    saved,
    with_bursts,
)
from tests.avxprof.in_process import avxprof


def build(program, library, cipher, dot, dot_class, scale=1):
    main, write = function("main", program), function("write", library)
    return profile(
        sample(main, write, function(cipher, library, "zmm"), count=300 * scale),
        sample(main, function(dot, program, dot_class), count=200 * scale),
        sample(main, count=500 * scale),
    )


OLD = build("/v1/app-1", "/v1/libtls-0a1b2c3d.so.1.0", "sub_100", "dot.constprop.0", "zmm")
NEW = build("/v2/app-2", "/v2/libtls-4e5f6a7b.so.1.1", "sub_980", "dot", "ymm", scale=2)


def command(folder, *words, old=OLD, status=0):
    files = ("-i", saved(folder, NEW), "--baseline", saved(folder, old, "old"))
    return avxprof(*words, *files, status=status)


def test_across_builds_only_the_function_that_changed_is_shown(tmp_path):
    changes = json.loads(command(tmp_path, "report", "--format=json").stdout)["baseline"]
    assert (
        "zmm code fell from 50.0% to 30.0% and ymm code rose from 0.0% to 20.0%"
        in changes["conclusion"]
    )
    assert [(row["name"], row["clear"]) for row in changes["functions"]] == [
        ("dot", True),
        ("[nameless] under write", False),
        ("main", False),
    ]
    assert "20.0% zmm 20.0% ymm dot app-2" in " ".join(command(tmp_path, "report").stdout.split())


def test_sampling_noise_is_no_change():
    old, new = (profile(sample(CHACHA, count=n), sample(PARSE, count=200 - n)) for n in (50, 60))
    changes = report_on(new, old).changes
    assert "did not clearly change" in changes.conclusion
    assert not any(function.is_clear for function in changes.functions)


@pytest.mark.parametrize(("heavy", "is_clear"), [(1, True), (9, False)])
def test_samples_of_unequal_weight_are_less_evidence(heavy, is_clear):
    """30% against 39% is 4.2 standard errors in 1,000 samples, and 2.5 in what these are worth."""

    def recorded(wide):
        parts = ((CHACHA, wide), (PARSE, 100 - wide))
        rates = ((9, 1), (1, heavy))
        return profile(*(sample(f, count=n * k, weight=w) for f, n in parts for k, w in rates))

    assert report_on(recorded(39), recorded(30)).changes.functions[0].is_clear == is_clear


def test_bursts_that_have_gone_are_a_change():
    scalar, entries = sample(MAIN, count=100), sample(MAIN, CHACHA, event="bursts", weight=2500)
    old, new = with_bursts(profile(scalar, entries), 0.9), with_bursts(profile(scalar), 0.0)
    changes = report_on(new, old).changes
    assert "was 90.0%, and is 0.0%" in changes.conclusion
    assert (changes.functions[0].old.per_second, changes.functions[0].new.per_second) == (2500, 0)
    assert folded(flame_changes(old, new, None)) == "main;[nameless] in libcrypto.so [zmm] 2500 0\n"


def test_folded_stacks_have_both_weights_on_one_scale(tmp_path):
    assert command(tmp_path, "flame", "--format=folded").stdout.splitlines() == [
        "main;dot [ymm] 0 400000000",
        "main;dot [zmm] 400000000 0",
        "main;write;[nameless] in libtls.so [zmm] 600000000 600000000",
    ]


def test_a_warning_about_one_profile_does_not_make_equal_paths_differ():
    graph = flame_changes(replace(OLD, lost=500), OLD, "time")
    assert folded(graph).splitlines()[0] == "[samples lost];main;dot [zmm] 200000000 200000000"


def test_the_picture_shows_what_came_and_what_went(tmp_path):
    picture = ElementTree.fromstring(command(tmp_path, "flame").stdout)
    titles = [title.text for title in picture.iterfind(".//{*}title")]
    for marker in (
        "[more than in the baseline] (400,000,000",
        "[less than in the baseline] (400,000,000",
    ):
        assert sum(title.startswith(marker) for title in titles) == 1


@pytest.mark.parametrize("name", ["report", "flame"])
def test_different_events_do_not_compare(tmp_path, name):
    other = profile(sample(CHACHA, event="branches"))
    assert "the baseline" in command(tmp_path, name, old=other, status=2).stderr


def test_a_stripped_build_matches_one_with_symbols():
    stripped = profile(sample(function("main", "/old/app"), function("sub_40", "/old/app"), CHACHA))
    named = profile(sample(function("main", "/new/app"), function("step", "/new/app"), CHACHA))
    assert folded(flame_changes(stripped, named, "time")) == (
        "main;sub_1000 in libcrypto.so [zmm] 1000000 1000000\n"
    )
