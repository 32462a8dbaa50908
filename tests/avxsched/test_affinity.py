"""The affinity backend, judged by the masks and system calls that the kernel reports."""

import os
import re
import shutil
import signal
import subprocess

import pytest

from avxsched.runtime.settings import linkable_object, shared_library
from fixtures.cache import CHECKOUT
from fixtures.toolchain import FIXTURES, build
from tests.avxsched.programs import (
    AVX_CPU,
    ON_TWO_CPUS,
    SCALAR_CPU,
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
        ("show enter show leave show", "both avx both"),
        ("enter enter leave show leave show", "avx both"),
        ("leave show enter show leave leave enter show", "both avx avx"),
        ("enter ask-libc show leave ask-libc show", "both avx both both"),
        ("interrupt pairs 200 enter show leave show", "avx both"),
        # A program that changes its own mask.
        ("pin self scalar enter show leave show", "scalar scalar"),
        ("pin self avx enter show leave show", "avx avx"),
        ("pairs 1 pin self scalar enter show", "scalar"),
        ("enter pin self avx leave show", "avx"),
        ("enter pin self scalar show leave pin self both show enter show", "scalar both avx"),
        ("pairs 1 pin system-call avx pairs 1 show", "avx"),
        ("pairs 1 pin system-call scalar pairs 1 show", "scalar"),
        ("enter pin system-call scalar leave show pairs 1 show", "scalar scalar"),
        ("pairs 1 thread pin main-by-id scalar end enter show", "scalar"),
        ("pairs 1 thread pin main-by-handle scalar end enter show", "scalar"),
        # Threads and processes.
        ("pairs 1 thread show enter show leave show end show", "both avx both both"),
        ("pin self scalar pairs 1 thread enter show end", "scalar"),
        ("pairs 1 fork show enter show end", "both avx"),
        ("pin self avx pairs 1 show-in execl", "avx"),
        ("enter show-in-callback timer leave show-in-callback timer", "both both"),
        ("enter show-in-callback aio leave show-in-callback aio", "both both"),
        ("enter failed-exec leave show enter show", "both avx"),
    ],
)
def test_masks(steps, script, masks):
    assert execute(steps, *script.split(), env=preloaded()).stdout.split() == masks.split()


@pytest.fixture(scope="module", params=["preloaded", "-pie", "-static", "-static-pie", "both"])
def with_runtime(request, steps):
    """A program, and the environment in which its marks act."""
    if request.param == "preloaded":
        return steps, preloaded()
    flags = (linkable_object(), "-pthread", request.param.replace("both", "-no-pie"))
    program = build_program(steps.with_name(f"linked{request.param}"), "steps.c", *flags)
    return program, preloaded() if request.param == "both" else {"AVXSCHED_AVX_CPUS": AVX_CPU}


@pytest.mark.parametrize(
    "start",
    ["thread show end", "fork show end"]
    + [f"show-in {how}" for how in ("posix_spawn", "system", "popen", "vfork", "execl")],
)
def test_what_starts_inside_a_region_is_not_confined(with_runtime, start):
    program, env = with_runtime
    masks = execute(program, "enter", *start.split(), "show", "leave", "show", env=env).stdout
    assert masks.split() == (["both"] if "execl" in start else ["both", "avx", "both"])


@pytest.mark.parametrize(
    ("script", "shown"),
    [
        ("try enter enter jump end show enter show leave show", "both avx both"),
        ("enter try enter jump end show leave show", "avx both"),
        ("enter try jump end show leave show", "avx both"),
        ("try race-until-alarm end " * 40 + "show enter show leave show", "both avx both"),
        ("jump-out-of-printf", "unlocked"),
    ],
    ids=["out", "to-outer-region", "within", "out-of-a-mark", "libc-cleans-up"],
)
def test_a_longjmp_ends_the_regions_that_it_leaves(with_runtime, script, shown):
    program, env = with_runtime
    assert execute(program, *script.split(), env=env).stdout.split() == shown.split()


@pytest.mark.parametrize("linking", ["-pie", "-static"])
def test_a_fortified_longjmp_ends_a_region_of_the_first_header(tmp_path, linking):
    shutil.copy(FIXTURES / "rewrite/first_release/avxsched.h.txt", tmp_path / "avxsched.h")
    flags = ("-iquote", tmp_path, "-D_FORTIFY_SOURCE=2", linkable_object(), "-pthread", linking)
    program = build_program(tmp_path / "steps", "steps.c", *flags)
    script = ("try", "enter", "show", "jump", "end", "show")
    assert execute(program, *script, env={"AVXSCHED_AVX_CPUS": AVX_CPU}).stdout == "avx\nboth\n"


@pytest.mark.parametrize(
    ("script", "cpu", "mask"),
    [
        ("pairs 1 stop", SCALAR_CPU, "scalar"),
        ("pairs 1 stop", AVX_CPU, "avx"),
        ("enter stop leave", SCALAR_CPU, "scalar"),
    ],
)
def test_a_pin_from_another_process_holds(steps, script, cpu, mask):
    command = [*ON_TWO_CPUS, steps, *script.split(), "pairs", "2", "show"]
    with subprocess.Popen(command, env=preloaded(), text=True, stdout=subprocess.PIPE) as child:
        assert os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1])
        os.sched_setaffinity(child.pid, {cpu})
        child.send_signal(signal.SIGCONT)
        assert child.communicate()[0].split() == [mask]


def test_a_thread_that_may_use_no_avx_cpu_is_named_once(steps):
    said = execute(steps, "pin", "self", "scalar", "pairs", "3", env=preloaded()).stderr
    assert said.count("may use no AVX CPU, so its marked code is not confined") == 1


def trace_of(steps, script, env):
    return execute(steps, *script.split(), env=env, before=(*ON_TWO_CPUS, "strace")).stderr


def system_calls(steps, script, env):
    return calls_in(trace_of(steps, script, env))


def test_leaving_moves_the_thread_off_the_avx_cpu_before_it_gets_its_mask_back(steps):
    trace = trace_of(steps, "pairs 1", preloaded())
    *_, entered, left, restored = re.findall(r"sched_setaffinity\(.*\[([\d ]+)", trace)
    assert (int(entered), int(left)) == (AVX_CPU, SCALAR_CPU)
    assert {SCALAR_CPU, AVX_CPU} <= set(map(int, restored.split()))


@pytest.mark.parametrize("before", ["enter", "pin self scalar", "pin self avx"])
def test_pairs_that_move_nothing_set_no_mask(steps, before):
    calls = [system_calls(steps, f"{before} pairs {n}", preloaded()) for n in (0, 50)]
    assert calls[0]["sched_setaffinity"] == calls[1]["sched_setaffinity"]


def test_pairs_make_no_system_call_without_a_runtime(steps):
    assert system_calls(steps, "pairs 100000", {}) == system_calls(steps, "pairs 0", {})


def test_a_runtime_without_a_backend_only_looks_for_the_scheduler(steps):
    env = {"LD_PRELOAD": shared_library()}
    extra = system_calls(steps, "pairs 100000", env) - system_calls(steps, "pairs 0", env)
    assert set(extra) <= {"openat", "read", "close"}
    assert extra["openat"] < 100


def test_adaptive_stops_resumes_and_says_so(steps):
    script = "race-until-unmarked show enter show leave dawdle-until-marked enter show"
    result = execute(steps, *script.split(), env=preloaded(max_rate=50))
    assert result.stdout.split() == ["both", "both", "avx"]
    assert re.findall(r"adaptive: (\w+) migrating", result.stderr) == ["stopped", "resumed"]
    assert "its marks come too fast to pay" in result.stderr


def test_adaptive_gives_up_on_moves_that_wait(steps):
    slow = (
        *ON_TWO_CPUS,
        "strace",
        "-o",
        "/dev/null",
        "-e",
        "inject=sched_setaffinity:delay_exit=500",
    )
    result = execute(steps, "race-until-unmarked", env=preloaded(max_rate=10**6), before=slow)
    assert "its moves are slow" in result.stderr


def test_short_threads_do_not_escape_the_limit(steps):
    # Each makes 50 pairs, where a thread of its own would be allowed a burst of 60.
    # Pinned, they are as quick on a busy machine.
    script = ("pin", "self", "avx", "short-threads", "40")
    assert "too fast to pay" in execute(steps, *script, env=preloaded(max_rate=300)).stderr


def test_no_message_goes_into_a_file_that_took_the_place_of_stderr(steps, tmp_path):
    data = tmp_path / "data"
    execute(steps, "reuse-stderr", data, "race-until-unmarked", env=preloaded(max_rate=50))
    assert data.read_text() == ""


@pytest.mark.parametrize("call", ["sched_getaffinity", "sched_setaffinity"])
def test_a_refused_system_call_is_named_once(steps, call):
    refusing = (*ON_TWO_CPUS, "strace", "-o", "/dev/null", "-e", f"inject={call}:error=EPERM")
    said = execute(steps, "pairs", "3", env=preloaded(), before=refusing).stderr
    assert said.count(f"{call}: failed with errno 1, so marked code is not confined") == 1


def test_rust_can_mark_as_annotate_advises(tmp_path):
    source = """extern "C" { fn avxsched_enter_v1(); fn avxsched_leave_v1(); }
        fn show() { print!("{}", std::fs::read_to_string("/proc/self/status").unwrap()) }
        fn main() { unsafe { avxsched_enter_v1(); show(); avxsched_leave_v1(); } }"""
    rustc = ["rustc", "-C", f"link-arg={linkable_object()}", "-o", tmp_path / "program", "-"]
    subprocess.run(rustc, input=source, text=True, check=True)
    status = execute(tmp_path / "program", env=preloaded()).stdout
    assert f"Cpus_allowed_list:\t{AVX_CPU}\n" in status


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


def test_marks_call_nothing_that_uses_vector_registers(tmp_path):
    flags = ("-O2", "-D_GNU_SOURCE", "-mgeneral-regs-only", "-fno-builtin", "-r", "-nostdlib")
    in_marks = ("marks.c", "affinity.c", "adaptive.c", "files.c", "calls.c")
    sources = ["-Wno-unused-parameter", *(CHECKOUT / "avxsched/runtime" / n for n in in_marks)]
    imports = subprocess.check_output(["nm", "-uj", build(tmp_path / "o", *sources, *flags)])
    others = {name for name in imports.decode().split() if not name.startswith("avxsched_")}
    from_compiler = {"_GLOBAL_OFFSET_TABLE_", "__stack_chk_fail", "_Unwind_SetIP", "_Unwind_Resume"}
    assert others <= from_compiler
