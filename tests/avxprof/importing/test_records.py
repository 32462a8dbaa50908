"""Kinds of record that this machine's perf does not write on demand."""

import os
import struct
import subprocess

import pytest

import avxprof
from avxkit.binary.code_map import CodeMap
from avxprof.analysis.call_paths import FlameGraph
from avxprof.importing.memory_names import JitNames
from tests.avxprof.importing.perf_stream import (
    CPU_CLOCK,
    DEFERRED,
    KERNEL_CODE,
    KERNEL_FRAMES,
    MS,
    PAGE_FAULTS,
    USER_FRAMES,
    PerfStream,
)
from tests.avxprof.recording.runs import function_addresses, names, sample_counts, sampled_stacks


def test_records_are_put_in_time_order_across_one_round():
    stream = PerfStream(CPU_CLOCK)
    for times in ([3, 5, 2], [4, 8, 1], [6, 7], [9]):
        for time in times:
            stream.sample(time)
        stream.finish_round()
    assert list(stream.load().events["time"].times) == list(range(1, 10))


@pytest.mark.parametrize(
    ("kind", "size"), [(66, struct.pack("<II", 24, 1)), (71, struct.pack("<Q", 24))]
)
def test_tracing_data_after_a_record_is_passed_over(kind, size):
    stream = PerfStream(CPU_CLOCK)
    stream.add(kind, size)
    stream.bytes += bytes(24)
    stream.sample(MS)
    assert sample_counts(stream.load()) == {"time": 1}


def test_a_counter_that_ran_half_of_the_time_weighs_double():
    stream = PerfStream(CPU_CLOCK, ("lvl1", 4, 0x1828))
    for event, nanoseconds in enumerate((1000, 500)):
        stream.sample(1, period=10, event=event)
        stream.counter_ran(1000, nanoseconds, event=event)
    assert [(*e.weights, e.running) for e in stream.load().events.values()] == [(10, 1), (20, 0.5)]


def test_the_cores_of_a_hybrid_cpu_share_one_event():
    stream = PerfStream(("cpu_core/cycles/P", 0, 0), ("cpu_atom/cycles/P", 0, 0))
    for event in (0, 1, 1):
        stream.sample(1, event=event)
    assert sample_counts(stream.load()) == {"cycles:P": 3}


def test_a_throttle_phase_is_blamed_by_its_branches_and_stands_for_two(workload):
    base = 0x5555_0000_0000
    at = {name: base + address + 1 for name, address in function_addresses(workload).items()}
    stream = PerfStream(("throttle", 4, 0x1044028))
    stream.map(workload, base, CodeMap(workload).build_id)
    stream.sample(2, [at["scalar_loop"]], period=1, branches=[(at["wide_loop"], at["main"])])
    profile = stream.load()
    assert [names(stack) for stack in sampled_stacks(profile, "throttle")] == [["wide_loop"]]
    assert list(profile.events["throttle"].weights) == [2]


def test_a_picture_of_wide_code_counts_the_kernel_and_still_blames_its_branches(workload):
    base = 0x5555_0000_0000
    at = {name: base + address + 1 for name, address in function_addresses(workload).items()}
    stream = PerfStream(CPU_CLOCK, ("throttle", 4, 0x4028))
    stream.map(workload, base, CodeMap(workload).build_id)
    in_kernel = [KERNEL_CODE, at["main"]]
    stream.sample(2, [at["wide_loop"]])
    stream.sample(3, in_kernel, period=3 * MS)
    stream.sample(4, in_kernel, event=1, branches=[(at["wide_loop"], at["main"])])
    whole = stream.load()
    quick = avxprof.load("stream", wanted="wide stacks")
    assert [len(stack.frames) for stack in sampled_stacks(quick)] == [1, 1]
    assert names(*sampled_stacks(quick, "throttle")) == ["wide_loop", "main"]
    for event in ("time", "throttle"):
        assert vars(FlameGraph(quick, event)) == vars(FlameGraph(whole, event))
    assert "75.0% unscanned kernel code" in FlameGraph(quick, "time").summary


def test_a_new_mapping_replaces_only_the_part_of_an_old_one_that_it_covers():
    stream, size = PerfStream(CPU_CLOCK), 1 << 24
    stream.map("/absent/old", size)
    stream.map("/absent/new", size // 2)
    stream.sample(2, [size + 16, 2 * size - 16])
    (stack,) = sampled_stacks(stream.load())
    assert [(frame.function.name, frame.address) for frame in stack.frames] == [
        ("[new]", size // 2 + 16),
        ("[old]", size - 16),
    ]


def test_throttled_time_is_made_up_on_its_own_cpu():
    stream = PerfStream(CPU_CLOCK)
    for tick in range(1, 101):
        for cpu in range(4):
            if not (cpu == 3 and 50 < tick <= 58):
                stream.sample(tick * MS + 20 * cpu, tid=0, cpu=cpu)
    stream.throttle(50 * MS + 99, 58 * MS + 99, tid=0, cpu=3)
    samples = stream.load().events["time"]
    by_cpu = [0] * 4
    for cpu, weight in zip(samples.cpus, samples.weights, strict=True):
        by_cpu[cpu] += weight
    assert by_cpu == [100 * MS] * 4
    assert samples.throttled == 8 / 400


def test_a_stream_that_ends_inside_a_record_is_read_with_a_warning(capsys):
    stream = PerfStream(CPU_CLOCK)
    stream.sample(MS)
    whole = len(stream.bytes)
    stream.sample(2 * MS)
    for size in range(whole, len(stream.bytes) + 1):
        samples = stream.load(size).events["time"]
        assert len(samples.stacks) == 1 + (size == len(stream.bytes))
        said = " ".join(capsys.readouterr().err.split())
        assert ("middle of a record" in said) == (whole < size < len(stream.bytes))


@pytest.mark.parametrize(("inherit", "second_thread"), [(False, (3 * MS, 12)), (True, (MS, 3))])
def test_each_event_of_a_sampled_group_weighs_its_advance(inherit, second_thread):
    stream = PerfStream(CPU_CLOCK, PAGE_FAULTS, group=True, inherit=inherit)
    stream.sample(1 * MS, counts=(1 * MS, 9))
    stream.sample(2 * MS, counts=(1 * MS, 5), cpu=1)
    stream.sample(3 * MS, counts=(2 * MS, 9))
    stream.sample(4 * MS, counts=second_thread, tid=8)
    events = stream.load().events
    weights = {name: list(samples.weights) for name, samples in events.items()}
    assert weights == {"time": [MS] * 4, "page-faults": [9, 5, 3]}


def test_deferred_user_frames_join_the_samples_that_wait_for_them():
    stream = PerfStream(CPU_CLOCK)
    for tid in (7, 8):
        stream.map("/absent/leaf", 1 << 30, tid=tid)
        stream.map("/absent/caller", 2 << 30, tid=tid)
    leaf, caller = (1 << 30) + 16, (2 << 30) + 16
    in_kernel = [KERNEL_FRAMES, KERNEL_CODE, USER_FRAMES, DEFERRED]
    stream.sample(1 * MS, [*in_kernel, 5])
    stream.sample(2 * MS, [*in_kernel, 5], tid=8)
    stream.sample(3 * MS, [*in_kernel, 5])
    stream.user_frames(4 * MS, 5, [leaf, caller])
    stream.sample(5 * MS, [*in_kernel, 6])
    stream.user_frames(6 * MS, 6, [caller])
    profile = stream.load()
    files = [
        [os.path.basename(frame.function.object.path) for frame in stack.frames]
        for stack in sampled_stacks(profile)
    ]
    whole = ["[kernel.kallsyms]", "leaf", "caller"]
    assert files == [whole, whole[:1], whole, ["[kernel.kallsyms]", "caller"]]


def test_the_map_file_of_a_process_that_has_exited_but_is_not_yet_reaped():
    with subprocess.Popen(["sh", "-c", "echo 1000 10 my method > /tmp/perf-$$.map"]) as process:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        name = JitNames({}).at(process.pid, 0x1008, 0)
    os.unlink(f"/tmp/perf-{process.pid}.map")
    assert name == "my method"
