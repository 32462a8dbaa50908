"""Bytes in executable sections that are not instructions, or not known ones."""

import random

import pytest

from avxkit.binary.native import CodeFile
from fixtures import objdump
from fixtures.reshape import stripped, without_unwind_data
from tests.native.assembly import YMM, ZMM, assemble, counts, function, rows, scan, totals

# Data that reads as wide code from its first byte on, with the noise of a real table after it.
TABLE = f"{ZMM}; {YMM}; .byte 0x06, 0x07, 0x0e, 0x16; {ZMM}; .quad 0, 1"

# Opcodes that no extension uses yet, in the shapes that the encoding rules give them.
UNKNOWN = {
    "EVEX": "62 f5 75 48 f0 c2",
    "EVEX with an immediate": "62 f3 75 48 fe 40 01 01",
    "VEX": "c4 e2 75 ff 04 24",
}


def raw(data):
    return ".byte " + ", ".join(map(str, data))


@pytest.mark.parametrize(
    "source",
    [
        function("real", "lea table(%rip), %rax", YMM) + f".p2align 6; table: {TABLE}",
        function("real", YMM) + f".p2align 6; {TABLE}",
        function("real", "vmovdqu table(%rip), %ymm0") + f"table: {ZMM}; {ZMM}; ret",
        function("real", "jmp 1f", TABLE, "1:", YMM),
        function("real", "lea 1f(%rip), %rax", YMM, "ret", "1:", TABLE),
    ],
    ids=["address taken", "unused", "loaded", "jumped over", "inside its function"],
)
def test_a_table_makes_no_phantom(tmp_path, source):
    library = assemble(tmp_path, source + "\n" + function("next", "nop"))
    bare = stripped(library, tmp_path / "stripped")
    assert objdump.wide_code(bare).zmm
    for copy in (library, bare, without_unwind_data(library, tmp_path / "bare")):
        result = scan(copy)
        assert (totals(result), result.undecoded_bytes) == ((1, 0), 0), copy.name


def test_a_data_symbol_is_believed(tmp_path):
    source = f".type table, @object; table: {ZMM}; ret; .size table, . - table"
    assert not scan(assemble(tmp_path, source)).functions


@pytest.mark.parametrize("seed", range(4))
def test_a_megabyte_of_random_data_makes_no_phantom(tmp_path, seed):
    (tmp_path / "data").write_bytes(random.Random(seed).randbytes(1 << 20))
    source = f'{function("before", YMM)} .incbin "{tmp_path}/data"\n{function("after", ZMM)}'
    result = scan(assemble(tmp_path, source))
    assert (counts(result), result.undecoded_bytes) == ({"before": (1, 0), "after": (0, 1)}, 0)


@pytest.mark.parametrize("byte", [0x00, 0x90, 0xCC])
@pytest.mark.parametrize("length", [1, 3, 4097])
def test_filler_does_not_put_the_next_function_out_of_step(tmp_path, byte, length):
    source = f"first: {YMM}; ret; .fill {length}, 1, {byte}; second: {ZMM}; ret"
    library = assemble(tmp_path, source)
    result = scan(stripped(library, tmp_path / "copy"))
    assert rows(result) == rows(scan(library))
    assert [(found.size, found.instructions) for found in result.functions] == [(5, 2), (7, 2)]


@pytest.mark.parametrize("filler", [".byte 0", "nop; .byte 0, 0, 0", ".byte 0, 0, 0, 0, 0"])
def test_zeros_after_a_call_that_never_returns(tmp_path, filler):
    source = f"first: {YMM}; nop; nop; call abort@PLT; {filler}; .p2align 2; second: {ZMM}; ret"
    result = scan(stripped(assemble(tmp_path, source), tmp_path / "copy"))
    assert [(found.ymm, found.zmm) for found in result.functions] == [(1, 0), (0, 1)]
    assert result.undecoded_bytes == 0


def test_the_cases_of_a_jump_table_in_the_code(tmp_path):
    source = f"""
        {function("entry", "call choose", binding="globl")}
        bare choose
            lea 9f(%rip), %rax; movslq (%rax,%rdi,4), %rdx; add %rdx, %rax; jmp *%rax
        9:  .long 1f - 9b, 2f - 9b
        1:  {YMM}; ret
        2:  {ZMM}; ret
    """
    assert counts(scan(assemble(tmp_path, source))) == {"choose": (1, 1)}


@pytest.mark.parametrize("encoding", UNKNOWN.values(), ids=UNKNOWN)
def test_an_instruction_newer_than_the_decoder_is_counted(tmp_path, encoding):
    unknown = bytes.fromhex(encoding)
    source = function("alone", raw(unknown), "call mixed", binding="globl")
    library = assemble(tmp_path, source + function("mixed", YMM, raw(unknown), ZMM))
    for copy in (library, without_unwind_data(library, tmp_path / "bare")):
        result = scan(copy)
        assert [found.undecoded_bytes for found in result.undecoded] == [len(unknown)] * 2
        assert (result.undecoded_bytes, totals(result)) == (2 * len(unknown), (1, 1))


def test_recovery_keeps_a_function_that_is_mostly_unknown(tmp_path):
    unknown = bytes.fromhex(UNKNOWN["EVEX"]) * 20
    source = f"nop; bare kernel; {raw(unknown)}; {ZMM}; ret; .data; .quad kernel"
    result = scan(stripped(assemble(tmp_path, source), tmp_path / "copy"))
    assert (result.undecoded_bytes, totals(result)) == (len(unknown), (0, 1))


def test_a_table_right_before_its_function_is_no_unknown_instruction(tmp_path):
    """GHC lays out all its code like this."""
    source = f"""
        ret; .p2align 4; .long 0x15, 0x010b62e0
        entry: lea -32(%rbp), %rax; .rept 40; mov %rbx, %rax; .endr; {YMM}; ret
        .data; .quad entry
    """
    result = scan(assemble(tmp_path, source, "-static", "-s", "-e0"))
    assert (result.undecoded_bytes, totals(result)) == (0, (1, 0))


def test_a_listing_tells_data_from_unknown_code(tmp_path):
    source = function("both", "jmp 1f", ".quad -1", "1:", raw(bytes.fromhex(UNKNOWN["VEX"])))
    (listing,) = CodeFile(assemble(tmp_path, source)).listings(name="both")
    assert [line.text.split()[0] for line in listing.lines] == ["jmp", "(data)", "(bad)", "ret"]
