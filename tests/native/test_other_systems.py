"""PE and Mach-O files, against llvm-objdump."""

import contextlib
import random
import struct
import subprocess

import pytest

import avxscan
from avxkit.binary.native import FEATURES, CodeFile, CodeFileError
from fixtures.toolchain import build_text
from tests.avxscan.samples import scan_json
from tests.native.assembly import YMM, ZMM, counts, scan, totals
from tests.native.other_systems import KERNELS, MINGW, compiled, linked, swept, universal

SYSTEMS = ["pe", "macho"]


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("systems")
    return {system: linked(folder / f"{system}.dll", KERNELS, system) for system in SYSTEMS}


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_library(libraries, system):
    result = scan(path := libraries[system])
    assert (CodeFile(path).format, CodeFile(path).kind, result.undecoded_bytes) == (
        system,
        "shared",
        0,
    )
    assert totals(result) == swept(path) == (12, 3)
    assert counts(result)["choose"][0] == 12


@pytest.mark.parametrize("system", SYSTEMS)
def test_an_object_and_a_static_library(tmp_path, system):
    code = compiled(tmp_path / "kernels.o", KERNELS, system)
    subprocess.run(["ar", "rcS", tmp_path / "lib.a", code], check=True)
    for path in (code, tmp_path / "lib.a"):
        assert (CodeFile(path).format, counts(scan(path))) == (
            system,
            {"choose": (12, 0), "hidden": (0, 3)},
        )


def test_a_program_from_mingw(tmp_path):
    source = f"{KERNELS} int main(int count, char **words) {{ choose((Ymm *)words, count); }}"
    full = build_text(tmp_path / "a.exe", source, "-O2", "-fno-inline", compiler=MINGW)
    assert counts(scan(full)) == {"choose": (12, 0), "hidden": (0, 3)}
    assert "KERNEL32.dll" in CodeFile(full).needed and "VirtualQuery" in CodeFile(full).imports()
    subprocess.run(["x86_64-w64-mingw32-strip", full], check=True)
    assert (totals(scan(full)), scan(full).undecoded_bytes) == (swept(full), 0)


def test_a_universal_file_gives_its_x86_64_part(libraries):
    ours, arm = libraries["macho"].read_bytes(), b"\xcf\xfa\xed\xfe\x0c\0\0\x01" + bytes(99)
    assert totals(CodeFile(universal(arm, ours)).scan()) == (12, 3)
    with pytest.raises(CodeFileError, match="other than x86-64"):
        CodeFile(universal(arm))


@pytest.mark.parametrize("order", [1, -1])
def test_both_x86_64_parts_are_scanned_and_haswell_s_is_held_to_v3(tmp_path, order):
    def part(name, body, subtype):
        source = f".globl _{name}; _{name}: {body}; ret"
        thin = linked(tmp_path / f"{name}.dylib", source, "macho", suffix=".s").read_bytes()
        return thin[:8] + struct.pack("<I", subtype) + thin[12:]

    path = tmp_path / "both.dylib"
    parts = [part("plain", "popcnt %rax, %rax", 3), part("fast", f"{YMM}; {ZMM}", 8)]
    path.write_bytes(universal(*parts[::order]))
    findings = scan_json(path, "--max-level=v1", status=1)["findings"]
    assert {(f["object"], f["feature"]) for f in findings} == {
        (f"{path}", "popcnt"),
        (f"{path}(x86_64h)", "avx512f"),
    }


@pytest.mark.parametrize("system_mask", [0x4644, 0xADC4, 0x7B79, 0x1993, 0x1992])
def test_dotnet_s_machine_values_for_other_systems(libraries, system_mask):
    def with_machine(machine):
        header = b"PE\0\0" + struct.pack("<H", machine ^ system_mask)
        return CodeFile(libraries["pe"].read_bytes().replace(b"PE\0\0\x64\x86", header, 1))

    assert totals(with_machine(0x8664).scan()) == (12, 3)
    with pytest.raises(CodeFileError, match="other than x86-64"):
        with_machine(0xAA64)


@pytest.mark.parametrize(
    ("size", "metadata", "is_arm"), [(0x140, "f", True), (0x140, 0, False), (0x70, "f", False)]
)
def test_arm64ec_is_code_for_another_cpu(libraries, tmp_path, size, metadata, is_arm):
    source = f"""
        .text; .globl f; f: {YMM}; ret
        .section .rdata; .p2align 3; .globl _load_config_used
        _load_config_used: .long {size}; .org 0xc8; .quad {metadata}; .org 0x140
    """
    path = linked(tmp_path / "a.dll", source, "pe", "/export:f", suffix=".s")
    result = avxscan.scan(tmp_path, libraries["macho"])
    assert (str(path) not in [scanned.path for scanned in result.objects]) == is_arm
    assert (result.passed_over.get("a Windows PE file for ARM64EC", 0), result.unscanned) == (
        is_arm,
        {},
    )


def test_microsoft_s_jump_tables_give_no_phantom(tmp_path):
    """Each entry of the first table starts with c5 fd, and so reads as an instruction on ymm."""
    source = f"""
        .text; .fill 0xfdc5 - 0x1000 - 0x40, 1, 0xcc
        .globl pick; .seh_proc pick; pick: push %rbx; .seh_pushreg %rbx; .seh_endprologue
            lea __ImageBase(%rip), %rdx
            movzbl bytes@IMGREL(%rdx,%rcx), %eax
            mov cases@IMGREL(%rdx,%rax,4), %ecx; add %rdx, %rcx; jmp *%rcx
        two: {ZMM}; pop %rbx; ret
            .org 0xfdc5 - 0x1000, 0xcc
        one: {YMM}; pop %rbx; ret
            .p2align 2
        cases: .rept 8; .rva one; .endr; .rva two
        bytes: .byte 0, 8, 1, 6, 7, 2
        .seh_endproc
    """
    path = linked(tmp_path / "a.dll", source, "pe", "/export:pick", suffix=".s")
    result = scan(path)
    (pick,) = result.functions
    assert (pick.name, pick.ymm, pick.zmm, result.undecoded_bytes) == ("pick", 1, 1, 0)
    assert (pick.address + pick.size) & 0xFFFF == 0xFDCC  # Where the tables start.


@pytest.mark.parametrize(
    ("named", "table"),
    [
        ("cases", ".rva one; bytes: .fill 29, 1, 0"),
        ("cases - 8", ".rva one, one, one; bytes:"),
        ("cases + 4", ".rva one, one, one; bytes:"),
        ("cases", ".rva one; .long 0, 0; .rva one, one; bytes:"),
    ],
)
def test_jump_tables_with_one_case_a_bias_or_holes(tmp_path, named, table):
    load = named.replace("cases", "cases@IMGREL")
    source = f"""
        .text; .globl pick; .seh_proc pick; pick: push %rbx; .seh_pushreg %rbx; .seh_endprologue
            movzbl bytes@IMGREL(%rdx,%rcx), %eax
            mov {load}(%rdx,%rax,4), %ecx; add %rdx, %rcx; jmp *%rcx
            .org 0x27, 0xcc
        one: {YMM}; pop %rbx; ret
            .p2align 2
        cases: {table}
        .seh_endproc
    """
    result = scan(linked(tmp_path / "a.dll", source, "pe", "/export:pick", suffix=".s"))
    assert (counts(result), result.undecoded_bytes) == ({"pick": (1, 0)}, 0)


def test_an_offset_into_a_large_structure_is_no_jump_table(tmp_path):
    """The offset, read as an address, leads to immediates that look like two cases."""
    source = f"""
        .text; .globl get; .seh_proc get; get: push %rbx; .seh_pushreg %rbx; .seh_endprologue
            mov field@IMGREL(%rdx,%rax,4), %ecx
            .byte 0x48, 0xb8; field: .rva get, get
            {YMM}; pop %rbx; ret
        .seh_endproc
    """
    result = scan(linked(tmp_path / "a.dll", source, "pe", "/export:get", suffix=".s"))
    assert (counts(result), result.undecoded_bytes) == ({"get": (1, 0)}, 0)


def test_a_table_that_mach_o_lists_as_a_function_gives_no_phantom(tmp_path):
    source = f"""
        .globl _kernel; _kernel: lea _table(%rip), %rax; {YMM}; ret
        .p2align 4; _table: {ZMM}; .byte 0x06, 0x07, 0x0e, 0x16; {ZMM}; .quad 0, 1
    """
    result = scan(linked(tmp_path / "a.dylib", source, "macho", suffix=".s"))
    assert (counts(result), result.undecoded_bytes) == ({"kernel": (1, 0)}, 0)


def test_a_jump_table_after_a_call_that_never_returns(tmp_path):
    source = f"""
        .globl _pick; _pick: lea Lcases(%rip), %rax; movslq (%rax,%rdi,4), %rcx
        add %rax, %rcx; jmp *%rcx
        Lone: {YMM}; ret
        Ltwo: call _abort
        .p2align 2; Lcases: .long Lone - Lcases, Ltwo - Lcases, Lone - Lcases
    """
    result = scan(linked(tmp_path / "a.dylib", source, "macho", suffix=".s"))
    assert (counts(result), result.undecoded_bytes) == ({"pick": (1, 0)}, 0)


def test_a_program_packed_with_upx_is_refused(libraries):
    with pytest.raises(CodeFileError, match="UPX"):
        CodeFile(libraries["pe"].read_bytes().replace(b".text\0", b"UPX1\0\0")).scan()


@pytest.mark.parametrize("system", SYSTEMS)
def test_damage_gives_an_error_or_an_answer(libraries, tmp_path, system):
    library = libraries[system].read_bytes()
    for length in range(len(library)):
        with contextlib.suppress(CodeFileError):
            assert totals(CodeFile(library[:length]).scan()) == (12, 3), length
    generator = random.Random(system)
    for data in (library, compiled(tmp_path / "a.o", KERNELS, system).read_bytes()):
        used = [at for at in range(len(data)) if any(data[max(at - 7, 0) : at + 1])]
        for _ in range(1500):
            damaged = bytearray(data)
            for at in generator.sample(used, 3):
                damaged[at] = generator.choice([0, 0x7F, 0xFF, generator.randrange(256)])
            with contextlib.suppress(CodeFileError):
                elf = CodeFile(bytes(damaged))
                for found in elf.scan(watch=list(FEATURES), lint=True).functions:
                    assert elf.listings(address=found.address)
