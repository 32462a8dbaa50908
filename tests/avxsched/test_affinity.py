"""The affinity backend, judged by the masks and system calls that the kernel reports."""

import re
import subprocess

import pytest

from avxsched.runtime.settings import linkable_object, shared_library
from tests.avxsched.programs import (
    ON_TWO_CPUS,
    build_program,
    calls_in,
    execute,
    preloaded,
)
from tests.commands import needs_two_cpus

pytestmark = needs_two_cpus


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    return build_program(tmp_path_factory.mktemp("steps") / "steps", "steps.c", "-pthread")


@pytest.mark.parametrize(
    ("script", "masks"),
    [
        ("show enter show leave show", "both avx scalar"),
        ("enter enter leave show leave show", "avx scalar"),
        ("leave show enter show leave leave enter show", "both avx avx"),
        ("enter ask-libc show leave ask-libc show", "both avx both scalar"),
        ("interrupt pairs 200 enter show leave show", "avx scalar"),
        # A program that changes its own mask.
        ("pin self scalar enter show leave show", "scalar scalar"),
        ("pin self avx enter show leave show", "avx avx"),
        ("pairs 1 pin self scalar enter show", "scalar"),
        ("enter pin self avx leave show", "avx"),
        ("enter pin self scalar show leave pin self both show enter show", "scalar scalar avx"),
        ("pairs 1 pin system-call avx pairs 1 show", "avx"),
        ("pairs 1 thread pin main-by-id scalar end enter show", "scalar"),
        ("pairs 1 thread pin main-by-handle scalar end enter show", "scalar"),
        # Threads and processes.
        ("pairs 1 thread show enter show leave show end show", "both avx scalar scalar"),
        ("enter thread show pairs 1 show end show", "both scalar avx"),
        ("pin self scalar pairs 1 thread enter show end", "scalar"),
        ("enter fork show leave show end show", "avx scalar avx"),
        ("pairs 1 fork show enter show end", "scalar avx"),
        ("enter show-in execl", "both"),
        ("enter show-in posix_spawn show", "both avx"),
        ("pairs 1 show-in system show", "both scalar"),
        ("pairs 1 " + "show-in vfork " * 20 + "show enter show", "both " * 20 + "scalar avx"),
        ("pin self avx pairs 1 show-in execl", "avx"),
        ("enter failed-exec leave show enter show", "scalar avx"),
    ],
)
def test_masks(steps, script, masks):
    assert execute(steps, *script.split(), env=preloaded()).stdout.split() == masks.split()


def system_calls(steps, script, env):
    trace = execute(steps, *script.split(), env=env, before=(*ON_TWO_CPUS, "strace")).stderr
    return calls_in(trace)


@pytest.mark.parametrize(
    ("script", "changes"),
    [("pairs 50", 100), ("enter pairs 50 leave", 2), ("pin self scalar pairs 50", 1)],
)
def test_redundant_changes_are_skipped(steps, script, changes):
    assert system_calls(steps, script, preloaded())["sched_setaffinity"] == changes


def test_pairs_make_no_system_call_without_a_runtime(steps):
    assert system_calls(steps, "pairs 100000", {}) == system_calls(steps, "pairs 0", {})


def test_a_runtime_without_a_backend_only_looks_for_the_scheduler(steps):
    env = {"LD_PRELOAD": shared_library()}
    extra = system_calls(steps, "pairs 100000", env) - system_calls(steps, "pairs 0", env)
    assert set(extra) <= {"openat", "read", "close"}
    assert extra["openat"] < 100


def test_adaptive_stops_resumes_and_says_so(steps):
    script = "race-until-unmarked show enter show leave dawdle-until-marked show"
    result = execute(steps, *script.split(), env=preloaded(max_rate=50))
    assert result.stdout.split() == ["both", "both", "scalar"]
    assert re.findall(r"adaptive: (\w+) migrating", result.stderr) == ["stopped", "resumed"]


def test_no_message_goes_into_a_file_that_took_the_place_of_stderr(steps, tmp_path):
    data = tmp_path / "data"
    execute(steps, "reuse-stderr", data, "race-until-unmarked", env=preloaded(max_rate=50))
    assert data.read_text() == ""


@pytest.mark.parametrize("call", ["sched_getaffinity", "sched_setaffinity"])
def test_a_refused_system_call_is_named_once(steps, call):
    refusing = (*ON_TWO_CPUS, "strace", "-o", "/dev/null", "-e", f"inject={call}:error=EPERM")
    said = execute(steps, "pairs", "3", env=preloaded(), before=refusing).stderr
    assert said.count(f"{call}: failed with errno 1, so marked code is not confined") == 1


def test_a_program_that_is_not_position_independent_finds_the_runtime(tmp_path):
    program = build_program(tmp_path / "steps", "steps.c", "-pthread", "-no-pie", "-fno-pie")
    assert execute(program, "enter", "show", env=preloaded()).stdout == "avx\n"


@pytest.mark.parametrize(
    "variable",
    [f"AVXSCHED_AVX_CPUS={text}" for text in ("x", "1-", "3-1", "1,,2", "1023", "1024", "1;2")]
    + ["AVXSCHED_BACKEND=fast", "AVXSCHED_MAX_RATE=-1"],
)
def test_a_bad_variable_is_named_and_changes_nothing(steps, variable):
    name, value = variable.split("=")
    result = execute(steps, "enter", "show", env={"LD_PRELOAD": shared_library(), name: value})
    assert result.stdout == "both\n"
    assert result.stderr.startswith(f"avxsched: {name}: ")


def test_marks_call_nothing_that_uses_vector_registers():
    imports = subprocess.check_output(["nm", "-uj", linkable_object()], text=True).split()
    at_start_up = {"secure_getenv", "strcmp", "strtoull", "__isoc23_strtoull", "sysconf"}
    in_marks = {"syscall", "clock_gettime", "pthread_self", "__errno_location"}
    from_compiler = {"_GLOBAL_OFFSET_TABLE_", "__stack_chk_fail"}
    assert set(imports) <= at_start_up | in_marks | from_compiler
