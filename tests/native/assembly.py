"""Libraries made from a few lines of assembly, and what the core finds in them."""

from avxkit.binary.native import CodeFile
from fixtures.toolchain import build_text

YMM = "vpaddd %ymm0, %ymm1, %ymm2"
ZMM = "vpaddd %zmm0, %zmm1, %zmm2"

# `function` declares all that a compiler would. `bare` is a label, as hand-written code has.
MACROS = r"""
.macro function name, binding=local
    .p2align 4; .\binding \name; .type \name, @function; \name: .cfi_startproc
.endm
.macro end name
    .cfi_endproc; .size \name, . - \name
.endm
.macro bare name
    .p2align 4; \name:
.endm
.section .note.GNU-stack, "", @progbits
.text
"""


def function(name, *lines, binding="local"):
    return "\n".join([f"function {name}, {binding}", *lines, "ret", f"end {name}", ""])


def assemble(folder, source, *flags, name="lib.so"):
    flags = flags or ("-shared",)
    return build_text(folder / name, f"{MACROS}{source}\n", "-nostdlib", *flags, suffix=".s")


def scan(path, **options):
    return CodeFile(path).scan(**options)


def counts(result):
    """The ymm and zmm counts of each listed function, by name."""
    return {found.name: (found.ymm, found.zmm) for found in result.functions}


def rows(result):
    """All that stripping should leave unchanged."""
    return [(f.address, f.size, f.ymm, f.zmm, f.fingerprint) for f in result.functions]


def totals(result):
    return sum(f.ymm for f in result.functions), sum(f.zmm for f in result.functions)
