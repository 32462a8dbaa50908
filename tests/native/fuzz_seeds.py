"""Writes the fuzzer's first inputs: `python -m tests.native.fuzz_seeds FOLDER`."""

import lzma
import subprocess
import sys
from pathlib import Path

from fixtures.reshape import without_section_headers, without_unwind_data
from tests.native.assembly import YMM, ZMM, assemble, function
from tests.native.other_systems import KERNELS, compiled, linked

SOURCE = f"""
    {function("entry", "call _ZN4simd6hiddenEPfi", "call outside@PLT", YMM, binding="globl")}
    {function("_ZN4simd6hiddenEPfi", "1:", ZMM, "pause", "jnz 1b", ".byte 0xd5, 0x18, 1, 0xc0")}
    .globl picked; .type picked, @gnu_indirect_function
    bare picked; lea cases(%rip), %rax; ret
    bare cases;  lea 9f(%rip), %rax; jmp *%rax; 9: .long 1f - 9b, 2f - 9b; 1: {YMM}; 2: ret
    .weak outside
    .data; .p2align 3; .quad cases
"""
# The least that reads as a Go program: the runtime's table of one function, and its module.
GO = f"""
    text: {YMM}; ret; int3
    .section .go.buildinfo, "a"; .byte 0
    .data; .p2align 3
    table: .quad 0x08010000fffffff1, 1, 0, 0, names - table, 0, 0, 0, functions - table
    functions: .long 0, 12, 6, 0, 0
    names: .asciz "main.kernel"; .p2align 3
    .quad table, names; .fill 20, 8, 0; .quad text
"""
COMPACT = "-Wl,-z,max-page-size=64,-z,common-page-size=64,--eh-frame-hdr,--build-id"


def write_seeds(folder):
    folder.mkdir(parents=True, exist_ok=True)
    shared = assemble(folder, SOURCE, "-shared", COMPACT, "-Wl,-z,pack-relative-relocs")
    static = assemble(folder, SOURCE, "-static", "-eentry", COMPACT, name="static")
    assemble(folder, GO, "-static", "-s", "-e0", COMPACT, name="go")
    member = assemble(folder, SOURCE, "-c", name="member.o")
    subprocess.run(["ar", "rc", folder / "lib.a", member], check=True)
    for system in ("pe", "macho"):
        linked(folder / f"{system}.dll", KERNELS, system)
        compiled(folder / f"{system}.obj", KERNELS, system)
    for whole in (shared, static):
        without_section_headers(whole, whole.with_suffix(".headless"))
        without_unwind_data(whole, whole.with_suffix(".bare"))
    packed = folder / "packed"
    packed.write_bytes(lzma.compress(static.read_bytes(), check=lzma.CHECK_NONE, preset=0))
    section = f"--add-section=.gnu_debugdata={packed}"
    subprocess.run(["objcopy", section, folder / "static.bare", folder / "mini"], check=True)
    for scrap in (packed, *folder.glob("*.[sc]")):
        scrap.unlink()


if __name__ == "__main__":
    write_seeds(Path(sys.argv[1]))
