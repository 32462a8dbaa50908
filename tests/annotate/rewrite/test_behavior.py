"""Marked programs do what they did before, as judged by running them."""

import re
import subprocess

import pytest

from annotate.rewrite import SourceTree, plan_revert
from fixtures.toolchain import FIXTURES, build
from tests.annotate.rewrite.programs import program
from tests.annotate.rewrite.trees import plan, snapshot, write

# The generated code is not indented, and its expressions test numbers for truth.
STYLE = ["-Wno-misleading-indentation", "-Wshadow"]
# From version 15, clang warns of old-style definitions.
CLANG_STYLE = ["-Wno-unknown-warning-option", "-Wno-deprecated-non-prototype"]


def trace(source, compiler, flags):
    output = source.parent.parent / "program"
    flags = [*flags, *CLANG_STYLE] if compiler == "clang" else flags
    build(output, source, "-I", FIXTURES / "rewrite", *STYLE, *flags, compiler=compiler)
    return re.findall(r"(.*) depth=(-?\d+)", subprocess.check_output([output], text=True))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("compiler", ["gcc", "clang", "g++", "clang++"])
def test_generated_programs_behave_the_same(tmp_path, monkeypatch, compiler, seed):
    monkeypatch.setenv("CPATH", str(FIXTURES / "rewrite"))
    cpp = compiler.endswith("++")
    name = "main.cpp" if cpp else "main.c"
    root = write(tmp_path / "tree", {name: program(f"{compiler}{seed}", cpp=cpp)})
    flags = ["-std=c++17" if cpp else "-std=c99", f"-DSETTING={seed % 2}", f"-O{seed % 3}"]
    original, before = snapshot(root), trace(root / name, compiler, flags)

    wide_functions = set(re.findall(r"\bwide\w*", (root / name).read_text()))
    patch = plan(root, *wide_functions)
    assert not [(call.line, call.refusal) for call in patch.refused]
    patch.apply()
    after = trace(root / name, compiler, flags)

    assert len(before) > 100
    assert [event for event, _ in after] == [event for event, _ in before]
    for event, depth in after:
        if event.startswith("wide"):
            assert int(depth) > 0, event
        elif event.startswith(("plain", "result")):
            assert int(depth) == 0, event
    assert not plan(root, *wide_functions).changes
    plan_revert(SourceTree(root)).apply()
    assert snapshot(root) == original
