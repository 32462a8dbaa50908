"""Every callable name of an awkward program is marked, and the compilers judge the result.

Each line of the programs in fixtures/rewrite/hostile is a shape. One that ends in `// wrapped` is
safe, and must not be refused.
"""

import re
import shutil
import subprocess

import pytest

from annotate.rewrite import SourceTree, plan_revert
from fixtures.toolchain import FIXTURES, build
from tests.annotate.rewrite.trees import plan, snapshot, write
from tests.commands import needs_cpu

HOSTILE = FIXTURES / "rewrite/hostile"
COMPILERS = {".c": ("gcc", "clang"), ".cpp": ("g++", "clang++")}
FLAGS = ["-O1", "-Wformat-security", "-Wno-unused", "-Wno-unused-parameter", "-Wno-parentheses"]


def outputs(source, *flags):
    program = source.parent.parent / "program"
    standard = ["-std=c++17"] if source.suffix == ".cpp" else []
    return [
        subprocess.check_output([build(program, source, *standard, *flags, compiler=compiler)])
        for compiler in COMPILERS[source.suffix]
    ]


def mark_every_name(source):
    patch = plan(source.parent, *set(re.findall(r"\b([A-Za-z_]\w*)\s*[(<]", source.read_text())))
    patch.apply()
    return patch


@pytest.fixture(scope="module", params=["shapes.c", "shapes.cpp"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def before(tmp_path_factory, name):
    root = write(tmp_path_factory.mktemp("plain") / "tree", {name: (HOSTILE / name).read_text()})
    return outputs(root / name, *FLAGS, "-I", HOSTILE)


@pytest.mark.parametrize("header_is_found", [True, False])
def test_the_program_stays_the_same(tmp_path, monkeypatch, name, before, header_is_found):
    text = (HOSTILE / name).read_text()
    source = write(tmp_path / "tree", {name: text}) / name
    if header_is_found:
        monkeypatch.setenv("CPATH", str(HOSTILE))
    original = snapshot(source.parent)
    patch = mark_every_name(source)
    assert outputs(source, *FLAGS, "-I", HOSTILE) == before
    safe = {n for n, line in enumerate(text.splitlines(), 1) if line.endswith("// wrapped")}
    calls = [call for call in patch.wrapped if call.callee == "f"]
    assert safe and not safe - {call.line for call in calls}
    plan_revert(SourceTree(source.parent)).apply()
    assert snapshot(source.parent) == original


def test_calls_in_arguments_are_judged_on_their_own(tmp_path, name, before):
    """With every name marked, the outer call's mark hides those in its arguments."""
    source = write(tmp_path / "tree", {name: (HOSTILE / name).read_text()}) / name
    plan(source.parent, "f", "twice", "_", "gettext", "size", "outside_constant", "strlen").apply()
    assert outputs(source, *FLAGS, "-I", HOSTILE) == before


@needs_cpu("avx2")
@pytest.mark.parametrize("link_time", [[], ["-flto"]])
@pytest.mark.parametrize("name", ["pure.c", "pure.cpp"])
def test_a_call_with_no_side_effects_runs_between_its_marks(tmp_path, name, link_time):
    root = write(tmp_path / "tree", {name: (FIXTURES / "rewrite/pure_calls.c").read_text()})
    patch = plan(root, "wide", "wide_inlined", "wide_large", "wide_vector", "wide_wrapped")
    assert len(patch.wrapped) == 8
    patch.apply()
    assert outputs(root / name, "-O2", "-mavx2", *link_time) == [b"0\n", b"0\n"]


def test_marks_of_the_first_release_revert_take_a_second_round_and_run(tmp_path):
    """The tree was marked by that release, also where this one would refuse."""
    root = shutil.copytree(FIXTURES / "rewrite/first_release", tmp_path / "tree")
    (root / "avxsched.h.txt").rename(root / "avxsched.h")
    bare = (root / "bare.txt").read_text()
    runtime = build(tmp_path / "rt.so", FIXTURES / "rewrite/count_marks.c", "-shared", "-fPIC")

    def pairs():
        program = build(tmp_path / "program", root / "main.c")
        run = subprocess.run([program], env={"LD_PRELOAD": str(runtime)}, capture_output=True)
        return [int(count) for count in run.stderr.split()]

    reverted = shutil.copytree(root, tmp_path / "reverted")
    assert not plan_revert(SourceTree(reverted)).kept
    plan_revert(SourceTree(reverted)).apply()
    assert {path.name: path.read_text() for path in reverted.iterdir()} == dict.fromkeys(
        ["main.c", "bare.txt"], bare
    )

    assert pairs() == [7, 7]
    assert not plan(root, "f", "STEP", "NEXT").changes
    plan(root, "g").apply()
    assert pairs() == [8, 8]
    plan_revert(SourceTree(root)).apply()
    assert (root / "main.c").read_text() == bare and not (root / "avxsched.h").exists()


def test_a_result_that_is_dropped_draws_no_warning(tmp_path):
    text = """
        static int f(int x) { return x; }
        int main(int c, char **v) {
            for (int i = !v; i < 3; i++, f(i)) {}
            c > 1 ? f(1) : f(2);
            if (c) f(1), f(2);
        }
    """
    root = write(tmp_path / "tree", {"main.c": text})
    patch = plan(root, "f")
    patch.apply()
    assert len(patch.wrapped) == 5 and outputs(root / "main.c", "-Wall", "-Werror") == [b"", b""]


@pytest.mark.parametrize("name", ["main.c", "main.cpp"])
def test_the_compiler_still_knows_what_a_wrapped_call_returns(tmp_path, name):
    text = """
        void never_defined(void);
        static int f(int c, int *out) { if (c > 3) return -1; *out = c; return 0; }
        int main(int c, char **v) {
            int r = !v, unset;
            if (f(9, &r) == 0) never_defined();
            if (f(c, &unset) < 0) return 1;
            return unset - 1;
        }
    """
    root = write(tmp_path / "tree", {name: text})
    patch = plan(root, "f")
    patch.apply()
    assert len(patch.wrapped) == 2 and outputs(root / name, "-O2", "-Wall", "-Werror") == [b""] * 2
