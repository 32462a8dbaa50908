"""Recordings from real Intel machines, whose binaries are not here."""

import re

import pytest

import avxprof
from avxprof.importing.script_text import Sample, parse_script
from tests.avxprof.recording.runs import perf, sample_counts
from tests.commands import SHARED

RECORDINGS = SHARED / "recordings"
PIPED = "perf.data.piped.header_feautres_group_desc-6.8"
COUNTS = {
    "perf.data.branch-4.14": {"cycles:ppp": 13},
    "perf.data.callgraph-3.8": {"cycles": 1768},
    "perf.data.callgraph_and_branch-3.8": {"cycles": 1856},
    "perf.data.hw_and_sw-3.4": {"cycles": 207, "time": 4734},
    "perf.data.hybrid_topology": {"cycles:ppp": 7},
    "perf.data.lost_samples-4.4": {
        "cycles:pp": 97,
        "instructions:pp": 80,
        "branch-instructions:pp": 14,
    },
    "perf.data.piped.header_features-4.16": {"time": 2},
    PIPED: {"cycles:u": 11, "instructions:u": 10},
    "perf-cycles-instructions-01.txt": {"cycles": 111, "instructions": 333},
    "perf-java-stacks-01.txt": {"cycles": 46},
}

pytestmark = pytest.mark.skipif(not RECORDINGS.is_dir(), reason=f"{RECORDINGS} is absent")


@pytest.mark.parametrize("name", COUNTS)
def test_every_sample_is_read_and_none_takes_a_local_name(name):
    profile = avxprof.load(RECORDINGS / name)
    assert sample_counts(profile) == COUNTS[name]
    assert profile.lost == (2 if "lost" in name else 0)
    assert profile.processes[0].host.cpu_id.startswith("GenuineIntel-6-")
    functions = {frame.function for stack in profile.stacks for frame in stack.frames}
    assert {function.code_class for function in functions} == {"unscanned"}
    assert name.endswith(".txt") or not any(function.symbol for function in functions)


@pytest.mark.parametrize("name", [name for name in COUNTS if name.startswith("perf.data")])
def test_weights_fit_in_the_time_that_the_cpus_had(name):
    profile = avxprof.load(RECORDINGS / name)
    most_a_second = {"ns": 1e9, "cycles": 5e9, "events": 4 * 5e9}
    for samples in profile.events.values():
        # One sample's period can lie outside the span of the samples.
        weight = sum(samples.weights) - max(samples.weights)
        cpu_seconds = len(set(samples.cpus)) * profile.seconds
        assert weight <= 1.01 * cpu_seconds * most_a_second[samples.unit]


@pytest.mark.parametrize("name", ["perf.data.branch-4.14", "perf.data.callgraph_and_branch-3.8"])
def test_branch_records_agree_with_perfs_raw_dump(name):
    source = ("script", "--force", "-i", RECORDINGS / name)
    dumped = re.findall(r"^\.+ +\d+: (\w{16}) -> (\w{16})", perf(*source, "-D"), re.M)
    expected = [(int(start, 16), int(end, 16)) for start, end in dumped if int(start, 16)]
    text = perf(*source, "-F", "comm,pid,tid,time,event,ip,sym,dso,brstack")
    samples = [record for record in parse_script(text.splitlines()) if isinstance(record, Sample)]
    assert expected and [branch for sample in samples for branch in sample.branches] == expected
