"""`avxprof record -- COMMAND`: the workload stays its own, and every ending leaves a profile."""

import os
import pty
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import avxprof
from avxprof.recording.events import LicenseCounters
from avxprof.recording.notices import announce
from avxprof.recording.plan import Plan, RecordRequest
from tests.avxprof.recording.runs import (
    WITHOUT_PRIVILEGES,
    cpu_ticks,
    is_running,
    names,
    perf,
    record,
    recording,
    sampled_stacks,
    stacks_in,
    started,
)
from tests.commands import BIN, run, wait_until

FOREVER = 600_000
PROFILE = Path("avxprof.profile")


def test_the_profile_is_all_that_is_left_and_outlives_the_binary(workload, tmp_path, each_perf):
    copy = tmp_path / "copy"
    copy.write_bytes(workload.read_bytes())
    copy.chmod(0o755)
    result = run("avxprof", "record", "--source", "timer", "--", copy, 60, "wide", "scalar")
    copy.unlink()
    profile = avxprof.load()

    assert os.listdir() == ["avxprof.profile"]
    assert "on a timer" in result.stderr and "warning" not in result.stderr
    assert (profile.source, profile.simulated) == ("timer", False)
    assert {(p.pid, p.name) for p in profile.processes} == {(int(result.stdout), "copy")}
    for leaf, caller, code_class in (("wide", "wide", "ymm"), ("scalar", "scalar", "scalar")):
        stack = stacks_in(profile, f"{leaf}_loop")[0]
        assert names(stack)[1:3] == [f"calls_{caller}", "main"]
        assert (stack.code_class, stack.uncertain) == (code_class, False)
    assert "never_called" in {function.name for function in profile.wide_functions}
    assert not any("python" in function.object.path for function in profile.wide_functions)
    samples = profile.events["time"]
    assert samples.unit == "ns" and min(samples.cpus) >= 0 and min(samples.times) > 0
    # A period of exactly 1 ms would alias with loads of that rhythm.
    assert {round(1e9 / weight) for weight in samples.weights} == {997}


def test_streams_environment_and_status_are_the_workloads_own(workload):
    script = f"cat; env; grep ^Sig[BI] /proc/self/status; {workload} 20 wide >/dev/null; exit 7"
    options = {"input": "in\n", "text": True, "capture_output": True}
    options["env"] = {"PATH": os.environ["PATH"], "LANG": "C"}
    alone = subprocess.run(["sh", "-c", script], **options)
    recorded = subprocess.run([BIN / "avxprof", "record", "sh", "-c", script], **options)
    assert (recorded.returncode, recorded.stdout) == (7, alone.stdout)
    assert stacks_in(avxprof.load(), "wide_loop")


def test_a_crash_leaves_a_profile(workload):
    profile, _ = record("--", workload, 20, "wide", "abort", status=128 + signal.SIGABRT)
    assert stacks_in(profile, "wide_loop")


def test_duration_ends_the_command_and_what_it_leaves_behind(workload):
    result = run(
        "avxprof", "record", "--duration", 0.5, "sh", "-c", f"{workload} {FOREVER} wide; :"
    )
    assert not is_running(int(result.stdout))
    assert avxprof.load().seconds >= 0.5


def test_a_command_that_ends_before_the_duration_keeps_its_status(workload):
    record("--duration", 200, "--", "sh", "-c", f"{workload} 20 wide; exit 3", status=3)


def test_a_daemon_is_followed_for_the_duration(workload):
    daemonize = f"setsid sh -c 'while kill -0 '$$' 2>&-; do :; done; exec {workload} 50 wide' &"
    profile, _ = record("--duration", 200, "--", "sh", "-c", daemonize)
    assert len(stacks_in(profile, "wide_loop")) / profile.rate > 0.025


def test_with_no_duration_a_daemon_is_named_and_left_running(workload):
    daemonize = f"{workload} 20 wide >/dev/null; sleep 600 >&- 2>&- & echo $!"
    result = run("avxprof", "record", "sh", "-c", daemonize)
    daemon = int(result.stdout)
    assert is_running(daemon)
    os.kill(daemon, signal.SIGTERM)
    assert f"-p {daemon}" in result.stderr and "--duration" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_workload_and_leaves_a_profile(workload, number):
    def restore_sigint():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with recording(workload, FOREVER, "wide", preexec_fn=restore_sigint) as recorder:
        pid = int(recorder.stdout.readline())
        wait_until(lambda: cpu_ticks(pid) > 2)
        recorder.send_signal(number)
        assert recorder.wait() == 128 + number
    assert stacks_in(avxprof.load(), "wide_loop")


def test_ctrl_c_on_a_terminal_reaches_the_workload_once(workload):
    script = f"trap 'echo interrupted' INT; {workload} {FOREVER} wide; read -r _; exit 5"
    keyboard, terminal = pty.openpty()
    command = ("env", "--default-signal=INT", "setsid", "--ctty", BIN / "avxprof", "record")
    with started(*command, "sh", "-c", script, stdin=terminal) as recorder:
        pid = int(recorder.stdout.readline())
        wait_until(lambda: cpu_ticks(pid) > 2)
        os.write(keyboard, b"\x03")
        wait_until(PROFILE.exists)
        os.write(keyboard, b"\n")
        assert (recorder.stdout.read(), recorder.wait()) == ("interrupted\n", 5)
    os.close(keyboard)
    os.close(terminal)


def test_the_size_limit_bounds_the_kept_file_and_nothing_else(workload):
    options = ("--source", "timer", "--keep-perf-data", "raw", "--max-size", 2)
    profile, stderr = record(*options, workload, 300, "wide")
    # Less than one sample's room is left over.
    assert "size limit of 2 MB" in stderr and 0 <= (2 << 20) - Path("raw").stat().st_size < 17_000
    kept = len(perf("script", "-i", "raw", "-G", "-F", "ip").split())
    assert len(sampled_stacks(avxprof.load("raw"))) == kept
    assert sum(profile.events["time"].weights) == pytest.approx(0.3e9, rel=0.1)


def test_the_rate_with_neither_bursts_nor_the_clock(workload):
    options = ("--source=timer", "--rate=4000", "--no-bursts", "--no-clock")
    profile, _ = record(*options, workload, 100, "wide")
    assert profile.bursts is None and "--no-bursts" in profile.bursts_obstacle
    assert profile.clock is None
    assert profile.rate == pytest.approx(4000, rel=0.001)
    # The workload stops by its own CPU clock.
    assert len(sampled_stacks(profile)) == pytest.approx(400, rel=0.1)
    assert profile.cpu_seconds == pytest.approx(0.1, rel=0.1)


@pytest.mark.parametrize(("cpus", "rate"), [(32, 997), (64, 499), (256, 125)])
def test_the_default_rate_falls_with_many_cpus(monkeypatch, capsys, cpus, rate):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _pid: range(cpus))
    plan = Plan(RecordRequest(PROFILE, ["true"]), LicenseCounters({}))
    assert round(1e9 / plan.period) == rate
    announce(plan)
    assert (f"only {rate} Hz" in capsys.readouterr().err) == (cpus > 32)


@pytest.mark.parametrize(
    ("target", "rates"),
    [
        ({"pid": 1}, [199, 199]),
        ({"pid": 1, "duration": 0.2}, [997, 997]),
        ({"command": "x", "duration": 2}, [250, 250]),
        ({"command": "x"}, [997, 199]),
        ({"command": "x", "rate": 500}, [500, 500]),
    ],
)
def test_a_longer_recording_takes_fewer_samples_a_second(monkeypatch, target, rates):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _pid: {0})
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    plan = Plan(RecordRequest(PROFILE, **target), LicenseCounters({}))
    assert [round(1e9 / period) for period in (plan.period, plan.later_period)] == rates


@pytest.mark.parametrize("prefix", [(), WITHOUT_PRIVILEGES])
def test_a_command_moves_to_the_slow_timer_with_no_time_lost_or_doubled(
    workload, each_perf, prefix
):
    sooner = "from avxprof.recording import session; session.CPU_SECONDS_AT_FULL_RATE = 0.03"
    avxprof_sooner = (BIN / "python", "-c", f"{sooner}; from avxprof.cli import main; main()")
    # The second program starts after the switch, so its mappings must still be reported then.
    script = f"{workload} 600 scalar; {workload} 200 wide"
    options = ("--source=timer", "--no-bursts", "--keep-perf-data=raw")
    run(shutil.which("env"), *prefix, *avxprof_sooner, "record", *options, "sh", "-c", script)
    for profile in avxprof.load(), avxprof.load("raw"):
        (timer,) = profile.events.values()
        assert {round(1e9 / weight) for weight in timer.weights} == {997, 199}
        assert sum(timer.weights) == pytest.approx(0.8e9, rel=0.1)
        assert names(stacks_in(profile, "wide_loop")[0])[1] == "calls_wide"
