import json

import pytest

from tests.avxprof.constructed import CHACHA, MAIN, PARSE, WRITE, inspected, profile, sample, saved
from tests.avxprof.in_process import avxprof

# A sample each millisecond: 0.1 s of parsing, and then 0.3 s of writing.
PHASES = inspected(
    profile(
        sample(MAIN, PARSE, count=100, is_packed=True),
        sample(MAIN, WRITE, CHACHA, count=200),
        sample(MAIN, WRITE, count=100),
    )
)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--focus SSL_w", {"sub_1000": 200, "SSL_write": 100}),
        ("--from 0.05 --to 0.15", {"parse": 50, "sub_1000": 50}),
        ("--focus libcrypto --from 0.25s", {"sub_1000": 50}),
    ],
)
def test_a_report_counts_the_selected_samples(tmp_path, options, expected):
    saved(tmp_path, PHASES)
    report = json.loads(avxprof("report", "--format", "json", *options.split()).stdout)
    assert {
        row["name"]: row["samples"] for row in report["events"]["time"]["functions"]
    } == expected


def test_a_reversed_flame_graph_starts_from_the_leaves(tmp_path):
    saved(tmp_path, PHASES)
    options = ("--reverse", "--keep", "all", "--to", "0.2", "--format", "folded")
    assert avxprof("flame", *options).stdout.splitlines() == [
        "parse [xmm];main;server 100000000",
        "sub_1000 in libcrypto.so.3 [zmm];SSL_write;main;server 100000000",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--focus absent", "no sampled function matches"),
        ("--focus f(", "Put a backslash"),
        ("--from 9", "The timeline runs from 0 to 0.399 s"),
        ("--from 0.3 --to 0.1", "no sample is among the stacks from 0.3 s to 0.1 s"),
        ("--to nan", "not a number of seconds"),
    ],
)
def test_a_selection_of_nothing_says_why(tmp_path, options, message):
    saved(tmp_path, PHASES)
    assert message in avxprof("report", *options.split(), status=2).stderr
