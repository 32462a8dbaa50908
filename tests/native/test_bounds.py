"""Each source of function bounds, with the better ones taken away."""

import lzma
import subprocess

import pytest

from avxkit.binary.debug_files import with_debug_symbols
from avxkit.binary.native import CodeFile, CodeFileError
from fixtures import objdump
from fixtures.reshape import stripped, without_section_headers, without_unwind_data
from fixtures.toolchain import build_text
from tests.native.assembly import YMM, ZMM, assemble, counts, function, rows, scan, totals

SOURCE = (
    function("exported", YMM, "call hidden", binding="globl")
    + function("hidden", ZMM, ZMM, "1: dec %edi", "jnz 1b")
    + function("scalar", "call exported@PLT", binding="globl")
)
NAMED = {"exported": (1, 0), "hidden": (0, 2)}

KERNELS = """
typedef long Ymm __attribute__((vector_size(32)));
typedef float Zmm __attribute__((vector_size(64)));
#define WIDE(features) __attribute__((target(features), noinline))
WIDE("avx2") void narrow(Ymm *p) { *p = p[1] + p[2]; }
WIDE("avx512f") static void broad(Zmm *p) { *p = p[1] * p[2]; }
WIDE("avx2") int pick(int n, Ymm *p) {
    switch (n) {
    case 0: p[0] = p[1] + p[2]; return 3;
    case 1: p[1] = p[2] - p[3]; return 5;
    case 2: p[2] = p[3] ^ p[4]; return 7;
    case 3: p[3] = p[4] | p[5]; return 11;
    case 4: p[4] = p[5] & p[6]; return 13;
    }
    return 0;
}
int main(int n, char **v) { narrow((void *)v); broad((void *)v); return pick(n, (void *)v); }
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return assemble(tmp_path_factory.mktemp("bounds"), SOURCE, "-shared", "-Wl,--build-id")


def debug_file(path, copy):
    subprocess.run(["objcopy", "--only-keep-debug", path, copy], check=True)
    return copy


def with_mini_debug_info(library, folder, packed):
    (folder / "packed").write_bytes(packed)
    copy = stripped(library, folder / "mini.so")
    subprocess.run(["objcopy", f"--add-section=.gnu_debugdata={folder}/packed", copy], check=True)
    return copy


def test_symtab(library):
    result = scan(library)
    assert counts(result) == NAMED
    sizes = objdump.function_symbols(library)
    assert all(sizes[found.address] == found.size for found in result.functions)


def test_unwind_data_bounds_a_function_that_takes_no_neighbors_name(library, tmp_path):
    result = scan(stripped(library, tmp_path / "copy"))
    assert rows(result) == rows(scan(library))
    exported, hidden = result.functions
    assert (exported.name, hidden.name) == ("exported", f"sub_{hidden.address:x}")
    assert hidden.symbol is None and hidden.has_unwind_data


def test_dynsym_and_recovery_need_no_unwind_data(library, tmp_path):
    result = scan(without_unwind_data(library, tmp_path / "copy"))
    assert rows(result) == rows(scan(library))
    assert [found.symbol for found in result.functions] == ["exported", None]
    assert not any(found.has_unwind_data for found in result.functions)


@pytest.mark.parametrize("hash_style", ["gnu", "sysv"])
def test_no_section_headers(tmp_path, hash_style):
    flags = ["-shared", f"-Wl,--hash-style={hash_style},--eh-frame-hdr"]
    library = assemble(tmp_path, SOURCE, *flags)
    result = scan(without_section_headers(library, tmp_path / "copy"))
    assert rows(result) == rows(scan(library))
    found = [(f.symbol, f.section, f.has_unwind_data) for f in result.functions]
    assert found == [("exported", None, True), (None, None, True)]


def test_a_debug_file_of_the_same_build(library, tmp_path):
    bare = CodeFile(stripped(library, tmp_path / "copy"))
    assert counts(bare.with_debug_file(debug_file(library, tmp_path / "debug")).scan()) == NAMED
    other = assemble(tmp_path, SOURCE + "nop", "-shared", "-Wl,--build-id")
    with pytest.raises(CodeFileError, match="another build"):
        bare.with_debug_file(debug_file(other, tmp_path / "other"))


def test_debuglink(tmp_path):
    library = assemble(tmp_path, SOURCE, "-shared", "-Wl,--build-id=none")
    link = f"--add-gnu-debuglink={debug_file(library, tmp_path / 'lib.debug')}"
    subprocess.run(["objcopy", "--strip-all", link, library], check=True)
    assert counts(with_debug_symbols(CodeFile(library), str(library)).scan()) == NAMED


def test_mini_debug_info(library, tmp_path):
    packed = lzma.compress(debug_file(library, tmp_path / "debug").read_bytes())
    assert counts(scan(with_mini_debug_info(library, tmp_path, packed))) == NAMED


def test_mini_debug_info_past_its_limit(library, tmp_path):
    packed = lzma.compress(bytes(129 << 20), check=lzma.CHECK_NONE, preset=0)
    with pytest.raises(CodeFileError, match="limit of 128 MiB"):
        scan(with_mini_debug_info(library, tmp_path, packed))


@pytest.mark.parametrize(
    "flags",
    ["-pie -fPIE", "-no-pie -fno-pie", "-Wl,-z,noseparate-code", "-static"],
)
def test_compiled_code_survives_the_loss_of_every_clue(tmp_path, flags):
    program = build_text(tmp_path / "program", KERNELS, "-O2", *flags.split())
    truth = objdump.wide_code(program)
    expected = len(truth.ymm), len(truth.zmm)
    bare = without_unwind_data(program, tmp_path / "bare")
    for copy in (program, bare, without_section_headers(bare, tmp_path / "headless")):
        result = scan(copy)
        assert (totals(result), result.undecoded_bytes) == (expected, 0), copy.name


@pytest.mark.parametrize("link", ["-shared", "-shared -Wl,-z,pack-relative-relocs", "-static"])
def test_recovery_follows_calls_pointers_and_addresses(tmp_path, link):
    source = f"""
        {function("_start", "call called", "lea taken(%rip), %rax", binding="globl")}
        bare called;  {YMM}; test %edi, %edi; jz 1f; ret; 1: {YMM}; ret
        bare taken;   {ZMM}; ret
        bare stored;  {YMM}; {ZMM}; ret
        bare unused;  {ZMM}; {ZMM}; {ZMM}; ret
        .data; .p2align 3; .quad stored
    """
    built = assemble(tmp_path, source, *link.split())
    expected = {"called": (2, 0), "taken": (0, 1), "stored": (1, 1), "unused": (0, 3)}
    assert counts(scan(built)) == expected
    assert rows(scan(stripped(built, tmp_path / "copy"))) == rows(scan(built))


def test_symbols_without_a_size_among_local_labels(tmp_path):
    source = f"""
        .type first, @function; .type second, @function
        first:  {YMM}; first.loop: {YMM}; dec %edi; jnz first.loop; ret
        second: {ZMM}; ret
    """
    assert counts(scan(assemble(tmp_path, source))) == {"first": (2, 0), "second": (0, 1)}


def test_a_large_program_with_only_padding_between_its_functions(tmp_path):
    plain = ".rept 60; lea 1(%rdi,%rsi), %rax; .endr; ret; .p2align 4, 0xcc"
    source = f".rept 2000; {plain}; .endr; {ZMM}; ret; .p2align 4, 0xcc; .rept 2000; {plain}; .endr"
    result = scan(assemble(tmp_path, source))
    assert [(found.size, found.zmm) for found in result.functions] == [(7, 1)]
    assert (result.function_count, result.instructions) == (4001, 4000 * 61 + 2)


def test_function_sections_in_objects_and_archives(tmp_path):
    member = build_text(
        tmp_path / "a_long_member_name.o", KERNELS, "-O2", "-c", "-ffunction-sections"
    )
    linked = build_text(tmp_path / "program", KERNELS, "-O2")
    archive = tmp_path / "lib.a"
    subprocess.run(["ar", "rc", archive, member], check=True)
    for path, name in ((member, None), (archive, member.name)):
        result = scan(path)
        assert counts(result) == counts(scan(linked))
        places = {(found.member, found.section, found.address) for found in result.functions}
        assert places == {(name, f".text.{each}", 0) for each in ("narrow", "broad", "pick")}


def test_code_that_the_section_headers_leave_out(library, tmp_path):
    data = bytearray(library.read_bytes())
    count = int.from_bytes(data[0x3C:0x3E], "little")
    table = int.from_bytes(data[0x28:0x30], "little")
    for header in range(table, table + 64 * count, 64):
        if data[header + 8] & 4:  # SHF_EXECINSTR
            data[header : header + 64] = bytes(64)
    assert counts(CodeFile(bytes(data)).scan()) == NAMED
