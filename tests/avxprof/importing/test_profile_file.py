"""The profile file: old versions read, damage is named, and files merge."""

import json
import zipfile
from dataclasses import replace
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import avxprof
from avxkit.console.errors import AvxkitError
from avxkit.host.frequencies import Frequencies
from avxkit.host.machine import Host
from avxkit.host.slowdown import Slowdown
from avxprof.analysis.report import report_on
from avxprof.profile.file import VERSION, save_profile
from avxprof.profile.model import (
    Block,
    BurstFunction,
    Bursts,
    ClockTrace,
    Exposure,
    Frame,
    Function,
    HotFunction,
    Loop,
    Object,
    Process,
    Sibling,
    SourceLine,
    exposure_at,
)
from avxprof.reports.json import as_json
from avxprof.reports.text import as_text
from fixtures.profiling import released_profile
from tests.avxprof.analysis.simulated_trials import trial, with_trials
from tests.avxprof.constructed import CHACHA, MAIN, inspected, profile, sample, saved
from tests.avxprof.recording.runs import names, perf_record, sample_counts, sampled_stacks
from tests.commands import run


@pytest.fixture
def version_1():
    return released_profile(1)


def members(path):
    with zipfile.ZipFile(path) as archive:
        found = {name: archive.read(name) for name in archive.namelist()}
    return [*{**found, "profile.json": json.loads(found["profile.json"])}.items()]


def edited(path, change):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile("edited.profile", "w") as new:
        tables = json.loads(old.read("profile.json"))
        change(tables)
        for name in old.namelist():
            new.writestr(name, json.dumps(tables) if name == "profile.json" else old.read(name))
    return "edited.profile"


def test_version_1_reads_for_ever(version_1):
    profile = avxprof.load(version_1)
    assert (profile.source, profile.simulated, profile.lost) == ("license", True, 2)
    assert not profile.user_only
    assert (profile.seconds, profile.call_counts) == (1.5, {"SSL_write": 900})
    assert sample_counts(profile) == {"throttle": 2, "lvl2": 0, "time": 3}
    host = Host("web1", "Intel(R) Xeon(R) Gold 6130", "GenuineIntel-6-55-4")
    assert profile.processes == [Process(host, 100, 100, "nginx"), Process(host, 101, 102, "nginx")]
    time = profile.events["time"]
    assert (time.unit, list(time.weights)) == ("ns", [1_003_001] * 3)
    assert (list(time.cpus), list(time.processes)) == ([0, 1, -1], [0, 1, 0])
    assert list(time.times) == [5_000_000_000, 5_001_003_001, 5_002_006_002]
    wide, spinning, kernel = sampled_stacks(profile)
    libcrypto = Object("/usr/lib/libcrypto.so.3", "0123456789abcdef", scanned=True)
    assert wide.frames[0] == Frame(Function(libcrypto, "sub_1000", None, 0x1000, "zmm", 1), 0x1040)
    assert (names(wide), wide.code_class, wide.uncertain) == (["sub_1000", "main"], "zmm", False)
    assert (spinning.frames[0].spin, spinning.uncertain) == ("spin-without-pause", True)
    assert (kernel.code_class, kernel.frames[0].address) == ("unscanned", 0xFFFF_FFFF_8100_0010)
    assert [function.name for function in profile.wide_functions] == ["sub_1000", "sub_2000"]


def test_this_release_writes_what_the_fixture_of_its_version_holds():
    save_profile(avxprof.load(released_profile(VERSION)), Path("again"))
    assert members("again") == members(released_profile(VERSION))


def test_bursts_and_a_clock_from_before_trials_keep_their_figures():
    old = released_profile("1-bursts")
    document = json.loads(run("avxprof", "report", "--format=json", "-i", old).stdout)
    bursts, clock = document["bursts"], document["clock"]
    assert (bursts["exposed"], bursts["exposed_low"]) == (0.2212976522842344, None)
    assert (bursts["watched"], bursts["lowest_per_second"]) == (15, 81.34672871722825)
    rates = [(f["count"], f["per_second"], f["per_cpu_second"]) for f in bursts["functions"]]
    assert rates == [(435, 259.2155732139931, None)]
    assert (clock["readings"], clock["ghz_otherwise"]) == (380, 3.21209979057312)
    save_profile(avxprof.load(old), Path("again"))
    assert avxprof.load("again") == avxprof.load(old)


def test_trials_are_saved_whole_and_checked_on_reading():
    whole = with_trials([trial([0, 1], [300_000, None]), trial([], [], time=2**60 + 1)])
    save_profile(whole, Path("saved"))
    assert avxprof.load("saved").bursts.trials == whole.bursts.trials
    for field, value in (1, -1), (7, 3), (8, 1), (9, [0, 2]), (10, [5]):

        def damage(tables, field=field, value=value):
            tables["bursts"]["trials"]["rows"][0][field] = value

        with pytest.raises(AvxkitError, match="damaged"):
            avxprof.load(edited("saved", damage))


def test_what_a_later_release_adds_is_passed_over(version_1):
    def add(tables):
        tables["more"] = tables["frames"][0]["more"] = 1

    with zipfile.ZipFile(extended := edited(version_1, add), "a") as archive:
        archive.writestr("events/0/more", b"1")
    assert avxprof.load(extended) == avxprof.load(version_1)


def test_a_newer_version_says_to_upgrade(version_1):
    newer = edited(version_1, lambda tables: tables.update(version=2, stacks="something new"))
    stderr = run("avxprof", "report", "-i", newer, status=2).stderr
    assert "version 2" in stderr and "Upgrade" in stderr


@pytest.mark.parametrize(
    "change",
    [
        lambda tables: tables.pop("frames"),
        lambda tables: tables["stacks"].pop(),
        lambda tables: tables["stacks"][0].update(frames=[]),
        lambda tables: tables["functions"][0].update({"class": "xmm"}),
        lambda tables: tables["functions"][0].update(name=None),
        lambda tables: tables["events"].append({"name": "more", "unit": "ns"}),
        lambda tables: tables.update(format="other"),
        lambda tables: tables["frames"][0].update(function=-1),
        lambda tables: tables.update(seconds=float("nan")),
    ],
)
def test_wrong_content_is_called_damage(version_1, change):
    with pytest.raises(AvxkitError, match="damaged"):
        avxprof.load(edited(version_1, change))


@given(data=st.data())
def test_a_cut_or_a_flipped_bit_is_never_misread(version_1, data):
    content = bytearray(version_1.read_bytes())
    position = data.draw(st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        del content[position:]
    else:
        content[position] ^= 1 << data.draw(st.integers(0, 7))
    Path("damaged").write_bytes(content)
    try:
        assert avxprof.load("damaged") == avxprof.load(version_1)
    except AvxkitError as error:
        assert "damaged" in str(error)


def test_perf_data_that_is_cut_short_is_refused(workload):
    content = perf_record("--call-graph", "dwarf", workload, 10, "wide").read_bytes()
    for size in (50, len(content) // 2):
        Path("cut").write_bytes(content[:size])
        with pytest.raises(AvxkitError, match="damaged or cut short"):
            avxprof.load("cut")


def test_profiles_from_two_hosts_merge(version_1):
    first = avxprof.load(version_1)
    elsewhere = [replace(p, host=replace(p.host, name="web2")) for p in first.processes]
    # The same stacks, numbered the other way round.
    last = len(first.stacks) - 1
    time = replace(first.events["time"], stacks=[last - i for i in first.events["time"].stacks])
    second = replace(first, source="timer", simulated=False, user_only=True, processes=elsewhere)
    save_profile(replace(second, stacks=first.stacks[::-1], events={"time": time}), Path("second"))

    merged = avxprof.load(["second", version_1])
    assert sampled_stacks(merged) == sampled_stacks(first) * 2
    assert len(merged.stacks) == len(first.stacks)
    hosts = [merged.processes[index].host.name for index in merged.events["time"].processes]
    assert hosts == ["web2"] * 3 + ["web1"] * 3
    assert (merged.source, merged.simulated, merged.lost) == ("license", True, 4)
    assert (merged.seconds, merged.call_counts) == (3.0, {"SSL_write": 1800})
    assert merged.user_only and merged.wide_functions == first.wide_functions


def test_counts_of_samples_do_not_merge_with_nanoseconds(version_1):
    Path("no-period.txt").write_text("app 1234 1.5: cpu-clock: 1000 main (/app)\n")
    with pytest.raises(AvxkitError, match="do not add up"):
        avxprof.load([version_1, "no-period.txt"])


def with_every_part():
    inlined = (SourceLine("round", "chacha.h", 7), SourceLine(None, "chacha.c", 40))
    plain = profile(sample(MAIN, Frame(CHACHA, 0x1010, lines=inlined), count=2))
    time = plain.events["time"]
    return replace(
        plain,
        stacks=[replace(plain.stacks[0], block=Block(1, 3, 20))],
        events={"time": replace(time, throttled=0.25, running=0.5)},
        rate=997.0,
        cpu_seconds=1.5,
        short_threads=4,
        slowdowns={"web1": Slowdown("measured", Frequencies(2.8, 2.4, 1.9), 0.001)},
        bursts=Bursts(
            [BurstFunction(CHACHA, 1, 400, 400.0)],
            replace(time, unit="events"),
            [Exposure(500, 0.2, 0.0), Exposure(1000, 0.4, 0.1)],
            watched=9,
            lowest_per_second=50.0,
        ),
        clock=ClockTrace("probe", [1], [5], [2.5], [-1]),
    )


def test_bursts_lines_and_the_clock_are_saved(tmp_path):
    before = with_every_part()
    after = avxprof.load(saved(tmp_path, before))
    for name in ("stacks", "rate", "cpu_seconds", "short_threads", "slowdowns"):
        assert getattr(after, name) == getattr(before, name)
    assert (after.events["time"].throttled, after.events["time"].running) == (0.25, 0.5)
    assert replace(after.bursts, samples=None) == replace(before.bursts, samples=None)
    assert list(after.bursts.samples.stacks) == [0, 0]
    assert (list(after.clock.ghz), list(after.clock.since_wide)) == ([2.5], [-1])
    assert exposure_at(after.bursts.exposures, 750) == pytest.approx((750, 0.3, 0.05))


def paths_in(node):
    items = node.items() if isinstance(node, dict) else enumerate(node)
    for key, value in items:
        yield (key,)
        if isinstance(value, dict | list):
            yield from ((key, *rest) for rest in paths_in(value))


@pytest.mark.parametrize("wrong", [None, 7, "x", []], ids=repr)
def test_any_wrong_value_is_damage_or_else_gives_a_report(tmp_path, wrong):
    sibling, loop = Sibling(CHACHA, MAIN, 512, ("avx",), "name"), Loop(((1, 9),), False, True)
    whole = inspected(with_every_part(), HotFunction(CHACHA, ("sse2",), (sibling,), (), (loop,)))
    path = saved(tmp_path, whole)
    assert list(avxprof.load(path).inspection.hot) == list(whole.inspection.hot)
    for *route, last in paths_in(dict(members(path))["profile.json"]):

        def damage(tables, route=route, last=last):
            reduce(getitem, route, tables)[last] = wrong

        try:
            report = report_on(avxprof.load(edited(path, damage)))
        except AvxkitError as error:
            assert "damaged" in str(error) or last in ("version", "events"), (route, last)
        else:
            assert as_text(report, everything=True) and json.dumps(as_json(report))


def test_bursts_merge_only_if_every_input_watched(tmp_path):
    first, second = (saved(tmp_path, with_every_part(), name) for name in "ab")
    both = avxprof.load([first, second])
    assert both.bursts.functions == [BurstFunction(CHACHA, 1, 800, 400.0)]
    assert (both.cpu_seconds, exposure_at(both.bursts.exposures, 500).after_any) == (
        3.0,
        pytest.approx(0.2),
    )
    mixed = avxprof.load([first, saved(tmp_path, profile(sample(MAIN)))])
    assert (mixed.bursts, mixed.cpu_seconds) == (None, None)
