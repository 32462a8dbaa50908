"""What a command sees, and what is reported. QEMU is the truth."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

from fixtures.toolchain import FIXTURES, build, build_text
from tests.avxprof.running.runs import crashed, run_as, run_as_each
from tests.commands import needs_cpu, run

pytestmark = needs_cpu("avx2")

TWO_KERNELS = """\
#include <immintrin.h>
#include <stdio.h>
#define NEEDS(feature) __attribute__((target(feature), noipa))
NEEDS("avx2") int doubled(int x) {
    __m256i v = _mm256_set1_epi32(x); return _mm256_movemask_epi8(_mm256_add_epi32(v, v));
}
NEEDS("bmi2") int spread(int x) { return _pdep_u32(x, 0x55); }
NEEDS("lzcnt") int zeros(int x) { return _lzcnt_u32(x); }
NEEDS("fma") float never(float x) { return __builtin_fmaf(x, x, x); }
__attribute__((noipa)) int outer(int x) { return doubled(x) + 1; }
int main(int argc, char **argv) {
    if (argc > 1 && !__builtin_cpu_supports("avx2")) return *argv[1] - '0';
    return printf("%d %d %d\\n", outer(argc), spread(3), zeros(argc)) < 0;
}
"""


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return build_text(tmp_path_factory.mktemp("kernels") / "kernels", TWO_KERNELS, "-O2", "-g")


@pytest.fixture(scope="module", params=["-pie", "-static"])
def features(request, tmp_path_factory):
    program = tmp_path_factory.mktemp("features") / "features"
    return build(program, FIXTURES / "running/features.c", "-O2", request.param)


IN_QEMU = ["qemu64", "Conroe", "Opteron_G3", "Nehalem", "IvyBridge", "Haswell,-xsave", "EPYC"]


@pytest.fixture(scope="module")
def seen(features):
    """For each CPU, the four lines that the program printed, and the run."""
    cpus = [*IN_QEMU, "host"]
    result, runs = run_as_each(cpus, features)
    reports = re.findall(r"(?:.*\n){4}", result.stdout)
    return dict(zip(cpus, zip(reports, runs, strict=True), strict=True))


@pytest.mark.parametrize("cpu", IN_QEMU)
def test_a_program_sees_what_it_sees_in_qemu(features, seen, cpu):
    emulated = subprocess.run(
        ["qemu-x86_64", "-cpu", cpu, features], capture_output=True, text=True
    )
    printed, outcome = seen[cpu]
    # QEMU sets no bit in AT_HWCAP2.
    *lines, fsgsbase, generated = printed.splitlines()
    assert lines == emulated.stdout.splitlines()[:2]
    assert fsgsbase == f"fsgsbase: {int('fsgsbase' not in outcome['lacks'])}"
    assert generated == "generated agrees: 1"
    assert outcome["crashes"] == outcome["unchecked"] == []


def test_the_host_is_left_as_it_is(features, seen):
    assert seen["host"][0] == subprocess.check_output(features, text=True)


def test_children_read_the_cpu_in_proc():
    script = "cd /proc; grep -m1 ^flags cpuinfo; grep -m1 '^model\t' /proc/cpuinfo"
    flags, model = run_as("sandybridge", "sh", "-c", script)[0].stdout.splitlines()
    assert {"avx", "sse4_2", "lm"} <= set(flags.split())
    assert not {"avx2", "fma", "f16c", "bmi2"} & set(flags.split())
    assert model.split() == ["model", ":", "42"]


def test_the_kernel_offers_no_protection_keys_that_the_cpu_lacks():
    script = "import ctypes; print(ctypes.CDLL(None).pkey_alloc(0, 0))"
    assert run_as("haswell", sys.executable, "-c", script)[0].stdout == "-1\n"


def test_a_feature_that_the_machine_lacks_is_not_given():
    result, _ = run_as("k8", "grep", "-cw", "3dnowext", "/proc/cpuinfo", status=1)
    assert "this machine lacks 3dnow, 3dnowext" in result.stderr


def test_every_crash_is_reported_and_the_first_is_where_qemu_stops(kernels, tmp_path):
    result, outcome = run_as("ivybridge", kernels, status=132)
    assert result.stdout == subprocess.check_output(kernels, text=True)
    assert crashed(outcome) == {("doubled", "avx2"), ("spread", "bmi2")}
    assert [use["name"] for use in outcome["lzcnt"]] == ["zeros"]
    doubled = next(crash for crash in outcome["crashes"] if crash["name"] == "doubled")
    assert doubled["stack"][:3] == ["doubled", "outer", "main"]
    assert doubled["source"] == f"{kernels}.c:5"
    assert re.search(r"doubled ran avx2 at 0x\w+, .*c:5\n +called by outer < main", result.stderr)

    command = ["qemu-x86_64", "-cpu", "IvyBridge", "-strace", kernels]
    emulated = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert emulated.returncode == -signal.SIGILL
    fault = int(re.search(r"SIGILL .*si_addr=(\w+)", emulated.stderr)[1], 16)
    assert fault % 4096 == int(outcome["crashes"][0]["address"], 16) % 4096


def test_the_host_beside_an_older_cpu_gives_the_coverage(kernels):
    words = ("run", "--cpu", "nehalem", "--cpu", "host", "--format", "json", "--", kernels, "3")
    result = run("avxprof", *words, status=3)
    older, host = json.loads(result.stdout[result.stdout.index("{") :])["runs"]

    def reached(outcome):
        return {row["name"] for row in outcome["reached"] if row["object"] == str(kernels)}

    assert (older["status"], reached(older)) == (3, set())
    assert (host["status"], reached(host)) == (0, {"doubled", "spread", "zeros"})
    assert f"{kernels}: 3 reached, 1 never" in result.stderr
    assert "libc.so" not in result.stderr


def test_each_cpu_gets_its_own_traps_from_the_one_scan(kernels):
    words = ("--cpu=host", "--cpu=ivybridge", "--cpu=haswell,-bmi2", "-o", "-", kernels)
    output = run("avxprof", "run", *words, status=132).stdout
    runs = json.loads(output[output.index("{") :])["runs"]
    both = {("doubled", "avx2"), ("spread", "bmi2")}
    assert list(map(crashed, runs)) == [set(), both, {("spread", "bmi2")}]
    assert runs[0]["objects"] == runs[2]["objects"]
    assert all(outcome["seconds"] > 0 for outcome in runs)


def test_a_file_that_was_compiled_for_a_level_takes_one_line(tmp_path):
    steps = [
        f"__attribute__((noipa)) float f{n}(float x) {{ return x * x + {n}; }}" for n in range(30)
    ]
    calls = "+".join(f"f{n}(2)" for n in range(30))
    source = "\n".join([*steps, f"int main(void) {{ return {calls} < 0; }}"])
    program = build_text(tmp_path / "v3", source, "-O2", "-march=x86-64-v3")
    result, outcome = run_as("nehalem", program, status=132)
    assert len({crash["name"] for crash in outcome["crashes"]}) == 31
    assert f"{program} was compiled for x86-64-v3: 31 functions" in result.stderr
    assert len(result.stderr.splitlines()) == 2


def test_allow_files_and_sarif(kernels, tmp_path):
    allow = tmp_path / "allow"
    allow.write_text("kernels doubled avx2\r\n")
    _, outcome = run_as("ivybridge", kernels, status=132, options=("--allow", allow))
    assert crashed(outcome) == {("spread", "bmi2")}
    allow.write_text("kernels *\n")
    run_as("ivybridge", kernels, options=("--allow", allow))

    sarif = tmp_path / "run.sarif"
    words = ("run", "--cpu", "ivybridge", "--format", "sarif", "-o", sarif, "--", kernels)
    run("avxprof", *words, status=132)
    results = json.loads(sarif.read_text())["runs"][0]["results"]
    assert [result["level"] for result in results] == ["error", "error", "warning"]


@pytest.fixture(scope="module")
def probes(tmp_path_factory):
    program = tmp_path_factory.mktemp("probes") / "probes"
    return build(program, FIXTURES / "running/probes.c", "-O1", "-Wno-unused-parameter")


def in_qemu(program, *arguments):
    command = ["qemu-x86_64", "-cpu", "IvyBridge", program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=program.parent)


@pytest.mark.parametrize("way", ["jump", "skip", "jump,stack,masked", "jump,generated"])
def test_a_probe_gets_its_sigill_each_time(probes, way):
    result, outcome = run_as("ivybridge", probes, way)
    assert result.stdout == in_qemu(probes, way).stdout
    assert result.stdout == "2 signals, as from the CPU: 1, child: 0\n"
    assert [use["feature"] for use in outcome["probes"]] == ["avx2"]
    assert outcome["crashes"] == outcome["unchecked"] == []
    assert "handler recovered" in result.stderr


@pytest.mark.parametrize("way", ["report", "report,stack", "give-up"])
def test_a_handler_that_does_not_recover_hides_no_crash(probes, way):
    assert in_qemu(probes, way).returncode in (70, -signal.SIGILL)
    result, outcome = run_as("ivybridge", probes, f"{way},then-crash", status=132)
    assert result.stdout == "0 signals, as from the CPU: 1, child: 0\n"
    assert crashed(outcome) == {("attempt", "avx2"), ("unguarded", "bmi2")}


def test_a_crash_after_a_probe_is_reported(probes):
    assert in_qemu(probes, "jump,then-crash").returncode == -signal.SIGILL
    _, outcome = run_as("ivybridge", probes, "jump,then-crash", status=132)
    assert crashed(outcome) == {("unguarded", "bmi2")}


def test_a_command_that_fails_after_a_probe_may_be_a_test_harness(probes):
    result, outcome = run_as("ivybridge", "sh", "-c", f"{probes} jump; exit 9", status=9)
    assert "attempt in probes" in result.stderr and "test harness" in result.stderr
    # So that `avxscan --tested` does not take the run to have kept clear of it.
    assert ["avx2"] in [f["features"] for f in outcome["reached"] if f["name"] == "attempt"]


def test_pythons_fault_handler_is_no_probe():
    command = (sys.executable, "-X", "faulthandler", "-c", GENERATOR, VPADDD_AND_RETURN)
    result, outcome = run_as("ivybridge", *command, status=132)
    assert (outcome["status"], outcome["probes"]) == (0, [])
    assert "Fatal" not in result.stderr


def test_xgetbv_crashes_where_the_system_left_it_off(tmp_path):
    source = 'int main(void) { __asm__("xgetbv" : : "c"(0) : "eax", "edx"); return 0; }'
    program = build_text(tmp_path / "asks", source)
    assert crashed(run_as("haswell,-xsave", program, status=132)[1]) == {("main", "xsave")}


def test_libraries_that_take_turns_at_one_address(tmp_path):
    bodies = {"first": "vpaddd %ymm0, %ymm0, %ymm0", "second": "pdep %eax, %eax, %eax", "third": ""}
    for name, body in bodies.items():
        source = f'int f(void) {{ __asm__("{body}"); return {len(name)}; }}'
        build_text(tmp_path / f"{name}.so", source, "-shared", "-fPIC")
    script = """if True:
        import ctypes, _ctypes, os, shutil
        for name in ("first", "second", "third", "first"):
            shutil.copyfile(f"{name}.so", "plugin.so")
            library = ctypes.CDLL("./plugin.so")
            print(library.f())
            _ctypes.dlclose(library._handle)
        os.remove("plugin.so")"""
    result, outcome = run_as("ivybridge", sys.executable, "-c", script, status=132, cwd=tmp_path)
    assert result.stdout.split() == ["5", "6", "5", "5"]
    assert crashed(outcome) == {("f", "avx2"), ("f", "bmi2")}


GENERATOR = """if True:
    import ctypes, mmap, sys
    memory = mmap.mmap(-1, 8192, prot=7)
    memory.write(bytes.fromhex(sys.argv[1]))
    ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(memory)))()"""
VPADDD_AND_RETURN = "c5fdfec0 c3"


def test_generated_code_is_checked_or_listed_as_unchecked():
    _, short = run_as("ivybridge", sys.executable, "-c", GENERATOR, VPADDD_AND_RETURN, status=132)
    assert crashed(short) == {("[generated code]", "avx2")}
    count_down_from_a_million = "b940420f00 ffc9 75fc"
    code = count_down_from_a_million + VPADDD_AND_RETURN
    result, long = run_as("ivybridge", sys.executable, "-c", GENERATOR, code)
    assert [entry["what"].split()[:2] for entry in long["unchecked"]] == [["generated", "code"]]
    assert "nothing that was checked" in result.stderr


def test_hotspot_gets_the_same_answer():
    cpus = ("nehalem", "ivybridge", "haswell")
    result, runs = run_as_each(cpus, "java", "-XX:+PrintFlagsFinal", "-version")
    assert re.findall(r"UseAVX += (\d)", result.stdout) == ["0", "1", "2"]
    assert not any(outcome["crashes"] for outcome in runs)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (("--cpu", "ivybrige", "--", "true"), 125, "Did you mean ivybridge"),
        (("--", "true"), 125, "--cpu"),
        (("--cpu", "v2", "--", "no-such-command"), 127, "command not found"),
        (("--cpu", "v2", "--", os.devnull), 126, "not an executable file"),
        (("--cpu", "v2", "-o", __file__, "--", "true"), 125, "left as it is"),
        (("--cpu", "v2", "--", "avxprof", "run", "--cpu", "v1", "true"), 125, "only one tracer"),
    ],
)
def test_mistakes(words, status, message):
    assert message in run("avxprof", "run", *words, status=status).stderr
