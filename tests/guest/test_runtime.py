"""The runtime on the real scheduler."""

import json

import pytest

from avxsched.runtime.settings import linkable_object, shared_library
from tests.avxsched.programs import build_program, calls_in
from tests.guest.control import AVX_CPUS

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


def test_a_running_program_changes_backend_with_the_scheduler(guest, specialized, steps):
    # The kernel names the scheduler a little before it hands the threads over, hence the wait.
    script = """pairs 1 show dawdle-until-marked show race-until-unmarked
        await-file /tmp/started enter show cpu"""
    with guest.running("env", PRELOAD, "AVXSCHED_AVX_CPUS=2", steps, *script.split()) as program:
        program.wait_for("both")
        specialized.stop()
        program.wait_for("scalar")
        specialized.start("--avx-cpus", "2")
        guest.write("/tmp/started", b"")
        *masks, cpu = program.wait().stdout.split()
    assert masks == ["both", "scalar", "both"] and int(cpu) in AVX_CPUS
