"""Marks change no floating-point result, as judged by compilers that fuse."""

import random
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
# A shape makes a product, stores it, makes a call and then adds to the product.
PRODUCTS = [
    *("a * b", "(a) * (b)", "(real)(a * b)", "-(-a * b)", "*&a * *&b", "a * kept_product(b, 1)"),
    *("TIMES(a, b)", "PRODUCT(a, b)", "forwarded(a, b)", "same(a * b)", "both(a, b).x"),
    *("chosen(a, b)", "powf(a, 2)"),
]
STORES = [
    ("real z = 0, t = %s;", "t"),
    ("real u, t; t = u = %s;", "u"),
    ("real u = %s; real t = u;", "t"),
    ("state.x = %s;", "state.x"),
    ("real v[2] = {%s, 0};", "v[0]"),
    ("struct pair q = {%s, 0};", "q.x"),
    ("real t, *p = &t; *p = %s;", "t"),
    ("real t, *p = &t; t = %s;", "*p"),
    ("real v[2], *p = v; p[1] = %s;", "v[1]"),
]
CPP_STORES = [("real t(%s);", "t"), ("auto t{%s};", "t"), ("real t, &r = t; t = %s;", "r")]
CALLS = ["", "getpid();", "note_twice();", "count = next(0);", "int k = opaque(1);"]
SUMS = ["%s + c", "sum(%s, c)", "late_sum(%s, c)", "same(%s) + c", "kept_product(%s + c, 1)"]


def random_shapes(suffix):
    chance = random.Random(suffix)
    for number in range(60):
        store, holder = chance.choice(STORES + CPP_STORES * (suffix == ".cpp"))
        steps = store % chance.choice(PRODUCTS), chance.choice(CALLS), chance.choice(SUMS) % holder
        yield f"r{number}", "(real a, real b, real c) {{ {} {} return {}; }}\n".format(*steps)


def results(root, suffix):
    for compiler, *flags in map(str.split, BUILDS[suffix]):
        sources = (root / f"main{suffix}", root / f"other{suffix}")
        program = build(
            root.parent / "program", *sources, *flags, "-mfma", "-lm", "-w", compiler=compiler
        )
        yield subprocess.check_output([program], text=True).splitlines()


@needs_cpu("fma")
@pytest.mark.parametrize("suffix", BUILDS)
def test_marking_every_call_keeps_every_product_fused(tmp_path, suffix):
    texts = {
        path.stem + suffix: path.read_text() for path in (FIXTURES / "rewrite/fused").iterdir()
    }
    shapes = dict(random_shapes(suffix))
    functions = "".join(f"KEPT real {name}{rest}" for name, rest in shapes.items())
    text = texts[f"main{suffix}"].replace("int main", f"{functions}int main")
    text = text.replace("s00, ", f"{', '.join(shapes)}, s00, ")
    root = write(tmp_path / "tree", texts | {f"main{suffix}": text})
    before = list(results(root, suffix))
    assert sum(not line.endswith(" 0x0p+0") for line in before[0]) > 70
    patch = plan(root, *set(re.findall(r"(\w+)\(", text)) - {"printf"})
    patch.apply()
    assert list(results(root, suffix)) == before
    safe = {n for n, line in enumerate(text.splitlines(), 1) if line.endswith("// wrapped")}
    assert not safe - {call.line for call in patch.wrapped}
