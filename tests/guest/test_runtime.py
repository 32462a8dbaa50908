"""The runtime on the real scheduler."""

import json
import signal

import pytest

from avxsched.runtime.settings import linkable_object, shared_library
from tests.avxsched.programs import build_program, calls_in
from tests.commands import wait_until
from tests.guest.control import AVX_CPUS, Cgroup

PRELOAD = f"LD_PRELOAD={shared_library()}"


@pytest.fixture(scope="module")
def steps(guest, tmp_path_factory):
    output = tmp_path_factory.mktemp("runtime") / "steps"
    return guest.put(build_program(output, "steps.c", "-pthread", cpus=(0, 2)))


def test_a_pair_makes_two_system_calls(guest, specialized, steps):
    def trace(pairs):
        return calls_in(guest.run("strace", "-E", PRELOAD, steps, "pairs", pairs).stderr)

    extra = trace(100) - trace(0)
    assert extra.pop("sched_yield") == 200
    # What is left is the look for the scheduler, once a second.
    assert set(extra) == {"openat", "read", "close"} and extra["openat"] < 50


def test_a_longjmp_out_of_a_region_tells_the_scheduler(guest, specialized, steps):
    script = ("try", "enter", "jump", "end", "pairs", "1")
    trace = guest.run("strace", "-e", "sched_yield", "-E", PRELOAD, steps, *script).stderr
    assert calls_in(trace)["sched_yield"] == 4


def test_run_prefers_the_scheduler_and_leaves_the_mask_alone(guest, specialized, steps):
    result = guest.run("avxsched", "run", "--", steps, "enter", "show", "cpu", "leave")
    mask, cpu = result.stdout.split()
    assert mask == "both" and int(cpu) in AVX_CPUS
    assert "scx backend (AVX CPUs 2-3); a pair of marks costs" in result.stderr


def test_a_linked_setuid_program_uses_the_scheduler_and_no_variable(guest, specialized, tmp_path):
    program = build_program(tmp_path / "setuid", "steps.c", linkable_object(), "-pthread")
    guest.run("chmod", "4755", guest.put(program), root=True)
    env = {"AVXSCHED_BACKEND": "affinity", "AVXSCHED_AVX_CPUS": "0"}
    cpus = guest.run(program, *["enter", "cpu", "leave"] * 20, env=env).stdout.split()
    assert set(map(int, cpus)) <= AVX_CPUS


def test_bench_measures_the_scheduler(guest, specialized):
    before = specialized.snapshot()
    options = ("--backend", "scx", "--duration", 1, "--format", "json")
    (backend,) = json.loads(guest.run("avxsched", "bench", *options).stdout)["backends"]
    assert (backend["name"], set(backend["avx_cpus"])) == ("scx", AVX_CPUS)
    assert all(point["achieved_rate"] > 0 for point in backend["points"])
    assert specialized.snapshot().since(before).total().type_changes > len(backend["points"])


@pytest.mark.parametrize(
    ("script", "cpusets", "masks"),
    [
        ("pairs 1 stop show-all pairs 1 stop show-all", ["0,2", "0-3", "1-2"], ["f", "6"]),
        ("enter stop leave show-all", ["0,2", "0-3"], ["f"]),
        ("enter stop leave show-all stop show-all", ["0-3", "0-1", "0-3"], ["3", "f"]),
        ("enter stop leave show-all stop show-all", ["0-3", "1-2", "0-3"], ["6", "f"]),
        ("pin self both pairs 1 stop pairs 1 show-all", ["0-2", "0-3"], ["5"]),
    ],
)
def test_a_change_of_cpuset_reaches_a_thread_on_affinity(guest, steps, script, cpusets, masks):
    """The program stops itself at each `stop`, and gets the next cpuset."""
    affinity = ("env", PRELOAD, "AVXSCHED_BACKEND=affinity", "AVXSCHED_AVX_CPUS=2-3")
    with (
        Cgroup(guest, "cpuset", cpuset_cpus=cpusets[0]) as group,
        group.running(*affinity, steps, *script.split()) as program,
    ):
        for cpus in cpusets[1:]:
            wait_until(lambda: b") T " in guest.read(f"/proc/{program.pid}/stat"))
            group.set(cpuset_cpus=cpus)
            program.send(signal.SIGCONT)
        assert program.wait().stdout.split() == masks


def test_a_running_program_changes_backend_with_the_scheduler(guest, specialized, steps):
    # The kernel names the scheduler a little before it hands the threads over, hence the wait.
    script = """pairs 1 show dawdle-until-marked enter show leave race-until-unmarked
        await-file /tmp/started enter show cpu"""
    with (
        guest.running("env", PRELOAD, "AVXSCHED_AVX_CPUS=2", steps, *script.split()) as program,
        guest.running(
            "env", PRELOAD, steps, "pairs", 1, "show", "dawdle-until-marked"
        ) as no_fallback,
    ):
        program.wait_for("both")
        no_fallback.wait_for("both")
        specialized.stop()
        no_fallback.wait_for("scheduler: it has stopped, so marked code is not confined")
        program.wait_for("avx")
        specialized.start("--avx-cpus", "2")
        guest.write("/tmp/started", b"")
        *masks, cpu = program.wait().stdout.split()
    assert masks == ["both", "avx", "both"] and int(cpu) in AVX_CPUS
