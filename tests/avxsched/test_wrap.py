"""--wrap, judged by library functions that check their own arguments and affinity."""

import os

import pytest

from fixtures.toolchain import build
from tests.avxsched.programs import SIGNATURES, build_program, build_signatures, execute, preloaded
from tests.commands import needs_two_cpus

pytestmark = needs_two_cpus


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("wrap")


@pytest.fixture(scope="module")
def library(folder):
    return build_signatures(folder)


@pytest.fixture(scope="module")
def caller(folder, library):
    return build_program(folder / "caller", "caller.c", *library)


@pytest.fixture(scope="module")
def call_count(caller):
    marked, unmarked, _ = counts(caller, env={})[0]
    assert marked == 0 and unmarked > 50
    return unmarked


def counts(*command, env):
    """For each line printed: marked calls, unmarked calls, and whether the mark was left on."""
    return [
        tuple(map(int, line.split())) for line in execute(*command, env=env).stdout.splitlines()
    ]


@pytest.mark.parametrize(
    "flags",
    ["-Wl,-z,lazy", "-Wl,-z,now,-z,relro", "-fno-plt", "-fno-pie -no-pie", "-Wl,-z,norelro"],
)
def test_every_signature_under_every_binding(folder, library, call_count, flags):
    program = build_program(folder / "bound", "caller.c", *flags.split(), *library)
    assert counts(program, env=preloaded(SIGNATURES)) == [(call_count, 0, 0)]


def test_a_library_with_the_old_hash_table_in_its_code_segment(tmp_path, call_count):
    library = build_signatures(tmp_path, "-Wl,--hash-style=sysv,-z,noseparate-code")
    program = build_program(tmp_path / "caller", "caller.c", *library)
    assert counts(program, env=preloaded(SIGNATURES)) == [(call_count, 0, 0)]


def test_registers_survive_the_search_for_a_scheduler_and_a_report(caller, call_count):
    env = preloaded(SIGNATURES, max_rate=10**9) | {"AVXSCHED_BACKEND": "auto"}
    ((marked, unmarked, _),) = counts(caller, env=env)
    assert marked + unmarked == call_count


def test_registers_survive_a_clock_gettime_that_another_library_replaces(
    tmp_path, caller, call_count
):
    source = tmp_path / "clock.c"
    source.write_text("int clock_gettime(void) { __builtin_trap(); }")
    env = preloaded(SIGNATURES)
    env["LD_PRELOAD"] += f":{build(tmp_path / 'clock.so', source, '-shared')}"
    assert counts(caller, env=env) == [(call_count, 0, 0)]


def test_only_the_named_functions_are_marked(caller, call_count):
    assert counts(caller, env=preloaded("floating,versioned")) == [(3, call_count - 3, 0)]


def test_functions_that_the_runtime_itself_uses(caller, call_count):
    names = "syscall,clock_gettime,__errno_location,strcmp,memcpy,malloc,mprotect,printf"
    assert counts(caller, env=preloaded(f"{names},{SIGNATURES}")) == [(call_count, 0, 0)]


def test_a_longjmp_ends_the_mark_and_later_calls_get_theirs(caller, call_count):
    assert counts(caller, "longjmp", env=preloaded(SIGNATURES)) == [(call_count + 100, 0, 0)]


@pytest.fixture(scope="module")
def plugin_host(folder, library):
    build_program(folder / "libcaller.so", "caller.c", "-shared", "-fPIC", "-DPLUGIN", *library)
    return build_program(folder / "host", "plugin_host.c", "-ldl", "-Wl,-rpath,$ORIGIN")


@pytest.mark.parametrize(
    "mode", [os.RTLD_LAZY, os.RTLD_NOW | os.RTLD_GLOBAL, os.RTLD_NOW | os.RTLD_DEEPBIND]
)
def test_plugins_their_constructors_and_dlsym(plugin_host, call_count, mode):
    lines = counts(plugin_host, str(mode), env=preloaded(SIGNATURES))
    assert lines == [(call_count + 2, 0, 0)] * 2


@pytest.fixture(scope="module", params=["-shared-libgcc", "-static-libgcc -static-libstdc++"])
def unwinding(request, folder, library):
    flags = (*request.param.split(), "-pthread", *library)
    return build_program(folder / "unwinding", "unwinding.cpp", *flags, compiler="g++")


@pytest.mark.parametrize("scenario", ["exceptions", "coroutines", "longjmp"])
def test_leaving_a_call_sideways_unmarks(unwinding, scenario):
    assert execute(unwinding, scenario, env=preloaded("call_back")).stdout == "done\n"


@pytest.mark.parametrize("unwinding", ["-shared-libgcc"], indirect=True)
def test_thread_exit_unwinds_through_a_call(unwinding):
    assert execute(unwinding, "thread-exit", env=preloaded("call_back")).stdout == "done\n"
