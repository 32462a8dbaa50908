"""Marks change no floating-point result, as judged by compilers that fuse."""

import re
import subprocess

import pytest

from fixtures.toolchain import FIXTURES, build
from tests.annotate.rewrite.trees import plan, write
from tests.commands import needs_cpu

BUILDS = {
    ".c": ["gcc -O2", "gcc -O3 -flto", "clang -O2 -ffast-math"],
    ".cpp": ["g++ -O2"],
}


def results(root, suffix):
    for compiler, *flags in map(str.split, BUILDS[suffix]):
        sources = (root / f"main{suffix}", root / f"other{suffix}")
        program = build(
            root.parent / "program", *sources, *flags, "-mfma", "-lm", compiler=compiler
        )
        yield subprocess.check_output([program], text=True).splitlines()


@needs_cpu("fma")
@pytest.mark.parametrize("suffix", BUILDS)
def test_marking_every_call_keeps_every_product_fused(tmp_path, suffix):
    texts = {
        path.stem + suffix: path.read_text() for path in (FIXTURES / "rewrite/fused").iterdir()
    }
    root, text = write(tmp_path / "tree", texts), texts[f"main{suffix}"]
    before = list(results(root, suffix))
    assert sum(not line.endswith(" 0x0p+0") for line in before[0]) > 20
    patch = plan(root, *set(re.findall(r"(\w+)\(", text)) - {"printf"})
    patch.apply()
    assert list(results(root, suffix)) == before
    safe = {n for n, line in enumerate(text.splitlines(), 1) if line.endswith("// wrapped")}
    assert not safe - {call.line for call in patch.wrapped}
