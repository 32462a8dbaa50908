"""--verify catches what only the build's own flags show, and leaves the tree alone."""

import json
import shlex

import pytest

from tests.annotate.rewrite.trees import snapshot, write
from tests.avxprof.recording.runs import is_running, started
from tests.commands import BIN, run, wait_until

# With these flags, two functions of the source are macros.
FLAGS = ["-Wall", "-DSHOW_TEXT", "-Dshow(e)=puts(#e)", "-Dtwice(x)=x+x"]
SOURCE = """\
#include <stdio.h>
#include "inline.h"
#ifndef SHOW_TEXT
int show(int), twice(int);
#endif
int main(void)
{
    show(f(1));
    printf("%d\\n", 3 * twice(2));
    printf("%d\\n", f(2) + inlined());
    return 0;
}
"""
NO_COMMAND = {"directory": ".", "file": "main.c", "command": " "}
HEADER = "static int f(int x) { return x; }\nstatic int inlined(void) { return f(3); }\n"
COMMAND = shlex.join(["gcc", *FLAGS, "-Iinclude", "main.c", "-o", "main"]) + " && ./main"


@pytest.fixture
def tree(tmp_path):
    return write(tmp_path / "tree", {"main.c": SOURCE, "include/inline.h": HEADER})


def describe_build(tree, folder, *more, compiler="gcc"):
    """As Meson does, with paths from the build folder."""
    folder.mkdir(exist_ok=True)
    top = "../tree" if folder.parent != tree else ".."
    words = [compiler, *FLAGS, *more, f"-I{top}/include", "-MD", "-MF", "main.d", "-o", "main.o"]
    file = f"{top}/main.c"
    entry = {"directory": str(folder), "file": file, "command": shlex.join([*words, "-c", file])}
    write(tree, {"build/compile_commands.json": json.dumps([entry])})


def assert_only_the_bad_sites_are_dropped(result):
    assert "main.c:8:10: refused: --verify dropped it" in result.stderr
    assert "main.c:9:24: refused: --verify dropped it" in result.stderr
    assert "2 calls in 2 files, all verified" in result.stderr


@pytest.mark.parametrize(("compiler", "folder"), [("gcc", "tree/build"), ("clang", "beside")])
def test_with_compile_commands(tree, tmp_path, compiler, folder):
    describe_build(tree, tmp_path / folder, compiler=compiler)
    before = snapshot(tmp_path)
    result = run("annotate", tree, "--call", "f,twice", "--verify")
    assert_only_the_bad_sites_are_dropped(result)
    assert "AVXSCHED_CALL(f(2))" in result.stdout and "AVXSCHED_CALL(f(1))" not in result.stdout
    assert snapshot(tmp_path) == before


def test_a_command_with_letters_that_the_locale_lacks(tree):
    describe_build(tree, tree / "build", '-DNAME="\N{SNOWMAN}"', "-I\N{SNOWMAN}")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = run("annotate", tree, "--call", "f,twice", "--verify", env=ascii_only)
    assert_only_the_bad_sites_are_dropped(result)


def test_with_a_command_and_apply(tree):
    result = run("annotate", tree, "--call", "f,twice", "--apply", "--verify", COMMAND)
    assert_only_the_bad_sites_are_dropped(result)
    assert sorted(snapshot(tree)) == ["avxsched.h", "include/inline.h", "main.c"]
    assert (tree / "main.c").read_text().count("AVXSCHED_CALL") == 1


def test_a_makefile_with_absolute_paths_builds_the_copy(tree):
    recipe = COMMAND.replace("main.c", f"{tree}/main.c").replace("-Iinclude", f"-I{tree}/include")
    write(tree, {"Makefile": f"{tree}/main: {tree}/main.c\n\tcd {tree} && {recipe}\n"})
    before = snapshot(tree)
    result = run("annotate", tree, "--call", "f,twice", "--verify", f"make -C {tree}")
    assert_only_the_bad_sites_are_dropped(result)
    assert snapshot(tree) == before


def test_a_new_warning_drops_the_site_and_then_nothing_is_applied(tree):
    write(tree, {"main.c": "int f(void);\nint main(void)\n{\n    return f();\n}\n"})
    (tree / "include/inline.h").unlink()
    describe_build(tree, tree / "build", "-Wstack-usage=16")
    before = snapshot(tree)
    result = run("annotate", tree, "--call", "f", "--apply", "--verify", status=1)
    assert "a new warning: stack usage" in result.stderr
    assert snapshot(tree) == before


def test_the_compiler_is_asked_whether_it_still_fuses(tree):
    source = "int f(void);\nT g(T a, T b) { T t = TIMES(a, b); f(); return t + a; }\n"
    write(tree, {"main.c": source, "include/inline.h": ""})
    describe_build(tree, tree / "build", "-O2", "-mfma", "-DT=float", "-DTIMES(a,b)=a*b")
    report = run("annotate", tree, "--call", "f", "--verify", status=1).stderr
    assert "the compiler fuses 0 multiplications in place of 1" in report


def test_a_file_that_the_command_does_not_compile_is_not_called_verified(tree):
    report = run("annotate", tree, "--call", "f", "--verify", "cat main.c >/dev/null").stderr
    assert "never compiled include/inline.h," in report and "verified" not in report


@pytest.mark.parametrize(
    ("arguments", "files", "message"),
    [
        ([], {}, "found no compile_commands.json"),
        ([], {"compile_commands.json": "[{}]"}, "not a compilation database"),
        ([], {"compile_commands.json": json.dumps([NO_COMMAND])}, "main.c has no command"),
        ([], {"compile_commands.json": "[]"}, "compiles none of the files"),
        (["echo broken; exit 3"], {}, "broken"),
        (["true", "--apply"], {}, "compiled none of the marked files"),
        (["include"], {}, "is a folder"),
        (["true", "--revert"], {}, "a new patch"),
    ],
)
def test_what_cannot_be_verified_is_an_error(tree, arguments, files, message):
    before = snapshot(write(tree, files))
    result = run("annotate", "--call", "f", "--verify", *arguments, cwd=tree, status=2)
    assert message in result.stderr and result.stdout == ""
    assert snapshot(tree) == before


@pytest.mark.parametrize("way", ["{outside}/link", "{outside}/upward/tree", "../link"])
def test_a_build_that_names_the_tree_through_a_link_builds_the_copy(tree, tmp_path, way):
    (tmp_path / "link").symlink_to(tree)
    (tmp_path / "upward").symlink_to(tmp_path)
    write(tree, {"Makefile": f"all:\n\tcd {way.format(outside=tmp_path)} && {COMMAND}\n"})
    before = snapshot(tree)
    assert_only_the_bad_sites_are_dropped(
        run("annotate", tree, "--call", "f,twice", "--verify", "make")
    )
    assert snapshot(tree) == before


def test_sigkill_ends_the_build_and_the_next_run_removes_its_copy(tree, tmp_path, monkeypatch):
    (place := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(place))
    (pids := tmp_path / "pids").touch()
    build = f"timeout 600 sleep 600 & echo $$ $! > {pids}; wait"
    with started(BIN / "annotate", tree, "--call", "f", "--verify", build) as annotating:
        building = wait_until(lambda: pids.read_text().split())
        annotating.kill()
    wait_until(lambda: not any(map(is_running, building)))
    assert any(place.rglob("main.c"))
    wait_until(lambda: run("avxscan", "--version") and not any(place.iterdir()))
