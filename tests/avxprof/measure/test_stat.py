import json
import signal
import subprocess
import sys

import pytest
from pytest import approx

from avxkit.host.processes import descendants
from avxprof.measure.stat import parse_counts
from avxprof.reports.stat import as_text
from fixtures.simulated_pmu import simulated_pmu
from tests.avxprof.recording.runs import is_running, started
from tests.commands import BIN, run, wait_until

BURN = "import time\nwhile time.process_time() < 0.2: pass\nprint('done')"
SKYLAKE = """\
# started on Mon Jan  5 10:00:00 2026

2000,00;msec;task-clock;2000000000;100,00;0,998;CPUs utilized
100000000;;throttle;2000000000;100,00;50,000;M/sec
2500000000;;lvl0;2000000000;100,00;1,250;G/sec
2000000000;;lvl1;2000000000;100,00;1,000;G/sec
500000000;;lvl2;2000000000;100,00;250,000;M/sec
"""
HYBRID_UNPRIVILEGED = """\
1000.00;msec;task-clock:u;1000000000;100.00;0.998;CPUs utilized
3000000000;;cpu_core/cycles/u;750000000;75.00;;
500000000;;cpu_atom/cycles/u;250000000;25.00;;
"""


def stat(*arguments, **options):
    return json.loads(run("avxprof", "stat", "--format=json", *arguments, **options).stdout)


def test_shares_and_frequency_follow_from_the_counts():
    assert [" ".join(line.split()) for line in as_text(parse_counts(SKYLAKE, 3)).splitlines()] == [
        "CPU time 2.000 s in 3.000 s",
        "effective frequency 2.50 GHz",
        "license 0 50.0% of the cycles",
        "license 1 40.0% of the cycles",
        "license 2 10.0% of the cycles",
        "throttled 2.0% of the cycles",
    ]


def test_both_kinds_of_core_add_up_and_user_cycles_give_a_lower_bound():
    counts = parse_counts(HYBRID_UNPRIVILEGED, 1)
    assert (counts.ghz, counts.share("lvl1")) == (3.5, None)
    assert "lower bound" in as_text(counts)


def test_an_unsupported_event_is_not_zero():
    text = "1.50;msec;task-clock;1500000;100.00;;\n<not supported>;;cycles;0;100.00;;\n"
    assert parse_counts(text, 1).cycles is None
    assert "counts no cycles" in as_text(parse_counts(text, 1))


def test_the_simulated_pmu_counts_every_level_alike(tmp_path):
    result = stat("--", sys.executable, "-c", BURN, env=simulated_pmu(tmp_path))
    assert result["simulated"]
    assert result["cpu_seconds"] > 0.19
    assert list(result["share"].values()) == approx([1 / 3] * 4, abs=0.02)


def test_ice_lake_has_no_throttle_share(tmp_path):
    output = run("avxprof", "stat", "true", env=simulated_pmu(tmp_path, "GenuineIntel-6-6A-6"))
    assert "throttled not available Simulated" in " ".join(output.stdout.split())


def test_without_counters_it_says_why():
    result = run("avxprof", "stat", "true", env={"PERF_CPUID": "AuthenticAMD-25-11-1"})
    assert "has no license counters" in " ".join(result.stdout.split())


@pytest.mark.parametrize(("script", "status"), [("exit 7", 7), ("kill -ABRT $$", 134)])
def test_the_commands_status_is_passed_on_with_the_counts(script, status):
    assert stat("--duration", 200, "sh", "-c", f"echo noise; {script}", status=status)["seconds"]


def test_the_cpu_time_is_what_the_command_and_its_child_say_they_took():
    burn = f"{BURN}\nprint(time.process_time())"
    result = run(
        "avxprof", "stat", "--format=json", "sh", "-c", '"$@"; :', "-", sys.executable, "-c", burn
    )
    own = float(result.stderr.split()[-1])
    assert own <= json.loads(result.stdout)["cpu_seconds"] < own + 0.05


@pytest.mark.parametrize("ending", ["wait", "exit"])
def test_duration_ends_the_children_too(ending):
    script = f"setsid sleep 600 >&- 2>&- & echo $!; {ending}"
    result = run("avxprof", "stat", "--format=json", "--duration", 1, "sh", "-c", script)
    assert not is_running(int(result.stderr))
    assert json.loads(result.stdout)["seconds"] >= 1


def test_attaching_ends_when_the_process_does():
    with (
        started("cat", stdin=subprocess.PIPE) as target,
        started(BIN / "avxprof", "stat", "-p", target.pid) as counter,
    ):
        assert counter.stderr.readline().startswith("Counting")
        target.stdin.close()
        assert counter.stdout.read().startswith("CPU time") and counter.wait() == 0


def test_attaching_counts_the_children():
    with subprocess.Popen(["timeout", "60", "sh", "-c", "while :; do :; done"]) as parent:
        try:
            wait_until(lambda: descendants(parent.pid))
            assert stat("--duration", 0.3, "-p", parent.pid)["cpu_seconds"] > 0
        finally:
            parent.terminate()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_workload_and_keeps_the_counts(stop):
    command = [BIN / "avxprof", "stat", "--", "sh", "-c", "echo ready; exec sleep 60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stderr.readline() == b"ready\n"
        process.send_signal(stop)
        assert process.communicate()[0].startswith(b"CPU time")
    assert process.returncode == 128 + stop


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 125, "exactly one of"),
        (["--", "no-such-program"], 127, "not found"),
        (["--", "/etc/passwd"], 126, "Permission denied"),
        (["-p", 2**22 + 1], 125, "no process"),
    ],
)
def test_bad_usage(arguments, status, message):
    assert message in run("avxprof", "stat", *arguments, status=status).stderr
