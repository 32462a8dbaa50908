"""Classes and stacks, against programs whose truth is known."""

import json
import os
import re
import shutil
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest

import avxprof
from fixtures.profiling import SELF_TIMING_SHAPES, build_self_timing, build_workload
from tests.avxprof.recording.runs import (
    cpu_ticks,
    names,
    perf,
    perf_record,
    record,
    recording,
    sample_counts,
    sampled_stacks,
    stacks_in,
)
from tests.commands import needs_cpu, wait_until


@needs_cpu("avx512f")
@pytest.mark.parametrize("shape", SELF_TIMING_SHAPES)
def test_timer_shares_are_within_2_points_of_a_program_that_times_itself(tmp_path, shape):
    program = build_self_timing(tmp_path / "self_timing")
    # Ten times record's rate, to have 10,000 samples in a second.
    options = ("--buildid-mmap", "--no-bpf-event", "-e", "cpu-clock:u", "-c", 100_003)
    seconds = json.loads(perf("record", *options, "-o", "perf.data", program, shape, 1.1))
    classes = Counter(stack.code_class for stack in sampled_stacks(avxprof.load("perf.data")))
    assert classes.total() > 5_000
    for code_class, spent in seconds.items():
        truth = spent / sum(seconds.values())
        assert classes[code_class] / classes.total() == pytest.approx(truth, abs=0.02)


def test_hard_cases(workload, each_perf):
    kinds = ("string", "untouched", "bare", "deep")
    profile, stderr = record("--source", "timer", "--keep-perf-data", "raw", workload, 50, *kinds)

    copying = Counter(stack.code_class for stack in stacks_in(profile, "string_copy"))
    assert copying["scalar"] > 0.8 * copying.total()

    leaves = Counter(perf("script", "-i", "raw", "-G", "-F", "ip,sym").split()[1::2])
    untouched = stacks_in(profile, "untouched_stack_loop")
    assert len(untouched) == leaves["untouched_stack_loop"]
    assert Counter(stack.code_class for stack in untouched).most_common(1)[0][0] == "ymm"

    for stack in stacks_in(profile, "bare_loop"):
        assert (stack.uncertain, *names(stack)[1:3]) == (False, "calls_bare", "calls_calls_bare")

    deep = stacks_in(profile, "wide_loop")[0]
    assert names(deep) == ["wide_loop", "calls_wide", "deep_stack", "[unknown]"]
    assert "Raise --stack-bytes" in stderr and "marked uncertain" in stderr


def test_stacks_pass_through_libc_after_an_exec(workload, each_perf):
    # Address randomization puts the shell's libc below the workload's in half of these.
    profile, _ = record("--source", "timer", "sh", "-c", f"env {workload} 4 wide;" * 12)
    outermost = Counter(names(stack)[-1] for stack in stacks_in(profile, "wide_loop"))
    assert set(outermost) == {"_start"}


def test_a_stack_that_perf_ends_without_a_mark_is_still_cut_short(workload):
    data = perf_record("--call-graph", "dwarf,8192", "-F", 997, workload, 20, "deep", "scalar")
    lines = perf("script", "--no-inline", "-i", data).splitlines()
    # As a perf that unwinds with libdw prints them.
    Path("text").write_text("\n".join(line for line in lines if "[unknown])" not in line))
    profile = avxprof.load("text", sysroot="/")
    assert names(stacks_in(profile, "wide_loop")[0])[-2:] == ["deep_stack", "[unknown]"]
    assert names(stacks_in(profile, "scalar_loop")[0])[-1] == "_start"


def test_more_stack_bytes_reach_main(workload):
    profile, stderr = record("--stack-bytes", 30000, workload, 20, "deep")
    assert "main" in names(stacks_in(profile, "wide_loop")[0]) and "cut short" not in stderr


def last_bytes_of_calls(program, callee):
    listing = subprocess.check_output(["objdump", "-d", program], text=True)
    calls = re.findall(rf"^ *(\w+):\te8.*call.*<{callee}>", listing, re.M)
    return {int(address, 16) + 4 for address in calls}


@pytest.mark.parametrize("linking", ["-pie", "-no-pie"])
@pytest.mark.parametrize("unwinding", ["dwarf", "fp"])
def test_a_caller_is_the_last_byte_of_its_call(tmp_path, linking, unwinding, each_perf):
    program = build_workload(tmp_path / "app", linking, "-fno-omit-frame-pointer")
    data = perf_record("--call-graph", unwinding, "-F", 997, program, 20, "wide", "bare")
    profile = avxprof.load(data)

    for leaf, caller in (("wide_loop", "calls_wide"), ("bare_loop", "calls_bare")):
        for stack in stacks_in(profile, leaf):
            # With no frame of its own, a function hides its caller from a frame-pointer walk.
            assert stack.uncertain == (names(stack)[1:2] != [caller])
            if caller in names(stack):
                assert stack.frames[1].address in last_bytes_of_calls(program, leaf)
    through_bare = [s for s in stacks_in(profile, "bare_loop") if "calls_calls_bare" in names(s)]
    assert through_bare or unwinding == "dwarf"
    for stack in through_bare:
        frame = stack.frames[names(stack).index("calls_calls_bare")]
        assert frame.address in last_bytes_of_calls(program, "calls_bare")


def test_a_changed_build_id_is_unscanned_with_a_warning(tmp_path, capsys, each_perf):
    program = build_workload(tmp_path / "app")
    data = perf_record("--call-graph", "dwarf", "-F", 997, program, 20, "wide")
    moved = Path("root", program.relative_to("/"))
    moved.parent.mkdir(parents=True)
    program.rename(moved)
    build_workload(program, "-Wl,--build-id=0x1234567890abcdef")

    leaves = [stack.frames[0].function for stack in sampled_stacks(avxprof.load(data))]
    in_app = {(f.name, f.code_class) for f in leaves if f.object.path == str(program)}
    assert in_app == {("[app]", "unscanned")}
    assert f"{program} is unscanned: changed since the recording" in capsys.readouterr().err
    assert stacks_in(avxprof.load(data, sysroot="root"), "wide_loop")[0].code_class == "ymm"


def test_a_local_file_with_no_build_id_keeps_its_names_until_it_changes(tmp_path):
    def leaves():
        return {(names(s)[0], s.code_class) for s in sampled_stacks(avxprof.load(data))}

    program = build_workload(tmp_path / "app", "-Wl,--build-id=none")
    data = perf_record(program, 20, "wide")
    assert ("wide_loop", "unscanned") in leaves()
    build_workload(program, "-Wl,--build-id=none")
    assert ("[app]", "unscanned") in leaves()


def test_a_short_build_id_and_a_stripped_program(tmp_path):
    program = build_workload(tmp_path / "app", "-Wl,--build-id=md5", "-s")
    stacks = sampled_stacks(avxprof.load(perf_record(program, 20, "wide")))
    leaf = Counter((names(stack)[0], stack.code_class) for stack in stacks).most_common(1)[0][0]
    assert leaf[0].startswith("sub_") and leaf[1] == "ymm"


def test_odd_names_lose_no_samples(workload):
    odd = ["a b (c) 12", "1 1.000000: x:", "two\n\nlines", "# x : y", "\tab c", "caf\udce9"]
    programs = [Path(name.replace("\n", " "), name) for name in odd]
    for program in programs:
        program.parent.mkdir()
        shutil.copy(workload, program.with_name("app"))
        program.symlink_to("app")
    each = ("sh", "-c", 'for program; do "./$program" 20 wide; done', "sh", *programs)
    profile, _ = record("--source", "timer", "--keep-perf-data", "raw", *each)
    everything = subprocess.check_output(["perf", "script", "-i", "raw", "-G", "-F", "comm,period"])
    ticks = everything.count(b" 1003001") - everything.count(b"avxprof-launch")
    assert sample_counts(profile) == {"time": ticks}
    found = {
        (s.frames[0].function.object.path, names(s)[1]) for s in stacks_in(profile, "wide_loop")
    }
    assert [caller for _, caller in found] == ["calls_wide"] * len(odd)


def test_lost_samples_are_reported(workload):
    options = ("--source", "timer", "--stack-bytes", 65528)
    with recording(*options, workload, 600_000, "wide") as recorder:
        pid = int(recorder.stdout.readline())
        children = subprocess.check_output(["ps", "-o", "pid=", "--ppid", str(recorder.pid)])
        (sampler,) = set(map(int, children.split())) - {pid}
        os.sched_setaffinity(pid, [min(os.sched_getaffinity(0))])
        # perf's buffer holds an eighth of a second of these.
        os.kill(sampler, signal.SIGSTOP)
        enough = cpu_ticks(pid) + 30
        wait_until(lambda: cpu_ticks(pid) > enough)
        os.kill(sampler, signal.SIGCONT)
        recorder.terminate()
        stderr = recorder.stderr.read()
    profile = avxprof.load()
    assert profile.lost > 50 and f"perf lost {profile.lost:,} samples" in stderr
