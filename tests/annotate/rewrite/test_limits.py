"""Very large or very deep input is handled, or refused by line, in bounded memory."""

import resource
import subprocess

import pytest

from annotate.rewrite import SourceTree, plan_revert
from tests.annotate.rewrite.trees import plan, write
from tests.commands import run

SOURCE = "void own(void)\n{\n    f();\n}\n"


def cap_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (300 << 20, 300 << 20))


@pytest.mark.parametrize(
    ("megabytes", "refusal"), [(36, "the file is over 16 MB"), (3, "the function, class or")]
)
def test_a_huge_source_is_refused_and_the_rest_is_patched(tmp_path, megabytes, refusal):
    lines = megabytes * 100_000
    write(tmp_path, {"a.c": SOURCE, "big.c": "void big()\n{\n" + "x = x+ 1;\n" * lines + " f();}"})
    result = run("annotate", tmp_path, "--call", "f", preexec_fn=cap_memory)
    assert f"big.c:{lines + 3}:2: refused: {refusal}" in result.stderr
    assert "a.c:3:5: wrap" in result.stderr


def test_a_long_chain_of_else_if_is_wrapped(tmp_path):
    chain = "    else ".join(f"if (f({n}))\n        x = {n};\n" for n in range(3000))
    source = f"void own(int x)\n{{\n    while (x) {chain}    f(x);\n}}\n"
    patch = plan(write(tmp_path, {"a.c": source}))
    assert [call.in_loop for call in patch.wrapped] == [True] * 3000 + [False]
    assert {call.caller for call in patch.wrapped} == {"own"}


def test_a_long_chain_of_elif_directives_is_refused_past_the_limit(tmp_path):
    chain = "".join(f"#elif X == {n}\n    f();\n" for n in range(120))
    patch = plan(write(tmp_path, {"a.c": f"void own(void)\n{{\n#if A\n{chain}#endif\n}}\n"}))
    assert (len(patch.wrapped), len(patch.refused)) == (100, 20)


def test_deep_nesting_is_refused_but_a_mark_there_comes_out(tmp_path):
    source = "void own(void)\n" + "{" * 600 + "x = 1 + %s;" + "}" * 600
    (call,) = plan(write(tmp_path, {"a.c": source % "f()"})).refused
    assert "over 500 levels" in call.refusal
    write(tmp_path, {"a.c": source % "AVXSCHED_CALL(f())"})
    plan_revert(SourceTree(tmp_path)).apply()
    assert (tmp_path / "a.c").read_text() == source % "f()"


def test_a_long_chain_of_macros_is_refused(tmp_path):
    macros = "".join(f"#define M{n}(x) M{n + 1}(x)\n" for n in range(2000))
    patch = plan(write(tmp_path, {"a.c": macros + "int own(void) { return M0(f()) + M0(f()); }"}))
    assert ["hundreds of levels" in call.refusal for call in patch.refused] == [True, True]


def test_deeply_nested_folders(tmp_path):
    folder = tmp_path
    try:
        for _ in range(1100):
            (folder := folder / "d").mkdir()
        (folder / "a.c").write_text(SOURCE)
        run("annotate", tmp_path, "--call", "f", "--apply")
        assert "with_avx" in (folder / "a.c").read_text()
        run("annotate", tmp_path, "--revert")
        assert [path.read_text() for path in folder.iterdir()] == [SOURCE]
    finally:
        # pytest's own clean-up is recursive.
        subprocess.run(["rm", "-rf", tmp_path / "d"], check=True)
