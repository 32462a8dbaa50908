"""The edges of jump tables, as the lint and the loops of a listing see them."""

import subprocess

import pytest

from avxkit.binary.native import CodeFile
from fixtures.toolchain import build_text

CASES = range(7)
DIRTY = 'asm volatile("vmovdqu -32(%rsp), %ymm3; vmovdqu %ymm3, -64(%rsp)");'
CLEAN = 'asm volatile("vzeroupper"); return;'


def switch(ending):
    cases = "".join(f'case {n}: asm volatile("rol ${n + 2}, %r11"); {ending(n)}' for n in CASES)
    return f"switch (*op) {{ {cases} }}"


def forgetful(case):
    return DIRTY + switch(lambda n: "return;" if n == case else CLEAN) + CLEAN


BODIES = {
    "looping": "for (;; op++) " + switch(lambda n: "break;" if n else "return;"),
    "forgets_none": forgetful(None),
    "forgets_first": forgetful(CASES[0]),
    "forgets_last": forgetful(CASES[-1]),
}


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("flags", ["-fpie -pie", "-fno-pie -no-pie"])
def test_loops_and_dirty_state_are_followed_into_each_case(tmp_path, compiler, flags):
    functions = (f"void {name}(const unsigned char *op) {{ {BODIES[name]} }}" for name in BODIES)
    source = "".join(functions) + "int main(void) {}"
    built = build_text(tmp_path / "program", source, "-O2", *flags.split(), compiler=compiler)
    for name in BODIES:
        assert b"jmp    *" in subprocess.check_output(["objdump", f"--disassemble={name}", built])

    (listing,) = CodeFile(built).listings(name="looping")
    rotations = sorted((line.text, line.loop_depth > 0) for line in listing.lines)
    assert [inside for text, inside in rotations if "rol" in text] == [n > 0 for n in CASES]

    findings = sorted((f.function.name, f.rule) for f in CodeFile(built).scan(lint=True).findings)
    assert findings == [(name, "missing-vzeroupper") for name in ("forgets_first", "forgets_last")]
