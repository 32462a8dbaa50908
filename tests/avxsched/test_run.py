"""`avxsched run` as a user meets it."""

import os
import re
import shutil
import signal
import subprocess

import pytest

from avxsched.runtime.settings import _preloading, shared_library
from tests.avxsched.programs import AVX_CPU, SCALAR_CPU, build_program, execute
from tests.commands import BIN, needs_two_cpus, run

pytestmark = needs_two_cpus
RUN = ("avxsched", "run", "--backend", "affinity", "--avx-cpus", AVX_CPU)


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    return build_program(tmp_path_factory.mktemp("run") / "steps", "steps.c", "-pthread")


def test_marks_act_and_the_backend_and_cost_are_named(steps):
    result = run(*RUN, "--", steps, "enter", "show", "leave", "show")
    assert result.stdout.split() == ["avx", "both"]
    line = rf"affinity backend \(AVX CPUs {AVX_CPU}\); a pair of marks costs [\d.]+ [mun]s"
    assert re.search(line, result.stderr)
    assert "no marks" not in result.stderr


@pytest.mark.parametrize("flag", [(), ("--adaptive",)])
def test_adaptive_reaches_the_runtime(flag):
    result = run(*RUN, *flag, "--", "printenv", "AVXSCHED_MAX_RATE")
    assert f"stops migrating above {int(result.stdout)} pairs a second" in result.stderr


def test_fast_marks_are_given_up_by_default_with_a_reason(steps):
    assert "so its marked code runs anywhere" in run(*RUN, steps, "race-until-unmarked").stderr


def test_no_adaptive_forces_every_move(steps):
    result = run(*RUN, "--no-adaptive", steps, "short-threads", 10)
    assert result.stdout == "500\n" and "migrating" not in result.stderr


def test_it_stays_inside_the_mask_it_was_given(steps):
    def pin():
        os.sched_setaffinity(0, {SCALAR_CPU})

    result = run(*RUN, "--", steps, "enter", "show", preexec_fn=pin)
    assert result.stdout == "scalar\n"
    assert "marks will move nothing" in result.stderr


def test_the_workload_keeps_its_arguments_input_and_status():
    script = 'read line; echo "$line $1"; exit 7'
    result = run(*RUN, "sh", "-c", script, "-", "--help", input="in\n", status=7)
    assert result.stdout == "in --help\n"
    assert "has no marks" in result.stderr


def test_signals_that_python_ignores_end_the_workload():
    run(*RUN, "--", "sh", "-c", "kill -PIPE $$", status=-signal.SIGPIPE)


def test_only_the_runtime_is_added_to_the_environment():
    given = {b"PATH": b"/usr/bin:/bin", b"LD_PRELOAD": b"libm.so.6", b"ODD": b"\xff=x"}
    stale = {b"AVXSCHED_WRAP": b"puts"}
    command = [BIN / RUN[0], *map(str, RUN[1:]), "--no-adaptive", "env"]
    lines = subprocess.run(command, env=given | stale, capture_output=True).stdout.splitlines()
    assert dict(line.split(b"=", 1) for line in lines) == given | {
        b"LD_PRELOAD": b"libm.so.6:" + bytes(shared_library()),
        b"AVXSCHED_BACKEND": b"affinity",
        b"AVXSCHED_AVX_CPUS": b"%d" % AVX_CPU,
    }


def test_the_runtime_loads_from_a_path_with_a_space(steps, tmp_path):
    library = tmp_path / "my tools" / shared_library().name
    library.parent.mkdir()
    shutil.copy(shared_library(), library)
    env = _preloading(library, {}) | {"AVXSCHED_AVX_CPUS": AVX_CPU}
    assert execute(steps, "enter", "show", env=env).stdout == "avx\n"


@pytest.mark.parametrize(
    ("source", "launcher"),
    [("", ["env"]), ('const char *__asan_default_options(void) { return ""; }', [])],
    ids=["as-a-child", "with-its-own-options"],
)
def test_a_program_built_with_asan_starts(tmp_path, source, launcher):
    (tmp_path / "more.c").write_text(source)
    flags = (tmp_path / "more.c", "-pthread", "-fsanitize=address")
    program = build_program(tmp_path / "steps", "steps.c", *flags)
    script = "enter show thread show end leave show"
    assert run(*RUN, "--", *launcher, program, *script.split()).stdout.split() == [
        "avx",
        "both",
        "both",
    ]


def test_a_system_call_filter_that_kills_marks_is_named_with_its_remedy():
    killing = ("strace", "-f", "-o", "/dev/null", "-e", "inject=sched_setaffinity:signal=SYS")
    command = [*killing, BIN / RUN[0], *map(str, RUN[1:]), "true"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 125 and "SystemCallFilter=" in result.stderr


def test_a_misspelled_function_is_named_once():
    result = run(*RUN, "--wrap", "puts, putz", "--", "sh", "-c", "/bin/true; /bin/true")
    assert re.findall(r"avxsched: (\w+): no library", result.stderr) == ["putz"]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("-- no-such-command", 127, "command not found"),
        ("-- ./text", 126, "not an executable file"),
        ("-- ./folder", 126, "not an executable file"),
        ("-- ./orphan", 127, "interpreter was not found"),
        ("-- ./setuid", 125, "is setuid"),
        ("", 125, "Missing argument"),
        ("--avx-cpus 8000 -- true", 125, "choose among"),
        ("--avx-cpus one -- true", 125, "not a CPU list"),
        ("--wrap vfork -- true", 125, "returns twice"),
        ("--wrap puts,,putc -- true", 125, "not a symbol"),
    ],
)
def test_refusals(tmp_path, arguments, status, cause):
    (tmp_path / "text").write_text("")
    (tmp_path / "folder").mkdir()
    (tmp_path / "orphan").write_text("#!/no/such/shell\n")
    (tmp_path / "orphan").chmod(0o755)
    shutil.copy("/bin/true", tmp_path / "setuid")
    (tmp_path / "setuid").chmod(0o4755)
    assert cause in run("avxsched", "run", *arguments.split(), status=status, cwd=tmp_path).stderr


@pytest.mark.parametrize("flag", ["-static", "-static-pie"])
def test_a_static_program_is_refused_and_the_advice_works(tmp_path, flag):
    runtime = run("avxsched", "--runtime-object").stdout.strip()
    program = build_program(tmp_path / "steps", "steps.c", runtime, "-pthread", flag)
    assert "--runtime-object" in run(*RUN, "--", program, status=125).stderr
    result = execute(program, "enter", "show", "leave", "show", env={"AVXSCHED_AVX_CPUS": AVX_CPU})
    assert result.stdout.split() == ["avx", "both"]
