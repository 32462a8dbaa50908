"""The system's libraries, as the core reads them and as Capstone and binutils do."""

import re
import subprocess
from pathlib import Path

import capstone
import pytest
from elftools.elf.elffile import ELFFile

from avxkit.binary.native import CodeFile
from avxprof.native import Module
from fixtures import objdump
from fixtures.reshape import linked_whole, stripped, without_section_headers, without_unwind_data
from tests.native.assembly import scan, totals

LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")


def unwound_code(path):
    """The code of each unwind entry, by address."""
    with open(path, "rb") as stream:
        elf = ELFFile(stream)
        code = [s for s in elf.iter_segments("PT_LOAD") if s["p_flags"] & 1]
        ((base, data),) = [(segment["p_vaddr"], segment.data()) for segment in code]
    frames = subprocess.check_output(["readelf", "-wfN", path], text=True)
    ranges = [(int(a, 16), int(b, 16)) for a, b in re.findall(r" FDE .* pc=(\w+)\.\.(\w+)", frames)]
    return {start: data[start - base : end - base] for start, end in ranges}


@pytest.mark.parametrize("name", ["libc.so.6", "libmvec.so.1"])
def test_bounds_and_counts_agree_with_readelf_and_capstone(name):
    elf, unwound = CodeFile(LIBRARIES / name), unwound_code(LIBRARIES / name)
    listed = {found.address: found for found in elf.scan().functions}
    decoder, compared = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64), 0
    for address, code in unwound.items():
        decoded = list(decoder.disasm_lite(code, address))
        if sum(size for _, size, _, _ in decoded) < len(code):
            continue  # Capstone lacks some of AVX-512, and stops there.
        operands = [re.sub(r".mmword", "", text) for *_, text in decoded if "mm" in text]
        zmm = sum("zmm" in text for text in operands)
        ymm = sum("ymm" in text and "zmm" not in text for text in operands)
        if found := listed.get(address):
            expected = len(code), len(decoded), ymm, zmm
            assert (found.size, found.instructions, found.ymm, found.zmm) == expected
            compared += 1
        else:
            assert (ymm, zmm) == (0, 0), hex(address)
    assert compared > 40


def test_the_fast_path_counts_as_objdump_does():
    path = LIBRARIES / "libssl.so.3"
    text = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", path], text=True)
    addresses = [int(at, 16) for at in re.findall(r"^ +(\w+):\t", text, re.MULTILINE)]
    # In this library, a file offset is its address.
    located, functions, *_ = zip(*Module(path, None).locate(addresses), strict=True)
    assert list(located) == addresses
    assert CodeFile(path).scan().instructions == sum(map(bool, functions))


def test_libcrypto_blames_no_neighbor():
    wide = [
        found for found in scan(LIBRARIES / "libcrypto.so.3").functions if found.width != "scalar"
    ]
    assert len(wide) >= 20 and any(found.license == 2 for found in wide)
    assert all(found.name == f"sub_{found.address:x}" for found in wide)


def test_libcrypto_stripped_equals_its_build_with_symbols(tmp_path):
    full = linked_whole(LIBRARIES / "libcrypto.a", tmp_path / "full")
    truth = objdump.wide_code(full).in_functions_of(full)
    bare = stripped(full, tmp_path / "stripped")
    for found in scan(bare).functions:
        assert (found.ymm, found.zmm) == truth.count(found.address, found.size)
    copies = [
        LIBRARIES / "libcrypto.a",
        bare,
        without_section_headers(bare, tmp_path / "headless"),
        without_unwind_data(full, tmp_path / "bare"),
    ]
    for copy in copies:
        result = scan(copy)
        assert (totals(result), result.undecoded_bytes) == (tuple(map(len, truth)), 0), copy.name
