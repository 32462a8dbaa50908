"""perf.data in each form that perf writes."""

import gzip
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import avxprof
from avxkit.console.errors import AvxkitError
from tests.avxprof.recording.runs import (
    names,
    perf,
    perf_record,
    sample_counts,
    stacks_in,
)
from tests.commands import run

DWARF = ("--buildid-mmap", "--call-graph", "dwarf,4096", "-F", 997)


@pytest.mark.parametrize(
    "form", [["-z"], ["--threads"], ["--threads", "-z"], ["-e", "cs"]], ids=" ".join
)
def test_each_form_has_the_samples_that_perf_finds(workload, form, each_perf):
    data = perf_record(
        *form, *DWARF, "sh", "-c", f"{workload} 30 wide & {workload} 30 scalar; wait"
    )
    profile = avxprof.load(data)
    printed = perf("script", "-G", "-F", "event,ip,sym").splitlines()
    leaves = Counter(line.split()[-1] for line in printed if "cpu-clock" in line)
    assert sum(sample_counts(profile).values()) == len(printed)
    for leaf in ("wide", "scalar"):
        stacks = stacks_in(profile, f"{leaf}_loop")
        assert [names(s)[1:3] for s in stacks] == [[f"calls_{leaf}", "main"]] * leaves[
            f"{leaf}_loop"
        ]


def test_gzip_and_stdin(workload):
    data = perf_record(*DWARF, workload, 20, "wide")
    Path("data.gz").write_bytes(gzip.compress(data.read_bytes()))
    assert avxprof.load("data.gz") == avxprof.load(data)
    Path("text").write_text(perf("script", "--no-inline"))
    Path("text.gz").write_bytes(gzip.compress(Path("text").read_bytes()))
    assert avxprof.load("text.gz") == avxprof.load("text")
    folded = ("avxprof", "flame", "--format", "folded", "-i")
    with subprocess.Popen(["cat", "data.gz"], stdout=subprocess.PIPE) as cat:
        assert run(*folded, "-", stdin=cat.stdout).stdout == run(*folded, data).stdout != ""


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (Path("/bin/true").read_bytes(), "a program"),
        (b"main;work 12\n", "folded stacks"),
        (b'{"traceEvents": []}', "JSON"),
        (b'<?xml version="1.0"?><svg/>', "an SVG"),
        (b"\xfd7zXZ\0\0", "compressed"),
    ],
    ids=range(5),
)
def test_a_file_of_another_kind_is_named(content, kind):
    Path("input").write_bytes(content)
    with pytest.raises(AvxkitError, match=f"it is {kind}"):
        avxprof.load("input")


@pytest.fixture(scope="module")
def small_recording(tmp_path_factory, workload):
    path = tmp_path_factory.mktemp("small") / "perf.data"
    options = ("--all-user", "--call-graph", "dwarf,64", "-F", 997)
    perf_record("-o", path, *options, workload, 5, "wide")
    return path.read_bytes()


@settings(max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_damage_gives_a_profile_or_a_message(small_recording, data):
    content = bytearray(small_recording)
    for position in data.draw(st.lists(st.integers(8, len(content) - 1), min_size=1, max_size=20)):
        content[position] ^= 0xFF
    Path("damaged").write_bytes(content)
    try:
        assert avxprof.load("damaged").stacks
    except AvxkitError as error:
        assert "damaged" in str(error)
