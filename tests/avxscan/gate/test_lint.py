"""The lint rules, on what gcc and clang emit and on assembly."""

import re
import subprocess
from pathlib import Path

import pytest

import avxscan
from avxprof.native import Module
from fixtures.toolchain import build
from tests.avxscan.samples import library, program, scan_json
from tests.commands import run

SOURCES = Path(__file__).parent / "lint"
RULES = {"spin": "spin-without-pause", "yield": "yield-loop", "dirty": "missing-vzeroupper"}
COPY = "vmovups (%rsi), %ymm1; vmovups %ymm1, (%rdi)"


def found_rules(binary):
    return {(f.function.name, f.rule) for f in avxscan.scan(binary, deps=False, lint=True).findings}


def expected_rules(source):
    named = re.findall(r" ((spin|yield|dirty)_\w+)\(", source.read_text())
    return {(name, RULES[prefix]) for name, prefix in named}


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("flags", ["-O2 -shared -fPIC", "-O2 -shared -fPIC -fno-plt"])
def test_waiting_loops(tmp_path, compiler, flags):
    source = SOURCES / "waits.c"
    binary = build(tmp_path / "waits", source, *flags.split(), compiler=compiler)
    assert found_rules(binary) == expected_rules(source)


def test_waiting_loops_in_cxx(tmp_path):
    source = SOURCES / "waits.cc"
    flags = ("-std=c++20", "-O2", "-shared", "-fPIC")
    binary = build(tmp_path / "waits", source, *flags, compiler="g++")
    assert found_rules(binary) == expected_rules(source)


def test_waiting_loops_in_rust(tmp_path):
    source = SOURCES / "waits.rs"
    command = ["rustc", "-O", "--crate-type=cdylib", "-Cstrip=debuginfo", "-o", "waits", source]
    subprocess.run(command, check=True, cwd=tmp_path)
    own = {hit for hit in found_rules(tmp_path / "waits") if hit[0] in source.read_text()}
    assert own == expected_rules(source)


def test_a_yield_whose_address_is_kept_in_a_register(tmp_path):
    functions = {
        "sched_yield": "mov $24, %eax; syscall",
        "wait": "lea sched_yield(%rip), %r14; 1: call *%r14; cmpb $0, (%rbx); je 1b",
    }
    binary = library(tmp_path / "libx.so", functions, hidden=True)
    assert found_rules(binary) == {("wait", "yield-loop")}


@pytest.mark.parametrize("flags", ["-O0 -shared -fPIC", "-O2 -c"])
def test_waiting_loops_in_other_builds(tmp_path, flags):
    source = SOURCES / "waits.c"
    found = found_rules(build(tmp_path / "waits", source, *flags.split()))
    assert {("spin_cas", RULES["spin"]), ("yield_on_flag", RULES["yield"])} <= found
    assert found <= expected_rules(source)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_compiled_vector_code(tmp_path, compiler):
    source, flags = SOURCES / "vectors.c", ["-O2", "-shared", "-fPIC", "-mavx512f"]
    assert found_rules(build(tmp_path / "clean", source, *flags, compiler=compiler)) == set()
    dirty = build(tmp_path / "dirty", source, *flags, "-mno-vzeroupper", compiler=compiler)
    assert found_rules(dirty) == expected_rules(source)


def test_assembly(tmp_path):
    functions = {
        "high_registers": "vmovups (%rsi), %zmm16; vmovups %zmm16, (%rdi); addps %xmm0, %xmm1",
        "sse_after": f"{COPY}; addps %xmm2, %xmm3; mulps %xmm2, %xmm3; vzeroupper",
        "sse_next_turn": f"1: addps %xmm2, %xmm3; {COPY}; dec %edx; jnz 1b; vzeroupper",
        "sse_before": f"addps %xmm2, %xmm3; {COPY}; vzeroupper",
        "sse_when_clean": f"{COPY}; vzeroupper; addps %xmm2, %xmm3",
        "unread_but_no_argument": "vmovups (%rsi), %ymm0; call puts@PLT; vzeroupper",
        "jump_table_case": f"jmp *%rax; ud2; {COPY}",
        "ones_are_no_argument": "vpcmpeqd %ymm1, %ymm1, %ymm1; vmovups %ymm1, (%rdi)",
    }
    assert found_rules(library(tmp_path / "libx.so", functions)) == {
        ("sse_after", "sse-after-avx"),
        ("sse_next_turn", "sse-after-avx"),
        ("unread_but_no_argument", "missing-vzeroupper"),
        ("jump_table_case", "missing-vzeroupper"),
        ("ones_are_no_argument", "missing-vzeroupper"),
    }


def test_calls_within_the_file_are_followed(tmp_path):
    functions = {
        "helper": COPY,
        "cleaner": "vzeroupper",
        "old_code": "addps %xmm0, %xmm1",
        "cleans_after_helper": "call helper; vzeroupper",
        "forgets_after_helper": "vzeroupper; call helper",
        "jumps_to_cleaner": f"{COPY}; jmp cleaner",
        "returns_two_vectors": "vmovups (%rsi), %ymm4; vmovups 32(%rsi), %ymm5",
        "reads_its_callers_vector": "vpaddd %ymm12, %ymm13, %ymm1; vmovups %ymm1, (%rdi)",
        "jumps_clean_to_helper": f"{COPY}; vzeroupper; jmp helper",
        "calls_old_code": f"{COPY}; call old_code; vzeroupper",
    }
    assert found_rules(library(tmp_path / "libx.so", functions, hidden=True)) == {
        ("forgets_after_helper", "missing-vzeroupper"),
        ("calls_old_code", "missing-vzeroupper"),
    }
    assert ("helper", "missing-vzeroupper") in found_rules(
        library(tmp_path / "libx.so", functions, "-Wl,-Bsymbolic")
    )


def test_a_finding_points_at_the_return_and_can_be_allowed(tmp_path):
    lib = library(tmp_path / "libx.so", {"copy": COPY})
    document = scan_json(lib, "--lint", status=1)
    (function,), (finding,) = document["functions"], document["findings"]
    assert int(finding["address"], 16) == int(function["address"], 16) + function["size"] - 1
    assert "put vzeroupper before" in run("avxscan", lib, "--lint", status=1).stdout
    (tmp_path / "allow").write_text("* *")
    run("avxscan", lib, "--lint", "--allow", tmp_path / "allow", status=1)
    run("avxscan", lib, "--lint", "--write-allow", tmp_path / "allow")


def test_a_program_does_not_fail_for_its_c_library(tmp_path):
    assert "libc.so.6" in run("avxscan", program(tmp_path / "app"), "--lint").stderr


def test_profiles_learn_the_extent_of_a_spin_loop(tmp_path):
    lib = library(
        tmp_path / "libx.so", {"wait": "nop; 1: movl (%rdi), %eax; test %eax, %eax; jz 1b"}
    )
    header = subprocess.check_output(["objdump", "-dF", lib], text=True)
    start = int(re.search(r"<wait> \(File Offset: (\w+)\)", header)[1], 16)
    locations = Module(lib, None).locate([start + offset for offset in (0, 1, 3, 5, 7)])
    assert [spin for *_, spin in locations] == [None, *["spin-without-pause"] * 3, None]


def test_ymm0_as_an_argument_and_as_a_result(tmp_path):
    functions = {
        "takes": "movd %edi, %xmm1; vpslld %xmm1, %ymm0, %ymm0",
        "loads_too_much": f"{COPY}; vmovups 32(%rsi), %ymm0",
        "returns_a_load": "vmovups (%rdi), %ymm0",
    }
    assert found_rules(library(tmp_path / "libx.so", functions)) == {
        ("takes", "sse-after-avx"),
        ("loads_too_much", "missing-vzeroupper"),
    }


def test_a_compare_and_swap_retry_is_no_spin(tmp_path):
    drain = """1: mov (%rdi), %eax; mov 4(%rdi), %edx; mov %edx, %ecx; sub %eax, %ecx
        cmp $256, %ecx; ja 1b; lock cmpxchg %edx, (%rdi); jne 1b"""
    assert found_rules(library(tmp_path / "libx.so", {"drain": drain})) == set()
