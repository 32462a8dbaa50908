"""--revert takes out what annotate put in, and nothing else."""

import subprocess

import pytest

from annotate.rewrite import SourceTree, plan_revert
from annotate.rewrite.header import header_text
from tests.annotate.in_process import annotate_here
from tests.annotate.rewrite.trees import plan, snapshot, write
from tests.commands import BIN

SOURCE = "int f(int), g(int);\nint own(int x)\n{\n    f(x);\n    return g(f(x));\n}\n"
INCLUDE = '#include "avxsched.h"\n'


def revert(root):
    patch = plan_revert(SourceTree(root))
    patch.apply()
    return patch


def between_marks(code):
    return f"    with_avx();\n{code}\n    without_avx();\n"


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("a.c", between_marks("    for (;;)\n        g(1);")),
        ("a.c", between_marks("    g(1);\n    g(2);")),
        ("a.c", between_marks("    x = x * x;")),
        ("a.c", between_marks("    x = g(1) + g(2);")),
        ("a.c", between_marks("    int y = g(1);")),
        ("a.c", between_marks('    __asm__("vzeroall");')),
        ("a.c", between_marks("    /* why */\n    g(1);")),
        ("a.c", between_marks("        g(1);")),
        ("a.c", "    with_avx();\n    without_avx();\n"),
        ("a.c", "    if (x)\n" + between_marks("    g(1);")),
        ("a.cpp", between_marks("    g(1);")),
        ("a.h", between_marks("    g(1);")),
        ("a.c", "    x = 2 * AVXSCHED_CALL(g(1) + g(2));\n"),
        ("a.c", "    x = AVXSCHED_CALL(table[x]);\n"),
    ],
)
def test_marks_by_hand_stay(tmp_path, name, body):
    own = f"void by_hand(int x)\n{{\n{body}}}\n"
    write(tmp_path, {name: INCLUDE + SOURCE + own, "avxsched.h": header_text()})
    before = snapshot(tmp_path)
    plan(tmp_path).apply()
    assert snapshot(tmp_path) != before
    assert revert(tmp_path).kept
    assert snapshot(tmp_path) == before


def test_call_and_skip_narrow_it_and_its_diff_undoes_it(tmp_path):
    bare = snapshot(write(tmp_path, {"a.c": SOURCE}))
    plan(tmp_path, "f").apply()
    only_f = snapshot(tmp_path)
    plan(tmp_path, "g").apply()
    both = snapshot(tmp_path)
    assert "no call to h has a mark" in annotate_here(tmp_path, "--revert", "--call", "h").stderr
    for options, expected in [(["--call", "g"], only_f), (["--skip", "f"], only_f), ([], bare)]:
        diff = annotate_here(tmp_path, "--revert", *options).stdout
        assert snapshot(tmp_path) == expected
        subprocess.run(["patch", "-sRp1"], input=diff, text=True, cwd=tmp_path, check=True)
        assert snapshot(tmp_path) == both


def test_nothing_is_reverted_if_the_diff_cannot_be_written(tmp_path):
    plan(write(tmp_path, {"a.c": SOURCE})).apply()
    before = snapshot(tmp_path)
    with open("/dev/full", "w") as full:
        assert subprocess.run([BIN / "annotate", tmp_path, "--revert"], stdout=full).returncode == 2
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "include",
    [
        INCLUDE,
        INCLUDE.replace("\n", "\r\n"),
        "#include <avxsched.h>\n",
        '#include "avxsched.h" /* mine */\n',
        f"#ifdef MARKS\n{INCLUDE}#endif\n",
    ],
)
def test_an_include_that_was_there_before_stays(tmp_path, include):
    before = snapshot(write(tmp_path, {"a.c": include + SOURCE, "avxsched.h": header_text()}))
    plan(tmp_path, "f").apply()
    plan(tmp_path, "g").apply()
    subprocess.run(["gcc", "-fsyntax-only", "-Werror", "-I.", "a.c"], cwd=tmp_path, check=True)
    revert(tmp_path)
    assert snapshot(tmp_path) == before


def test_an_include_that_marks_by_hand_rely_on_stays(tmp_path):
    plan(write(tmp_path, {"a.h": SOURCE})).apply()
    write(tmp_path, {"b.c": '#include "a.h"\nvoid h(void) { with_avx(); without_avx(); }\n'})
    revert(tmp_path)
    assert (tmp_path / "a.h").read_text() == INCLUDE + SOURCE


def test_an_edited_header_stays(tmp_path):
    plan(write(tmp_path, {"a.c": SOURCE})).apply()
    write(tmp_path, {"avxsched.h": header_text() + b"/* mine */\n"})
    assert revert(tmp_path).kept == [("avxsched.h", "it has been edited")]
    assert (tmp_path / "a.c").read_text() == SOURCE
    assert (tmp_path / "avxsched.h").exists()


@pytest.mark.parametrize(
    ("files", "stays"),
    [
        ({"app/b.c": '#include "../lib/avxsched.h"\n'}, True),
        ({"b.c": "#include <lib/avxsched.h>\n"}, True),
        ({"app/b.c": INCLUDE, ".git/HEAD": ""}, True),
        ({"lib/b.S": INCLUDE}, True),
        ({"lib/made.c": INCLUDE, "lib/.gitignore": "made.c\n"}, True),
        ({"app/b.c": INCLUDE, "app/avxsched.h": header_text()}, False),
        ({"app/b.c": '// #include "../lib/avxsched.h"\n'}, False),
    ],
)
def test_a_header_stays_while_any_file_includes_it(tmp_path, files, stays):
    plan(write(write(tmp_path, files) / "lib", {"a.c": SOURCE})).apply()
    revert(tmp_path / "lib")
    assert (tmp_path / "lib/a.c").read_text() == SOURCE
    assert (tmp_path / "lib/avxsched.h").exists() == stays


def test_a_header_that_no_mark_used_stays(tmp_path):
    plan(write(tmp_path, {"src/a.c": SOURCE})).apply()
    write(tmp_path, {"vendor/avxsched.h": header_text()})
    revert(tmp_path)
    assert sorted(snapshot(tmp_path)) == ["src/a.c", "vendor/avxsched.h"]
