"""perf.data in each form that perf writes, and records that this machine cannot make."""

import gzip
import struct
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import avxprof
from avxkit.binary.code_map import CodeMap
from avxkit.console.errors import AvxkitError
from tests.avxprof.recording.runs import (
    function_addresses,
    names,
    perf,
    perf_record,
    sample_counts,
    sampled_stacks,
    stacks_in,
)
from tests.commands import run

DWARF = ("--buildid-mmap", "--call-graph", "dwarf,4096", "-F", 997)
MICROSECOND = 1000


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
    perf_record("-o", path, "--call-graph", "dwarf,64", "-F", 997, workload, 5, "wide")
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


class Constructed:
    """A pipe as perf writes it, by the layouts of perf_event_open(2). All is in thread 7."""

    def __init__(self, *events):
        """Each event is its name, type and config."""
        # IP, TID, TIME, PERIOD, BRANCH_STACK and IDENTIFIER; both times; sample_id_all.
        attributes = [
            struct.pack("<IIQQQQQ64x", kind, 112, config, 1, 0x10907, 3, 1 << 18)
            for _, kind, config in events
        ]
        self.content = b"PERFILE2" + struct.pack("<Q", 16)
        described = struct.pack("<QII", 12, len(events), 112)
        for index, ((name, *_), attribute) in enumerate(zip(events, attributes, strict=True)):
            self._add(64, attribute + struct.pack("<Q", index))
            described += attribute + struct.pack("<II64sQ", 1, 64, name.encode(), index)
        self._add(80, described)

    def _add(self, kind, body, misc=2):
        self.content += struct.pack("<IHH", kind, misc, 8 + len(body)) + body

    def sample(self, event, time, period, address=0x1000, branches=()):
        fields = struct.pack("<QQIIQQQ", event, address, 7, 7, time, period, len(branches))
        self._add(9, fields + b"".join(struct.pack("<QQ8x", *branch) for branch in branches))

    def other(self, kind, event, time, body, misc=2):
        self._add(kind, body + struct.pack("<IIQQ", 7, 7, time, event), misc)

    def load(self):
        Path("constructed").write_bytes(self.content)
        return avxprof.load("constructed")


def test_samples_stand_for_the_time_in_which_the_kernel_throttled_them():
    recording, period = Constructed(("cpu-clock", 1, 0)), 10 * MICROSECOND
    for index in range(1, 101):
        recording.sample(0, index * period, period)
    for kind, time in ((5, 100 * period + 1), (6, 400 * period + 1)):
        recording.other(kind, 0, time, struct.pack("<QQQ", time, 0, 0))
    for index in range(401, 501):
        recording.sample(0, index * period, period)
    samples = recording.load().events["time"]
    assert (sum(samples.weights[:100]), sum(samples.weights[100:])) == (400 * period, 100 * period)
    assert samples.throttled == pytest.approx(0.6)


def test_a_counter_that_ran_half_of_the_time_weighs_double():
    recording = Constructed(("cpu-clock", 1, 0), ("lvl1", 4, 0x1828))
    for event, running in ((0, 1000), (1, 500)):
        recording.sample(event, 1, 10)
        recording.other(8, event, 2, struct.pack("<IIQQQ", 7, 7, 10, 1000, running))
    events = recording.load().events
    assert [(*e.weights, e.running) for e in events.values()] == [(10, 1.0), (20, 0.5)]


def test_the_cores_of_a_hybrid_cpu_share_one_event():
    recording = Constructed(("cpu_core/cycles/P", 0, 0), ("cpu_atom/cycles/P", 0, 0))
    for event in (0, 1, 1):
        recording.sample(event, 1, 10)
    assert sample_counts(recording.load()) == {"cycles:P": 3}


def test_a_throttle_phase_is_blamed_by_its_branches_and_stands_for_two(workload):
    base, path = 0x5555_0000_0000, bytes(workload)
    at = {name: base + address + 1 for name, address in function_addresses(workload).items()}
    recording = Constructed(("throttle", 4, 0x1044028))
    build_id = bytes.fromhex(CodeMap(workload).build_id)
    mapping = struct.pack("<IIQQQB3x20sII", 7, 7, base, 0x10000, 0, 20, build_id, 5, 0)
    recording.other(10, 0, 1, mapping + path + bytes(8 - len(path) % 8), misc=2 | 1 << 14)
    recording.sample(0, 2, 1, at["scalar_loop"], [(at["wide_loop"], at["main"])])
    profile = recording.load()
    assert [names(stack) for stack in sampled_stacks(profile, "throttle")] == [["wide_loop"]]
    assert list(profile.events["throttle"].weights) == [2]
