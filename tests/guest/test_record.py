"""`avxprof record -a`, which tests may run only where every process is their own."""

import re
import signal
from collections import Counter, defaultdict

import avxprof
from fixtures.profiling import COUNTABLE_ENTRIES, build_awkward_entries, build_workload
from tests.avxprof.recording.runs import names, sampled_stacks
from tests.commands import wait_until

# Makes any number of threads count as too many.
_ANY_IS_MANY = "from avxprof.recording import session; session.MOST_EVENTS = 0"
RECORD_MANY = ("python3", "-c", f"{_ANY_IS_MANY}; from avxprof.cli import main; main()", "record")


def test_the_whole_system_is_reported_per_process(guest, tmp_path):
    program = guest.put(build_workload(tmp_path / "app"))
    options = ("-o", "all.profile", "--stack-bytes", 2048, "--count", f"counted@{program}")
    with guest.running(program, 600_000, "wide") as before:
        before.wait_for("\n")
        # Or it would take the emulator's time from avxprof's start-up.
        guest.ask("send_signal", before.pid, signal.SIGSTOP)
        with guest.running("avxprof", "record", "-a", *options, root=True) as recorder:
            recorder.wait_for("Ctrl-C")
            guest.ask("send_signal", before.pid, signal.SIGCONT)
            during = int(guest.run(program, 100, "count", "scalar").stdout)
            before.stop()
            output = recorder.stop()
    assert output.returncode == 0, output
    (tmp_path / "all.profile").write_bytes(guest.read("/tmp/all.profile"))
    profile = avxprof.load(tmp_path / "all.profile")

    seen = defaultdict(Counter)
    for index, stack in zip(profile.events["time"].processes, sampled_stacks(profile), strict=True):
        seen[profile.processes[index].pid][(stack.code_class, *names(stack)[:3])] += 1
    assert seen[before.pid]["ymm", "wide_loop", "calls_wide", "main"]
    assert seen[during]["scalar", "scalar_loop", "calls_scalar", "main"]
    assert not any("wide_loop" in key for key in seen[during])
    # At least one CPU was idle throughout.
    assert seen[0].total() < seen[before.pid].total() / 2
    assert profile.call_counts == {"counted": 3000}


def test_with_too_many_threads_later_children_are_sampled_and_strangers_are_not(guest, tmp_path):
    program = guest.put(build_workload(tmp_path / "app"))
    options = ("-o", "many.profile", "--stack-bytes", 2048, "--no-bursts")
    script = f"echo; kill -STOP $$; {program} 100 wide; :"
    with guest.running("sh", "-c", script) as target:
        target.wait_for("\n")
        with guest.running(*RECORD_MANY, *options, "-p", target.pid, root=True) as recorder:
            recorder.wait_for("samples every CPU")
            guest.run(program, 100, "scalar")
            guest.ask("send_signal", target.pid, signal.SIGCONT)
            assert recorder.wait().returncode == 0
        child = int(target.wait().stdout)
    (tmp_path / "many.profile").write_bytes(guest.read("/tmp/many.profile"))
    profile = avxprof.load(tmp_path / "many.profile")
    assert {process.pid for process in profile.processes} - {target.pid} == {child}
    assert ["wide_loop", "calls_wide", "main"] in [names(s)[:3] for s in sampled_stacks(profile)]


def test_with_too_many_threads_an_ordinary_user_samples_those_that_exist(guest, tmp_path):
    program = guest.put(build_workload(tmp_path / "app"))
    paranoid = "/proc/sys/kernel/perf_event_paranoid"
    options = ("-o", "own.profile", "--stack-bytes", 512, "--no-bursts", "--duration", 0.2)
    with guest.running(program, 600_000, "wide") as target:
        target.wait_for("\n")
        level = guest.read(paranoid)
        guest.write(paranoid, b"2")
        output = guest.run(*RECORD_MANY, *options, "-p", target.pid, status=None)
        guest.write(paranoid, level)
    assert "only the threads that exist now" in output.stderr and "Wrote own" in output.stderr


def test_counting_functions_that_start_with_vex_leaves_their_results_right(guest, tmp_path):
    """A uprobe on the first instruction of `straight` makes all its results wrong on Linux 6.16."""
    program = guest.put(build_awkward_entries(tmp_path / "awkward"))
    options = ("-o", "awkward.profile", "--stack-bytes", 512)
    counting = ("--count", ",".join(f"{name}@{program}" for name in COUNTABLE_ENTRIES))
    output = guest.run("avxprof", "record", *options, *counting, program, root=True)
    assert output.stdout == "0 wrong\n"
    counts = dict(re.findall(r"(\w+): (\d+) calls", output.stderr))
    assert counts == dict.fromkeys(COUNTABLE_ENTRIES, "300")


def test_no_probe_outlives_a_killed_recording_or_the_next_one(guest, tmp_path):
    def probes():
        return guest.read("/tmp/tracing/uprobe_events").decode()

    program = guest.put(build_awkward_entries(tmp_path / "awkward"))
    setup = f"""mkdir /tmp/tracing && mount -t tracefs none /tmp/tracing
        echo p:avxprof_0123abcd/p0 {program}:0 >> /tmp/tracing/uprobe_events
        echo p:anothers/probe {program}:1 >> /tmp/tracing/uprobe_events"""
    guest.run("sh", "-ec", setup, root=True)
    options = ("-o", "killed.profile", "--count", f"straight@{program}")
    with guest.running("avxprof", "record", *options, "sleep", 600, root=True) as recorder:
        recorder.wait_for("Sampling")
        assert "avxprof_" in probes() and "0123abcd" not in probes()
        recorder.stop(signal.SIGKILL)
    wait_until(lambda: "avxprof_" not in probes())
    assert "anothers/probe" in probes()


def test_the_whole_system_is_refused_to_an_ordinary_user_with_the_remedy(guest):
    output = guest.run("avxprof", "record", "-a", "-o", "refused.profile", status=125)
    assert "sysctl kernel.perf_event_paranoid=0" in output.stderr
