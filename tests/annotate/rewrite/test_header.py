"""avxsched.h builds cleanly in every dialect, and finds a runtime from every kind of object."""

import os
import subprocess

import pytest

from fixtures.cache import CHECKOUT
from fixtures.toolchain import build_text

INCLUDE = ["-I", CHECKOUT / "avxsched"]
RUNTIME = """
#include <unistd.h>
void avxsched_enter_v1(void) { if (write(1, "<", 1) != 1) _exit(1); }
void avxsched_leave_v1(void) { if (write(1, ">", 1) != 1) _exit(1); }
"""
MARKED = """
#include <unistd.h>
#include "avxsched.h"
static int say(const char *letter, int result) { return write(1, letter, 1) == 1 ? result : -1; }
int work(void);
int work(void)
{
    int sum = AVXSCHED_CALL(say("b", AVXSCHED_CALL(say("a", 0))));
    with_avx();
    sum += say("c", 0);
    without_avx();
    return sum;
}
"""
MAIN = "int work(void);\nint main(void) { return work(); }\n"
STRICT = ["-pedantic-errors", "-Wshadow", "-Wundef", "-Wconversion", "-Wcast-qual", "-O2"]


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    return build_text(tmp_path_factory.mktemp("runtime") / "rt.so", RUNTIME, "-shared", "-fPIC")


def output(program, preload=""):
    return subprocess.check_output([program], env=os.environ | {"LD_PRELOAD": str(preload)})


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize(
    "flags",
    [
        "-std=c89 -fno-pie -no-pie",
        "-std=c89 -fPIE -pie -O0 -Wmissing-prototypes",
        "-std=c17 -masm=intel -flto -fno-pie -no-pie",
    ],
)
def test_c_programs_find_a_preloaded_runtime(tmp_path, runtime, compiler, flags):
    arguments = [*INCLUDE, *STRICT, *flags.split()]
    program = build_text(tmp_path / "main", MARKED + MAIN, *arguments, compiler=compiler)
    assert output(program) == b"abc"
    assert output(program, runtime) == b"<<a>b><c>"


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
@pytest.mark.parametrize(
    ("standard", "marks"), [("98", b"<<ab>><c>"), ("11", b"<<a>b><c>"), ("20", b"<<a>b><c>")]
)
def test_cpp_dialects_mark_the_call(tmp_path, runtime, compiler, standard, marks):
    arguments = [*INCLUDE, *STRICT, f"-std=c++{standard}", "-Wold-style-cast", "-Weffc++"]
    program = build_text(
        tmp_path / "main", MARKED + MAIN, *arguments, compiler=compiler, suffix=".cpp"
    )
    assert output(program, runtime) == marks


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_a_vector_under_a_target_attribute_needs_no_flag(tmp_path, compiler):
    source = """#include "avxsched.h"
        typedef int Vector __attribute__((vector_size(32)));
        __attribute__((target("avx"))) Vector wide();
        __attribute__((target("avx"))) int first() { return AVXSCHED_CALL(wide())[0]; }"""
    flags = [*INCLUDE, "-S"]
    assembly = build_text(tmp_path / "a", source, *flags, compiler=compiler, suffix=".cpp")
    assert "_Zcm" not in assembly.read_text(), "it passed through the comma, built without AVX"


def test_a_shared_library_finds_the_runtime(tmp_path, runtime):
    library = build_text(tmp_path / "lib.so", MARKED, *INCLUDE, "-shared", "-fPIC", "-Wl,-z,defs")
    program = build_text(tmp_path / "main", MAIN, library)
    assert (output(program), output(program, runtime)) == (b"abc", b"<<a>b><c>")


def test_a_static_program_needs_no_runtime(tmp_path):
    assert output(build_text(tmp_path / "main", MARKED + MAIN, *INCLUDE, "-static")) == b"abc"


def test_other_targets_get_the_same_code_as_without_marks(tmp_path):
    def assembly(body):
        source = f'#include "avxsched.h"\nint f(void);\nint g(void) {{ int n; {body} return n; }}'
        flags = [*INCLUDE, "--target=aarch64-linux-gnu", "-S", "-O2"]
        return build_text(tmp_path / "arm", source, *flags, compiler="clang").read_text()

    assert assembly("with_avx(); n = AVXSCHED_CALL(f()); without_avx();") == assembly("n = f();")
