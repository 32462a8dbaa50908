"""Kinds of record that this machine's perf does not write on demand."""

import os
import subprocess

import pytest

import avxprof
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
from tests.avxprof.recording.runs import sampled_stacks


def test_throttled_time_is_made_up_on_its_own_cpu(tmp_path):
    stream = PerfStream()
    for tick in range(1, 101):
        for cpu in range(4):
            if not (cpu == 3 and 50 < tick <= 58):
                stream.sample(tick * MS + 20 * cpu, [KERNEL_CODE], tid=0, cpu=cpu)
    stream.throttle(50 * MS + 99, 58 * MS + 99, tid=0, cpu=3)
    samples = avxprof.load(stream.save(tmp_path / "data")).events["time"]
    by_cpu = [0] * 4
    for cpu, weight in zip(samples.cpus, samples.weights, strict=True):
        by_cpu[cpu] += weight
    assert by_cpu == [100 * MS] * 4
    assert samples.throttled == 8 / 400


def test_a_stream_that_ends_inside_a_record_is_read_with_a_warning(tmp_path, capsys):
    stream = PerfStream()
    stream.sample(MS, [KERNEL_CODE])
    whole = len(stream.bytes)
    stream.sample(2 * MS, [KERNEL_CODE])
    for size in range(whole, len(stream.bytes) + 1):
        (tmp_path / "data").write_bytes(stream.bytes[:size])
        samples = avxprof.load(tmp_path / "data").events["time"]
        assert len(samples.stacks) == 1 + (size == len(stream.bytes))
        said = " ".join(capsys.readouterr().err.split())
        assert ("middle of a record" in said) == (whole < size < len(stream.bytes))


@pytest.mark.parametrize(("inherit", "second_thread"), [(False, (3 * MS, 12)), (True, (MS, 3))])
def test_each_event_of_a_sampled_group_weighs_its_advance(tmp_path, inherit, second_thread):
    stream = PerfStream([CPU_CLOCK, PAGE_FAULTS], group=True, inherit=inherit)
    stream.sample(1 * MS, [KERNEL_CODE], counts=(1 * MS, 9))
    stream.sample(2 * MS, [KERNEL_CODE], counts=(1 * MS, 5), cpu=1)
    stream.sample(3 * MS, [KERNEL_CODE], counts=(2 * MS, 9))
    stream.sample(4 * MS, [KERNEL_CODE], counts=second_thread, tid=8)
    events = avxprof.load(stream.save(tmp_path / "data")).events
    weights = {name: list(samples.weights) for name, samples in events.items()}
    assert weights == {"time": [MS] * 4, "page-faults": [9, 5, 3]}


def test_deferred_user_frames_join_the_samples_that_wait_for_them(tmp_path):
    stream = PerfStream()
    for tid in (7, 8):
        stream.map(1, "/absent/leaf", 1 << 30, tid=tid)
        stream.map(1, "/absent/caller", 2 << 30, tid=tid)
    leaf, caller = (1 << 30) + 16, (2 << 30) + 16
    in_kernel = [KERNEL_FRAMES, KERNEL_CODE, USER_FRAMES, DEFERRED]
    stream.sample(1 * MS, [*in_kernel, 5])
    stream.sample(2 * MS, [*in_kernel, 5], tid=8)
    stream.sample(3 * MS, [*in_kernel, 5])
    stream.user_frames(4 * MS, 5, [leaf, caller])
    stream.sample(5 * MS, [*in_kernel, 6])
    stream.user_frames(6 * MS, 6, [caller])
    profile = avxprof.load(stream.save(tmp_path / "data"))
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
