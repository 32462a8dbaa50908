"""The edges of jump tables, as the lint and the loops of a listing see them."""

import subprocess

import pytest

from avxkit.binary.native import CodeFile
from fixtures.toolchain import build_text

CASES = range(7)
DIRTY = 'asm volatile("vmovdqu -32(%rsp), %ymm3; vmovdqu %ymm3, -64(%rsp)");'
BUILDS = pytest.mark.parametrize(
    ("compiler", "flags"),
    [(cc, flags) for cc in ("gcc", "clang") for flags in ("-fpie -pie", "-fno-pie -no-pie")],
)


def switch(ending):
    cases = "".join(f'case {n}: asm volatile("rol ${n + 2}, %r11"); {ending(n)}' for n in CASES)
    return f"switch (*op) {{ {cases} }}"


def build(folder, body, compiler, flags):
    source = f"void run(const unsigned char *op) {{ {body} }} int main(void) {{}}"
    built = build_text(folder / "program", source, "-O2", *flags.split(), compiler=compiler)
    assert b"jmp    *" in subprocess.check_output(["objdump", "--disassemble=run", built])
    return CodeFile(built)


@BUILDS
def test_the_cases_of_a_switch_are_in_its_loop(tmp_path, compiler, flags):
    cases = switch(lambda n: "break;" if n else "return;")
    (listing,) = build(tmp_path, f"for (;; op++) {cases}", compiler, flags).listings(name="run")
    rotations = sorted((line.text, line.loop_depth > 0) for line in listing.lines)
    assert [inside for text, inside in rotations if "rol" in text] == [n > 0 for n in CASES]


@BUILDS
@pytest.mark.parametrize("forgetful", [None, 0, CASES[-1]])
def test_dirty_state_is_followed_into_each_case(tmp_path, compiler, flags, forgetful):
    clean = 'asm volatile("vzeroupper"); return;'
    cases = switch(lambda n: "return;" if n == forgetful else clean)
    findings = build(tmp_path, DIRTY + cases + clean, compiler, flags).scan(lint=True).findings
    assert [f.rule for f in findings] == ["missing-vzeroupper"] * (forgetful is not None)
