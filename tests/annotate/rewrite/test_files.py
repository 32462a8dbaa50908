"""Patches keep every other byte, apply with the usual tools, and stay inside the tree."""

import os
import subprocess

import pytest

import annotate
from annotate.rewrite import SourceTree, plan_revert
from avxkit.console.errors import AvxkitError
from tests.annotate.rewrite.trees import plan, snapshot, write

CLEAN = b"int f(int);\nint g(int x)\n{\n\tf(x);\n\treturn(f)(x); }\n"
SAVED_FORMS = {
    "clean.c": CLEAN,
    "crlf.c": b"#include <stdio.h>\r\n" + CLEAN.replace(b"\n", b"\r\n"),
    "bom.c": b"\xef\xbb\xbf" + CLEAN,
    "latin1.c": CLEAN.replace(b"f(x);\n", b"f(x); /* caf\xe9 \x0c */\n"),
    "unended.c": CLEAN.rstrip(),
    "a folder/with spaces.c": CLEAN,
    'odd "name"\t\u00e9.c': CLEAN,
    "UPPER.CPP": CLEAN,
}


@pytest.fixture
def root(tmp_path):
    folder = write(tmp_path / "tree", SAVED_FORMS)
    (folder / "clean.c").chmod(0o750)
    return folder


def test_marks_only_add_bytes_and_revert_takes_them_away(root):
    before = snapshot(root)
    patch = plan(root)
    assert len(patch.wrapped) == 2 * len(SAVED_FORMS)
    patch.apply()

    after = snapshot(root)
    assert after["clean.c"][1] == before["clean.c"][1]
    assert after["bom.c"][0] == b"\xef\xbb\xbf" + after["clean.c"][0]
    assert after["unended.c"][0] == after["clean.c"][0].rstrip()
    assert after["crlf.c"][0].count(b"\n") == after["crlf.c"][0].count(b"\r\n")
    for name in SAVED_FORMS:
        subprocess.run(["gcc", "-fsyntax-only", "-Wall", "-Werror", name], cwd=root, check=True)
    assert not plan(root).changes

    plan_revert(SourceTree(root)).apply()
    assert snapshot(root) == before


@pytest.mark.parametrize("tool", ["git apply --whitespace=nowarn", "patch -s -p1"])
def test_diffs_give_what_apply_gives(root, tool):
    # From a subfolder of a repository, where git is at its most particular.
    subprocess.run(["git", "init", "-q", root.parent], check=True)
    before, patch = snapshot(root), plan(root)
    subprocess.run(tool.split(), input=patch.diff(), cwd=root, check=True)
    for change in patch.changes:
        assert (root / change.path).read_bytes() == change.new

    subprocess.run(tool.split(), input=plan_revert(SourceTree(root)).diff(), cwd=root, check=True)
    assert {k: v[0] for k, v in snapshot(root).items()} == {k: v[0] for k, v in before.items()}


def test_links_never_lead_a_write_out_of_the_tree(tmp_path):
    outside = write(tmp_path / "outside", {"out.c": CLEAN})
    root = write(tmp_path / "tree", {"real.c": CLEAN})
    (root / "folder").symlink_to(outside)
    (root / "out.c").symlink_to(outside / "out.c")
    (root / "loop.c").symlink_to("loop.c")
    (root / "alias.c").symlink_to("real.c")
    before, patch = snapshot(outside), plan(root)
    patch.apply()
    assert {call.path for call in patch.wrapped} == {"real.c"}
    assert {call.path for call in patch.refused} == {"out.c"}
    assert snapshot(outside) == before
    assert (root / "alias.c").is_symlink()


def test_a_foreign_file_in_the_headers_place_is_not_overwritten(root):
    (root / "avxsched.h").symlink_to(root.parent / "elsewhere")
    with pytest.raises(AvxkitError, match="not avxkit's header"):
        plan(root)


def test_ignored_files_are_those_that_git_ignores(tmp_path):
    names = ["a.c", "gen_a.c", "gen_kept.c", "build/b.c", "src/b.c", "src/c.c", "src/build.c"]
    root = write(tmp_path / "tree", dict.fromkeys(names, CLEAN))
    rules = {".gitignore": b"\xef\xbb\xbfgen_*.c\r\n\r\nbuild/\r\n", "tree/.gitignore": "!gen_k*\n"}
    write(tmp_path, rules | {"tree/src/.gitignore": "!\n\\\n[z-a].c\n/b.c\n"})
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    listed = subprocess.check_output(
        ["git", "ls-files", "-o", "--exclude-standard", "*.c"], cwd=root
    )
    assert SourceTree(root).paths == sorted(listed.decode().split())


def test_tracked_files_are_never_ignored(tmp_path):
    tracked = ["gen_a.c", "build/deep/b.c", "build/gone.c"]
    write(tmp_path, dict.fromkeys([*tracked, "gen_b.c", "build/c.c", "inner/gen_c.c"], CLEAN))
    write(tmp_path, {".gitignore": "gen_*\nbuild/\n", "inner/.gitignore": "*.c\n"})
    for folder, names in ((tmp_path, tracked), (tmp_path / "inner", ["gen_c.c"])):
        subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
        subprocess.run(["git", "add", "-f", *names], cwd=folder, check=True)
    (tmp_path / "build/gone.c").unlink()
    assert SourceTree(tmp_path).paths == ["build/deep/b.c", "gen_a.c", "inner/gen_c.c"]
    before = snapshot(tmp_path)
    plan(tmp_path).apply()
    plan_revert(SourceTree(tmp_path)).apply()
    assert snapshot(tmp_path) == before

    (tmp_path / ".git/index").write_text("damaged")
    with pytest.raises(AvxkitError, match="cannot tell which files git ignores"):
        SourceTree(tmp_path)


def test_a_tree_that_is_ignored_as_a_whole_is_read_whole(tmp_path):
    write(tmp_path, {".gitignore": "downloads/\n", "downloads/lib/src/a.c": CLEAN})
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    assert SourceTree(tmp_path).paths == []
    assert SourceTree(tmp_path / "downloads/lib").paths == ["src/a.c"]


def test_an_ignored_header_is_reverted_too(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    before = snapshot(write(tmp_path, {"a.c": CLEAN, ".gitignore": "*.h\n"}))
    plan(tmp_path).apply()
    plan_revert(SourceTree(tmp_path)).apply()
    assert snapshot(tmp_path) == before


def test_calls_behind_a_link_to_a_folder_are_listed_once(tmp_path):
    outside = write(tmp_path / "outside", {"out.c": CLEAN})
    root = write(tmp_path / "tree", {"src/real.c": CLEAN})
    for name, target in {"a": outside, "b": outside, "own": "src", "up": ".."}.items():
        (root / name).symlink_to(target)
    (outside / "loop").symlink_to(outside)
    assert [call.path for call in plan(root).refused] == ["a/out.c", "a/out.c"]


def test_a_later_round_shares_the_header(tmp_path):
    write(tmp_path, {"a/one.c": CLEAN, "b/two.c": CLEAN.replace(b"f", b"h")})
    plan(tmp_path, "f").apply()
    plan(tmp_path, "h").apply()
    assert [path.parent.name for path in tmp_path.rglob("avxsched.h")] == ["a"]
    assert (tmp_path / "b/two.c").read_text().startswith('#include "../a/avxsched.h"\n')


@pytest.mark.parametrize(
    ("saved", "reason"),
    [
        (CLEAN.decode().encode("utf-16"), "UTF-16"),
        (("\ufeff" + CLEAN.decode()).encode("utf-16-be"), "UTF-16"),
        (b"// heading\r" + CLEAN.replace(b"\n", b"\r"), "CR alone"),
    ],
)
def test_calls_in_a_file_that_cannot_be_edited_are_listed(tmp_path, saved, reason):
    patch = plan(write(tmp_path, {"a.c": saved}))
    assert not patch.changes
    assert [reason in call.refusal for call in patch.refused] == [True, True]


def test_a_link_to_an_ignored_file_is_listed(tmp_path):
    write(tmp_path, {"build/made.c": CLEAN, ".gitignore": "build\n"})
    (tmp_path / "a.c").symlink_to("build/made.c")
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    assert [call.path for call in plan(tmp_path).refused] == ["a.c", "a.c"]


@pytest.mark.parametrize(
    ("files", "built"),
    [
        ({"src/real.c": CLEAN}, "other/link.c"),
        ({"a.h": b"#ifndef __ASSEMBLER__\n%b#endif\n" % CLEAN, "a.S": '#include "a.h"\n'}, "a.S"),
        (
            {
                "src/real.c": CLEAN,
                "src/all.inc": b'#include "real.c"\n',
                "a.cpp": b'struct A {\n#include "src/all.inc"\n};\n',
            },
            "a.cpp",
        ),
    ],
    ids=["through a link", "from assembly", "inside a class"],
)
def test_a_marked_file_builds_however_it_is_reached(tmp_path, files, built):
    write(tmp_path, files)
    if built == "other/link.c":
        (tmp_path / "other").mkdir()
        (tmp_path / built).symlink_to("../src/real.c")
    before, patch = snapshot(tmp_path), plan(tmp_path)
    assert len(patch.wrapped) == 2
    patch.apply()
    subprocess.run(["gcc", "-c", "-o", os.devnull, built], cwd=tmp_path, check=True)
    assert not plan(tmp_path).changes
    plan_revert(SourceTree(tmp_path)).apply()
    assert snapshot(tmp_path) == before


def test_a_foreign_header_that_is_included_already_is_refused(tmp_path):
    source = '#include "avxsched.h"\nvoid g(void)\n{\n    f();\n}\n'
    write(tmp_path, {"src/a.c": source, "include/avxsched.h": "void f(void);\n"})
    with pytest.raises(AvxkitError, match=r"include/avxsched\.h exists and is not avxkit's"):
        annotate.diff(tmp_path, calls="f")
